// Package stream makes a [net.Conn] of a [transport.Conn], so that gRPC, net/http and
// whatever else is written for sockets runs over any link. Both ends have to use it.
//
// A Write returns when the connection has a copy of the bytes. It waits only once the
// peer has left about its Config.MaxUnexpectedBytes unread.
//
// Read returns [io.EOF] after the peer's Close or CloseWrite. Any other error is a
// [*net.OpError], which matches what a socket's would:
//
//	os.ErrDeadlineExceeded   the deadline has passed; the stream stays usable
//	net.ErrClosed            after Close
//	syscall.EPIPE            a Write after CloseWrite, or after the peer's Close
//	syscall.ECONNRESET       the peer died or the link broke; also transport.ErrPeerLost
package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pinpool/pinpool/transport"
)

// A stream is a sequence of eager messages with one tag, called pieces, and an empty one ends it.
// An eager message is sent whole or not at all, which makes byte counts exact, and needs
// no receive, so the connection's credit is the stream's buffer and its back-pressure.
const tag transport.Tag = 0

type conn struct {
	messages      *transport.Conn
	local, remote net.Addr
	closed        atomic.Bool
	reader        reader
	writer        writer
}

// New returns a stream over c, which it takes over: closing the stream closes c, and nothing
// else may send or receive on it. As a [net.TCPConn] does, the stream also has the method
//
//	CloseWrite() error
//
// Its remote address is that of [transport.Conn.Peer], and its local address is empty.
func New(c *transport.Conn) net.Conn { return newConn(c, addr("")) }

func newConn(c *transport.Conn, local net.Addr) *conn {
	s := &conn{messages: c, local: local, remote: addr(c.Peer().Addr)}
	s.reader.init(c)
	s.writer.init(c)
	return s
}

func (c *conn) Read(b []byte) (int, error) {
	n, err := c.reader.read(b)
	if err == nil || err == io.EOF { //nolint:errorlint // callers compare it in the same way
		return n, err
	}
	return n, c.opError("read", err)
}

func (c *conn) Write(b []byte) (int, error) {
	n, err := c.writer.write(b)
	return n, c.opError("write", err)
}

// CloseWrite lets the peer read io.EOF after what was written. It does not wait
// for the peer, and a Write that does so fails.
func (c *conn) CloseWrite() error {
	if c.closed.Load() {
		return c.opError("close", net.ErrClosed)
	}
	return c.opError("close", c.writer.close())
}

// Close delivers all that Write has counted, or fails after Config.CloseTimeout, as [transport.Conn.Close] does.
func (c *conn) Close() error {
	if c.closed.Swap(true) {
		return c.opError("close", net.ErrClosed)
	}
	c.reader.deadline.end(net.ErrClosed)
	c.writer.deadline.end(net.ErrClosed)
	return c.opError("close", c.messages.Close())
}

func (c *conn) LocalAddr() net.Addr  { return c.local }
func (c *conn) RemoteAddr() net.Addr { return c.remote }

func (c *conn) SetDeadline(t time.Time) error {
	c.writer.deadline.set(t)
	return c.SetReadDeadline(t)
}

func (c *conn) SetReadDeadline(t time.Time) error  { return c.setDeadline(&c.reader.deadline, t) }
func (c *conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(&c.writer.deadline, t) }

func (c *conn) setDeadline(d *deadline, t time.Time) error {
	if c.closed.Load() {
		return c.opError("set", net.ErrClosed)
	}
	d.set(t)
	return nil
}

func (c *conn) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: network, Source: c.local, Addr: c.remote, Err: err}
}

// socketError turns the error of a call that was given ctx into what a socket would report.
func socketError(ctx context.Context, err error) error {
	switch {
	case errors.Is(err, context.Canceled):
		return context.Cause(ctx)
	case errors.Is(err, transport.ErrClosed):
		return net.ErrClosed
	case errors.Is(err, transport.ErrPeerClosed):
		return syscall.EPIPE // and not io.EOF, which a copy would take for success
	case errors.Is(err, transport.ErrPeerLost):
		return fmt.Errorf("%w: %w", syscall.ECONNRESET, err)
	}
	return err
}

const network = "pinpool"

// addr is a socket path or a host:port.
type addr string

func (addr) Network() string  { return network }
func (a addr) String() string { return string(a) }
