package transport

import (
	"context"
	"net"

	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// Conn joins two processes. Any number of goroutines may use it at once. It
// holds memory and a descriptor until it is closed or its peer has gone.
type Conn engine.Conn

func (c *Conn) engine() *engine.Conn { return (*engine.Conn)(c) }

// Send sends b and returns when b is the caller's again. Up to [Conn.EagerLimit]
// that is when the connection has a copy; above it, when the peer has received
// the message.
//
// If ctx ends first, Send cancels the message and returns ctx's error. A large
// message that the peer was just finishing may have arrived all the same, whole.
func (c *Conn) Send(ctx context.Context, tag Tag, b []byte) error {
	return c.engine().Send(ctx, engine.Tag(tag), b)
}

// Recv receives the next message with the tag into b, and returns its length.
//
// A message that does not fit is dropped with a [*TooLongError], and the
// connection carries on; use [Conn.Probe] if the length is unknown. If ctx ends
// first, Recv cancels the receive as [Request.Cancel] does, and returns ctx's
// error. After the last message of a peer that has closed, the error is io.EOF.
func (c *Conn) Recv(ctx context.Context, tag Tag, b []byte) (n int, err error) {
	return c.engine().Recv(ctx, engine.Tag(tag), b)
}

// Abandon drops the next message with the tag, whether it is here or still to come, so that a reply
// that nobody waits for any more holds up nothing. Its send succeeds. Call it after a receive has
// timed out, with a tag that is not used again. A connection remembers the last 65,536 that have not come.
func (c *Conn) Abandon(tag Tag) { c.engine().Abandon(engine.Tag(tag)) }

// Done returns a channel that is closed when the connection has ended, at either
// end and for whatever reason. Messages that had arrived can still be received.
func (c *Conn) Done() <-chan struct{} { return c.engine().Done() }

// Err is nil until Done is closed. From then on it is [ErrClosed], [ErrPeerClosed], or an error that matches
// [ErrPeerLost] or [ErrProtocol], and stays the same.
func (c *Conn) Err() error { return c.engine().Err() }

// EagerLimit is the size of the largest host message whose Send does not wait
// for a receive. Two peers that both send before they receive must stay within
// it, and within Config.MaxUnexpectedBytes in all.
func (c *Conn) EagerLimit() int { return c.engine().EagerLimit() }

// Peer says who is at the other end of a connection.
type Peer struct {
	// Addr is the socket path, or the peer's host:port.
	Addr string
	// PID, UID and GID are as the kernel reports them to this process, or -1
	// where it cannot: on another machine, or for a process in a hidden namespace.
	PID, UID, GID int
}

// Peer says who is at the other end.
func (c *Conn) Peer() Peer { return Peer(c.engine().Peer()) }

// Close ends the connection. Messages whose sends have completed still reach
// the peer, which then gets io.EOF; Close reports an error if the peer did not
// take them within Config.CloseTimeout, but not if it has gone. Calls and requests that are under way
// end with ErrClosed, and windows are revoked. A second Close returns nil.
func (c *Conn) Close() error { return c.engine().Close() }

// Listener accepts connections. Handshakes run in the background, so a slow or
// bad peer does not hold up or fail Accept.
type Listener handshake.Listener

// Accept returns the next connection.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	c, err := (*handshake.Listener)(l).Accept(ctx)
	return (*Conn)(c), err
}

// Addr is the address that peers dial.
func (l *Listener) Addr() net.Addr { return (*handshake.Listener)(l).Addr() }

// Close stops listening, and wakes Accept with ErrClosed. Connections that
// Accept has returned stay open. A second Close returns nil.
func (l *Listener) Close() error { return (*handshake.Listener)(l).Close() }
