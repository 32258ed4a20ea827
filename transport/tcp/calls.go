package tcp

import (
	"cmp"
	"errors"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/handshake"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// A stream moves as many bytes as it can without waiting, which may be none. Its errors are safecopy.ErrFault, or the link's.
type stream interface {
	read(b []byte) (int, error)
	write(first, second []byte) (int, error)
}

// calls is the stream of a socket. Its arguments and results are fields, so that a call allocates nothing.
type calls struct {
	raw             syscall.RawConn
	doRead, doWrite func(fd uintptr)

	buffers [2][]byte
	n       int
	err     error
	lost    error // the first, since a socket tells the cause only once
}

func newCalls(raw syscall.RawConn) *calls {
	c := &calls{raw: raw}
	c.doRead = func(fd uintptr) {
		if c.n, c.err = unix.Read(int(fd), c.buffers[0]); c.n == 0 && c.err == nil {
			c.err = link.ErrPeerLost
		}
	}
	c.doWrite = func(fd uintptr) { c.n, c.err = unix.Writev(int(fd), c.buffers[:]) }
	return c
}

func (c *calls) read(b []byte) (int, error)              { return c.do(c.doRead, b, nil) }
func (c *calls) write(first, second []byte) (int, error) { return c.do(c.doWrite, first, second) }

func (c *calls) do(call func(fd uintptr), first, second []byte) (int, error) {
	c.buffers = [2][]byte{first, second}
	err := c.raw.Control(call)
	switch c.buffers = [2][]byte{}; {
	case err != nil:
		return 0, handshake.Lost(err)
	case c.err == nil:
		return c.n, nil
	case errors.Is(c.err, unix.EAGAIN) || errors.Is(c.err, unix.EINTR):
		return 0, nil
	case errors.Is(c.err, unix.EFAULT):
		return 0, safecopy.ErrFault
	}
	c.lost = cmp.Or(c.lost, handshake.Lost(c.err))
	return 0, c.lost
}
