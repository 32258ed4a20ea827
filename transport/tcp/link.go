package tcp

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// socketLink is a link.Link and link.Streamer. The engine's lock guards all but what Sleep uses.
type socketLink struct {
	socket *socket
	in     reader
	out    writer
	armed  bool

	wanted      chan struct{} // has a token once Sleep is to wait for the socket
	stopped     chan struct{}
	awaitsRoom  atomic.Bool // a goroutine does
	hasBytes    func(fd uintptr) bool
	readability [1]unix.PollFd
}

func newLink(s *socket) *socketLink {
	l, calls := &socketLink{socket: s, wanted: make(chan struct{}, 1), stopped: make(chan struct{})}, newCalls(s.raw)
	l.in.stream, l.out.stream = calls, calls
	l.hasBytes = func(fd uintptr) bool { return isReady(&l.readability, fd, unix.POLLIN) }
	return l
}

func isReady(room *[1]unix.PollFd, fd uintptr, event int16) bool {
	room[0] = unix.PollFd{Fd: int32(fd), Events: event}
	n, err := unix.Poll(room[:], 0)
	return n > 0 || err != nil
}

func (l *socketLink) Kind() link.Kind { return link.TCP }

func (l *socketLink) Peer() link.Peer {
	return link.Peer{Addr: l.socket.RemoteAddr().String(), PID: -1, UID: -1, GID: -1}
}

func (l *socketLink) MaxPayload() int { return link.MaxPayload }

func (l *socketLink) Send(h link.Header, payload []byte) (bool, error) {
	sent, err := l.out.send(h, ordinary, payload)
	l.watchRoom()
	return sent, err
}

func (l *socketLink) SendLong(h link.Header, rest []byte) (taken int, open bool, err error) {
	taken, err = l.out.sendLong(h, rest)
	l.watchRoom()
	return taken, l.out.open > 0, err
}

func (l *socketLink) CutLong() {
	l.out.cutLong()
	l.watchRoom()
}

func (l *socketLink) PlaceBy(place func(link.Header) []byte) { l.in.place = place }

// Peek gives a failure to write only through the socket's end, after the frames that have come.
func (l *socketLink) Peek() (*link.Frame, error) {
	written, read := l.out.flush(), l.in.total
	f, err := l.in.peek()
	if l.armed && (written || l.in.total != read) { // Sleep would no longer see what has happened
		l.armed = false
		l.interrupt()
	}
	if err != nil {
		return nil, l.socket.Explain(err)
	}
	return f, nil
}

func (l *socketLink) Advance() { l.in.advance() }

func (l *socketLink) Arm() {
	l.armed = true
	select {
	case l.wanted <- struct{}{}:
	default:
	}
	l.watchRoom()
}

func (l *socketLink) Disarm() { l.armed = false }

// Nudge has no way to wake a peer that is not waiting for its socket.
func (l *socketLink) Nudge() {}

// watchRoom has an armed link woken when the socket takes more. A goroutine can wait for only one thing in the netpoller.
func (l *socketLink) watchRoom() {
	if !l.armed || !l.out.full || l.awaitsRoom.Swap(true) {
		return
	}
	go func() {
		var room [1]unix.PollFd
		_ = l.socket.raw.Write(func(fd uintptr) bool { return isReady(&room, fd, unix.POLLOUT) })
		l.awaitsRoom.Store(false)
		l.interrupt()
	}()
}

// interrupt ends the present or the next wait for the socket.
func (l *socketLink) interrupt() { _ = l.socket.SetReadDeadline(time.Unix(1, 0)) }

// Sleep leaves the peer's end to Peek, which the engine calls within milliseconds while the link is not armed.
func (l *socketLink) Sleep() error {
	select {
	case <-l.wanted:
	case <-l.stopped:
		return handshake.Lost(net.ErrClosed)
	}
	err := l.socket.raw.Read(l.hasBytes)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = l.socket.SetReadDeadline(time.Time{})
	}
	return handshake.Lost(err)
}

// Shutdown is never done by itself: the peer closes the socket when it has read the last frame, which ends the connection.
// An acknowledgement would not do, since it may be a proxy's, which drops what it holds if this end is gone.
func (l *socketLink) Shutdown() (flushed bool, err error) {
	if !l.out.ended {
		l.out.ended, err = l.out.send(link.Header{}, last, nil)
	}
	l.watchRoom()
	return false, err
}

func (l *socketLink) Stop() {
	close(l.stopped)
	l.socket.stop()
}

func (l *socketLink) Close() error { return nil }
