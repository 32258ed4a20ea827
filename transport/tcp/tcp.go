// Package tcp connects processes over TCP, with or without TLS, or over any [net.Conn].
//
// It needs no card and no shared memory, and gives a peer no way into this process's memory. A large message
// has the path transport.PathPipelined: it goes from its buffer into the socket, and from there into the receiver's.
//
// A [Config.Secret] authenticates the peer when it connects. Only TLS encrypts or signs what follows.
package tcp

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"slices"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// Config configures one end of a connection. The zero value works on loopback, between processes of one user.
type Config struct {
	transport.Config

	// Secret, if set, must be the same at both ends. Each proves that it has it, without
	// sending it. Use 16 or more random bytes: who sees a handshake can try guesses at leisure.
	Secret []byte
	// Insecure lets a listener that others can reach go without a Secret, and one on loopback
	// accept other users without one. A TLS that requires and verifies clients' certificates does too.
	Insecure bool
	// TLS, if set, wraps the connection. Dial fills in an empty ServerName.
	TLS *tls.Config
}

// Listen accepts connections at a host:port. Unless that is a loopback address, cfg needs a Secret, or Insecure.
func Listen(address string, cfg Config) (*transport.Listener, error) {
	if err := cfg.check(); err != nil {
		return nil, err
	}
	sockets, err := cfg.admission().ListenTCP(address)
	if err != nil {
		return nil, err
	}
	return NewListener(sockets, cfg)
}

// NewListener is Listen over a listener of any kind, which it takes over unless it fails.
func NewListener(l net.Listener, cfg Config) (*transport.Listener, error) {
	if err := errors.Join(cfg.check(), cfg.admission().CheckAddress(l.Addr())); err != nil {
		return nil, err
	}
	return (*transport.Listener)(handshake.Listen(listener{l, cfg}, engine.Config(cfg.Config), cfg.setup)), nil
}

type listener struct {
	net.Listener
	cfg Config
}

func (l listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return l.cfg.wrap(conn, handshake.Listening)
}

// Dial connects to a listener. ctx bounds only the connecting. If the secrets differ, the error matches [transport.ErrRejected].
func Dial(ctx context.Context, address string, cfg Config) (*transport.Conn, error) {
	cfg.TLS = handshake.ForServer(cfg.TLS, address)
	return cfg.dial(ctx, func(ctx context.Context) (net.Conn, error) { return handshake.DialTCP(ctx, address) })
}

// Client is Dial over a connection of any kind, whose other end is given to [Server] or was accepted
// by a listener of this package. It takes conn over, unless cfg is bad.
func Client(ctx context.Context, conn net.Conn, cfg Config) (*transport.Conn, error) {
	return cfg.dial(ctx, func(context.Context) (net.Conn, error) { return conn, nil })
}

// Server is the other end of [Client]. Unless conn is TCP on loopback, cfg needs a Secret, or Insecure.
func Server(ctx context.Context, conn net.Conn, cfg Config) (*transport.Conn, error) {
	if err := errors.Join(cfg.check(), cfg.admission().CheckAddress(conn.LocalAddr())); err != nil {
		return nil, err
	}
	s, err := cfg.wrap(conn, handshake.Listening)
	if err != nil {
		return nil, err
	}
	c, err := handshake.Serve(ctx, s, engine.Config(cfg.Config), cfg.setup)
	return (*transport.Conn)(c), err
}

func (cfg Config) dial(ctx context.Context, connect func(context.Context) (net.Conn, error)) (*transport.Conn, error) {
	if err := cfg.check(); err != nil {
		return nil, err
	}
	c, err := handshake.Dial(ctx, func(ctx context.Context) (net.Conn, error) {
		conn, err := connect(ctx)
		if err != nil {
			return nil, err
		}
		return cfg.wrap(conn, handshake.Dialling)
	}, engine.Config(cfg.Config), cfg.setup)
	return (*transport.Conn)(c), err
}

func init() {
	handshake.OfferKit(func(cfg Config) (handshake.Kit, error) {
		err := cfg.check()
		return handshake.Kit{Wrap: cfg.wrap, Setup: cfg.setup}, err
	})
}

func (cfg Config) wrap(conn net.Conn, role handshake.Role) (net.Conn, error) {
	return newSocket(conn, cfg.TLS, role)
}

// check also makes the secret cfg's own.
func (cfg *Config) check() error {
	cfg.Secret = slices.Clone(cfg.Secret)
	return errors.Join(cfg.admission().Check(), engine.Config(cfg.Config).Check())
}

func (cfg Config) admission() handshake.Admission {
	return handshake.Admission{Secret: cfg.Secret, Insecure: cfg.Insecure, TLS: cfg.TLS}
}

// setup is a handshake.Setup.
func (cfg Config) setup(_ context.Context, conn net.Conn, role handshake.Role, ours engine.Limits) (_ link.Link, theirs engine.Limits, err error) {
	socket := conn.(*socket)
	s, err := handshake.Authenticate(socket, role, handshake.Hello{Magic: handshake.TCP, Terms: handshake.Terms{Limits: ours}}, cfg.Secret)
	if err == nil && role == handshake.Listening {
		if err = cfg.admission().Admit(socket); err != nil {
			s.Refuse(err)
		}
	}
	if err == nil {
		_, err = s.Exchange(nil) // the dialler learns whether it is let in
	}
	if err != nil {
		return nil, theirs, socket.Explain(err)
	}
	return newLink(socket), s.Theirs.Limits, nil
}
