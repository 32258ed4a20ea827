// Package verbs connects processes over InfiniBand or RoCE.
//
// [Listen] and [Dial] take a host:port. The TCP connection sets up reliable
// queue pairs, and then only serves to tell when the peer is gone. Small messages
// are copied through buffers that are registered once. The receiver fetches
// large ones with RDMA reads, under keys that can only read, from the cache that
// all connections on a device share. A peer gets a key that writes only for a
// window, and only with [Config.AllowPush].
//
// A [Config.Secret] authenticates the peer. RDMA traffic is not encrypted.
//
// The package loads libibverbs at run time. Without cgo, Listen and Dial return
// an error that matches [errors.ErrUnsupported]. It has been run on soft-RoCE and on
// simulated cards, and on no real one.
package verbs

import (
	"context"
	"errors"
	"net"

	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// Listen accepts connections on a TCP address. Unless that is a loopback
// address, cfg needs a Secret, or Insecure.
//
// If there is no device to use, the error matches one of package rdma's, such
// as [rdma.ErrNoDevice].
func Listen(address string, cfg Config) (*transport.Listener, error) {
	s, err := cfg.checked()
	if err != nil {
		return nil, err
	}
	sockets, err := s.admission().ListenTCP(address)
	if err != nil {
		return nil, err
	}
	a, _, err := s.open(sockets.Addr().(*net.TCPAddr).AddrPort().Addr())
	if err != nil {
		return nil, errors.Join(err, sockets.Close())
	}
	s.keeper = &keeper{kept: map[*adapter]func() bool{}}
	s.keeper.keep(a)
	_ = a.release() // it stays open
	return (*transport.Listener)(handshake.Listen(listener{sockets, s.keeper}, s.common(), s.setup)), nil
}

type listener struct {
	net.Listener
	keeper *keeper
}

func (l listener) Close() error { return errors.Join(l.Listener.Close(), l.keeper.close()) }

func init() {
	handshake.OfferKit(func(cfg Config) (handshake.Kit, error) {
		s, err := cfg.checked()
		s.keeper = &keeper{kept: map[*adapter]func() bool{}}
		return handshake.Kit{Setup: s.setup, Close: s.keeper.close}, err
	})
}

// Dial connects to a listener. ctx bounds only the connecting.
//
// If there is no device to use, the error matches one of package rdma's, such
// as [rdma.ErrNoDevice]. If the secrets differ, or the listener cannot set up
// its end, it matches [transport.ErrRejected].
func Dial(ctx context.Context, address string, cfg Config) (*transport.Conn, error) {
	s, err := cfg.checked()
	if err != nil {
		return nil, err
	}
	// Which port to use depends on the socket, but a machine without any should
	// say so before it troubles the listener.
	if _, err := s.ports(); err != nil {
		return nil, err
	}
	dial := func(ctx context.Context) (net.Conn, error) { return handshake.DialTCP(ctx, address) }
	c, err := handshake.Dial(ctx, dial, s.common(), s.setup)
	return (*transport.Conn)(c), err
}
