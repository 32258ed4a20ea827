// Package link is the contract between the protocol engine and the things that
// carry its bytes: shared memory, verbs and GPUs.
//
// A [Link] is frames in order, and a way to sleep and be woken. It may also be a
// [Lane], which moves large messages directly between the two processes' buffers.
// The engine does the rest: tags, matching, flow control, waiting, and sending a
// large message as frames where there is no direct way.
//
// The engine calls a method under its connection's lock unless the method says
// otherwise. So those need no lock against each other, must not wait for the
// peer, and in the steady state must not allocate.
package link

import "github.com/pinpool/pinpool/internal/lock"

// Link is one end of a connection whose handshake is over.
//
// An error from any of its methods ends the connection, unless the method
// says otherwise. It should match [ErrPeerLost] or [ErrProtocol].
type Link interface {
	// Kind says which link it is.
	Kind() Kind
	// Peer says who is at the other end.
	Peer() Peer
	// MaxPayload is the largest payload of a frame, the same at both ends.
	MaxPayload() int

	// Send queues a frame, or reports false if there is no room now. The link
	// has finished with payload when Send returns. If payload cannot be read,
	// the error matches safecopy.ErrFault, nothing is sent and the link lives on.
	Send(h Header, payload []byte) (sent bool, err error)
	// Peek returns the next frame, or nil if none has come. It is also where a
	// link does its own housekeeping, since the engine calls it in every pass.
	// The frame is valid until Advance; the peer may be able to change its
	// payload meanwhile. After the last frame of a peer that called Shutdown,
	// the error is io.EOF.
	Peek() (*Frame, error)
	// Advance drops the frame that Peek returned.
	Advance()

	// Arm asks that Sleep return when something happens: a frame, the peer's
	// Shutdown, room after a Send or Shutdown that reported false, or the end of
	// a transfer that is Waiting. The engine looks for work once more after Arm,
	// which closes the race with what happened just before. It arms anew after
	// it has started a transfer, so that may use up the wake-up.
	Arm()
	// Disarm says that the engine polls again. It only saves wake-ups.
	Disarm()
	// Nudge makes the peer's Sleep return although it is not armed, unless it is
	// known to have read all frames or was nudged since the last. Such a peer is
	// between two calls, and only its timer would look. It only saves time.
	Nudge()
	// Sleep parks in the netpoller until a wake-up, and may return early. It fails
	// when the peer has gone or Stop was called, armed or not. One goroutine calls
	// it in a loop, without the connection's lock. After it fails, the engine
	// still reads the frames that have arrived.
	Sleep() error

	// Shutdown marks the end of this side's frames. The engine repeats it, and
	// keeps calling Peek, until it reports that Stop would lose none of them, or the peer has gone.
	Shutdown() (flushed bool, err error)
	// Stop ends all transfers and makes Sleep fail. When it returns, this side
	// touches no buffer any more, and the peer cannot accept anything that it
	// reads from now on. Only Bind, Finish, Release and Close follow.
	Stop()
	// Close frees the link, after Stop and the release of every Binding. Sleep
	// may not have returned yet.
	Close() error
}

// Catcher is a Link with a shorter way than Peek and Advance for a frame that
// is expected.
type Catcher interface {
	// Catch polls for the next frame, at most polls more times and only while nobody
	// wants the held lock. If it has the header h and its payload fits dst, Catch
	// copies that, then drops the frame and returns the length. Otherwise it returns
	// -1 and leaves the frame, or the error, to Peek. The caller guards against a fault in dst.
	Catch(h Header, dst []byte, polls int, held *lock.Mutex) int
}

// Streamer is a Link over a stream of bytes, for which frames of MaxPayload would be too short and their copies needless.
// A long frame's Word is an offset. The peer gets it as several frames, each with its own.
type Streamer interface {
	// SendLong begins a long frame with some of rest, or goes on with the one that is open, of which rest
	// begins with the next byte. It returns how many bytes have left, and whether the frame is still open.
	// Other frames may have to wait for its end. Its errors are those of Send.
	SendLong(h Header, rest []byte) (taken int, open bool, err error)
	// CutLong fills the rest of the open frame with zeros.
	CutLong()
	// PlaceBy sets the function that says where the bytes of a long frame go. If it returns some
	// memory, Peek reads straight into that, and gives it as the payload.
	PlaceBy(place func(Header) []byte)
}

// Header is the fixed part of a frame. A link carries it unchanged and gives
// no meaning to it.
type Header struct {
	Kind   uint8
	Ticket Ticket
	Word   uint64
}

// Frame is one received frame.
type Frame struct {
	Header
	Payload []byte
}

// Ticket names a large message from its offer until the receiver's answer, or a window until
// the peer has let go of it. It is below [Tickets], and each direction has its own.
type Ticket uint16

const (
	// MaxOffers is the most large messages that one side can have offered at once. They have the lowest tickets.
	MaxOffers = 1 << 14
	// Tickets has room for twice as many windows.
	Tickets = 3 * MaxOffers
)

// The bounds on what a link's frames are able to carry.
const (
	MinPayload = 1 << 10
	MaxPayload = 16 << 10
)

// Kind is transport.LinkKind.
type Kind string

// The kinds.
const (
	SharedMemory Kind = "shm"
	Verbs        Kind = "verbs"
	TCP          Kind = "tcp"
)

// Peer says who is at the other end of a link.
type Peer struct {
	// Addr is the socket path or host:port of the connection's other end.
	Addr string
	// PID, UID and GID are as the kernel reports them to this process, or -1
	// where it cannot: on another machine, or for the PID in another namespace.
	PID, UID, GID int
}
