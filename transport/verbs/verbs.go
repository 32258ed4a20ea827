// Package verbs connects processes over InfiniBand or RoCE.
//
// [Listen] and [Dial] take a host:port. The TCP connection sets up a reliable
// queue pair, and then only serves to tell when the peer is gone. Small messages
// are copied through buffers that are registered once. The receiver fetches
// large ones with RDMA reads, under keys that can only read, from the cache that
// all connections on a device share. No peer is ever allowed to write.
//
// A [Config.Secret] authenticates the peer. RDMA traffic is not encrypted.
//
// The package loads libibverbs at run time. Without cgo, Listen and Dial return
// an error that matches [errors.ErrUnsupported]. It has been run on soft-RoCE only.
package verbs

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// keepAlive notices within ten seconds that the peer's machine has gone, which
// closes no socket.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: time.Second, Count: 5}

// Listen accepts connections on a TCP address. Unless that is a loopback
// address, cfg needs a Secret, or Insecure.
//
// If there is no device to use, the error matches one of package rdma's, such
// as [rdma.ErrNoDevice].
func Listen(address string, cfg Config) (*transport.Listener, error) {
	cfg, err := cfg.checked()
	if err != nil {
		return nil, err
	}
	addr, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("verbs: %w", err)
	}
	if !addr.IP.IsLoopback() && len(cfg.Secret) == 0 && !cfg.Insecure {
		return nil, fmt.Errorf("verbs: other machines can reach %q; set Config.Secret at both ends, "+
			"or Config.Insecure if everyone on the network is trusted", address)
	}
	a, _, err := cfg.open(addr.AddrPort().Addr())
	if err != nil {
		return nil, err
	}
	sockets, err := (&net.ListenConfig{KeepAliveConfig: keepAlive}).Listen(context.Background(), "tcp", addr.String())
	if err != nil {
		return nil, errors.Join(fmt.Errorf("verbs: %w", err), a.release())
	}
	return (*transport.Listener)(handshake.Listen(holding{sockets, a}, engine.Config(cfg.Config), cfg.setup(handshake.Listening))), nil
}

// holding keeps a listener's device open, and so its cache warm, between connections.
type holding struct {
	net.Listener
	adapter *adapter
}

func (h holding) Close() error { return errors.Join(h.Listener.Close(), h.adapter.release()) }

// Dial connects to a listener. ctx bounds only the connecting.
//
// If there is no device to use, the error matches one of package rdma's, such
// as [rdma.ErrNoDevice]. If the secrets differ, or the listener cannot set up
// its end, it matches [transport.ErrRejected].
func Dial(ctx context.Context, address string, cfg Config) (*transport.Conn, error) {
	cfg, err := cfg.checked()
	if err != nil {
		return nil, err
	}
	// Which port to use depends on the socket, but a machine without any should
	// say so before it troubles the listener.
	if _, err := cfg.ports(); err != nil {
		return nil, err
	}
	socket, err := (&net.Dialer{KeepAliveConfig: keepAlive}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("verbs: %w", err)
	}
	c, err := handshake.Connect(ctx, socket, engine.Config(cfg.Config), cfg.setup(handshake.Dialling))
	return (*transport.Conn)(c), err
}

func (cfg Config) setup(role handshake.Role) handshake.Setup {
	return func(ctx context.Context, socket net.Conn, ours engine.Limits) (link.Link, engine.Limits, error) {
		hello := handshake.Hello{Magic: handshake.Verbs, Terms: handshake.Terms{Capabilities: handshake.Direct, Limits: ours}}
		s, err := handshake.Authenticate(socket, role, hello, cfg.Secret)
		if err != nil {
			return nil, engine.Limits{}, err
		}
		if role == handshake.Listening && len(cfg.Secret) == 0 && !cfg.Insecure {
			err = checkOwner(socket, os.Geteuid())
		}
		var l *queueLink
		if err == nil {
			l, err = cfg.connect(ctx, s, socket)
		}
		if err != nil {
			s.Refuse(err)
			return nil, engine.Limits{}, err
		}
		l.startWatching()
		return l, s.Theirs.Limits, nil
	}
}

// connect makes the link to an authenticated peer.
func (cfg Config) connect(ctx context.Context, s *handshake.Session, socket net.Conn) (*queueLink, error) {
	var local netip.Addr
	if addr, ok := socket.LocalAddr().(*net.TCPAddr); ok {
		local = addr.AddrPort().Addr()
	}
	a, from, err := cfg.open(local)
	if err != nil {
		return nil, err
	}
	l, err := newLink(a, socket, from.port.Number, cfg.QueueDepth)
	if err != nil {
		return nil, err
	}
	l.forbid = cfg.Forbid | s.Theirs.Limits.Forbid
	if err := l.join(ctx, s, from, cfg); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}
