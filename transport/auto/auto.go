// Package auto connects processes by the fastest link that they can have, through one host:port: shared
// memory if they can really share it, verbs if both have a card and the two reach each other, and otherwise TCP.
// [transport.Conn.Link] says which it was, and why no faster one.
//
// The dialler tries each link in turn, on a TCP connection of its own, with the rules of package tcp for who is let in.
// So each has proved the Secret and passed TLS, if there are such. Verbs cannot encrypt, and is not used with TLS.
package auto

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
	"github.com/pinpool/pinpool/transport/shm"
	"github.com/pinpool/pinpool/transport/tcp"
	"github.com/pinpool/pinpool/transport/verbs"
)

// Config configures one end of a connection. The zero value works on loopback, between processes of one user.
type Config struct {
	transport.Config

	// Secret, Insecure and TLS are as in [tcp.Config].
	Secret   []byte
	Insecure bool
	TLS      *tls.Config

	// Require, if set, is the only link that this end takes.
	Require transport.LinkKind
	// SocketDir is where a listener offers shared memory to peers in other network namespaces,
	// which must have it at the same path. The default is /dev/shm.
	SocketDir string

	// Shm and Verbs have those links' own settings. What they have in common with this Config is taken from here.
	Shm   shm.Config
	Verbs verbs.Config
}

var kinds = []transport.LinkKind{transport.LinkShm, transport.LinkVerbs, transport.LinkTCP}

// An end is a Config that has been checked, with the parts of its links.
type end struct {
	Config
	admission       handshake.Admission
	shm, verbs, tcp handshake.Kit
}

func newEnd(cfg Config) (*end, error) {
	if cfg.Require != "" && !slices.Contains(kinds, cfg.Require) {
		return nil, fmt.Errorf("auto: Config.Require is %q; use one of %q, or none", cfg.Require, kinds)
	}
	if cfg.Require == transport.LinkVerbs && cfg.TLS != nil {
		return nil, fmt.Errorf("auto: Config.Require is %q, but %w", cfg.Require, errNotEncrypted)
	}
	e := &end{Config: cfg, admission: handshake.Admission{Secret: slices.Clone(cfg.Secret), Insecure: cfg.Insecure, TLS: cfg.TLS}}
	cfg.Shm.Config, cfg.Verbs.Config, cfg.Verbs.Secret, cfg.Verbs.Insecure = cfg.Config, cfg.Config, cfg.Secret, cfg.Insecure
	var err error
	if e.tcp, err = handshake.KitOf(tcp.Config{Config: cfg.Config, Secret: cfg.Secret, Insecure: cfg.Insecure, TLS: cfg.TLS}); err == nil {
		e.shm, err = handshake.KitOf(cfg.Shm)
	}
	if err == nil {
		e.verbs, err = handshake.KitOf(cfg.Verbs)
	}
	return e, err
}

var errNotEncrypted = errors.New("verbs cannot encrypt, as Config.TLS asks")

// rulesOut says why this end does not take a link, if it does not.
func (e *end) rulesOut(kind transport.LinkKind) error {
	switch {
	case e.Require != "" && e.Require != kind:
		return fmt.Errorf("its Config.Require is %q", e.Require)
	case kind == transport.LinkVerbs && e.TLS != nil:
		return errNotEncrypted
	}
	return nil
}

// Listen accepts connections at a host:port. Unless that is a loopback address, cfg needs a Secret, or Insecure.
func Listen(address string, cfg Config) (*transport.Listener, error) {
	e, err := newEnd(cfg)
	if err != nil {
		return nil, err
	}
	if cfg.Require == transport.LinkVerbs {
		if _, err := rdma.ActivePorts(cfg.Verbs.DeviceName, cfg.Verbs.Port); err != nil {
			return nil, err
		}
	}
	if err := checkSocketDir(cfg.SocketDir); err != nil {
		return nil, err
	}
	sockets, err := e.admission.ListenTCP(address)
	if err != nil {
		return nil, err
	}
	return (*transport.Listener)(handshake.Listen(listener{sockets, e}, engine.Config(cfg.Config), e.setup)), nil
}

type listener struct {
	net.Listener
	end *end
}

func (l listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		conn, err = l.end.tcp.Wrap(conn, handshake.Listening)
	}
	if err != nil {
		return nil, err
	}
	return &attempt{Conn: conn}, nil
}

func (l listener) Close() error { return errors.Join(l.Listener.Close(), l.end.verbs.Close()) }

// Dial connects to a listener. ctx bounds only the connecting, and Config.HandshakeTimeout each link's try.
// If the secrets differ, or the two ends can have no link that both allow, the error matches [transport.ErrRejected].
func Dial(ctx context.Context, address string, cfg Config) (*transport.Conn, error) {
	cfg.TLS = handshake.ForServer(cfg.TLS, address)
	e, err := newEnd(cfg)
	if err != nil {
		return nil, err
	}
	defer func() { _ = e.verbs.Close() }() // a connection holds its own device
	var passed error                       // why each faster link was
	for _, kind := range kinds {
		why := e.rulesOut(kind)
		if why == nil && kind == transport.LinkVerbs {
			_, why = rdma.ActivePorts(cfg.Verbs.DeviceName, cfg.Verbs.Port)
		}
		if why == nil {
			a := &attempt{kind: kind, passed: passed}
			c, err := e.dial(ctx, address, a)
			if err == nil || !a.admitted || ctx.Err() != nil {
				return (*transport.Conn)(c), err
			}
			why = err
		}
		if cfg.Require == "" || cfg.Require == kind {
			passed = errors.Join(passed, fmt.Errorf("%s: %w", kind, why))
		}
	}
	return nil, fmt.Errorf("%w, by any link: %w", transport.ErrRejected, passed)
}

// Only tests change it.
var dialTCP = handshake.DialTCP

func (e *end) dial(ctx context.Context, address string, a *attempt) (*engine.Conn, error) {
	return handshake.Dial(ctx, func(ctx context.Context) (net.Conn, error) {
		conn, err := dialTCP(ctx, address)
		if err == nil {
			a.Conn, err = e.tcp.Wrap(conn, handshake.Dialling)
		}
		return a, err
	}, engine.Config(e.Config.Config), e.setup)
}
