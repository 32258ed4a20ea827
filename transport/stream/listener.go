package stream

import (
	"context"
	"net"
	"sync/atomic"

	"github.com/pinpool/pinpool/transport"
)

type listener struct {
	conns  *transport.Listener
	closed atomic.Bool
}

// NewListener returns a listener whose connections are streams, as from [New], with
// its address as their local one. Closing it closes l, and leaves the streams open.
func NewListener(l *transport.Listener) net.Listener { return &listener{conns: l} }

func (l *listener) Accept() (net.Conn, error) {
	ctx := context.Background()
	c, err := l.conns.Accept(ctx)
	if err != nil {
		return nil, l.opError("accept", socketError(ctx, err))
	}
	return newConn(c, l.Addr()), nil
}

func (l *listener) Addr() net.Addr { return l.conns.Addr() }

func (l *listener) Close() error {
	if l.closed.Swap(true) {
		return l.opError("close", net.ErrClosed)
	}
	return l.opError("close", l.conns.Close())
}

func (l *listener) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: network, Addr: l.Addr(), Err: err}
}
