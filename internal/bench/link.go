package bench

import (
	"context"
	"io"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/shm"
	"github.com/pinpool/pinpool/transport/tcp"
	"github.com/pinpool/pinpool/transport/verbs"
)

// A Link says how two processes meet.
type Link struct {
	Transport Transport
	Addr      string // a socket's path, or host:port if the transport is Networked
	Push      bool

	// For those; Device is for Verbs.
	Device   string
	Secret   []byte
	Insecure bool
}

// A Conn is a *transport.Conn, or a Unix socket that stands in for one. A socket has no tags and no message
// boundaries, so both ends must agree on the order and the length of their messages.
type Conn interface {
	Send(ctx context.Context, tag transport.Tag, b []byte) error
	Recv(ctx context.Context, tag transport.Tag, b []byte) (int, error)
	Close() error
}

// A Listener accepts Conns.
type Listener struct {
	io.Closer
	Addr   string
	Accept func(context.Context) (Conn, error)
}

// Local gives l an address on this machine. The caller must call remove, and may as soon as all have connected.
func (l *Link) Local() (remove func(), err error) {
	if l.Transport.Networked() {
		l.Addr = "127.0.0.1:0"
		return func() {}, nil
	}
	parent := os.TempDir()
	if len(parent) > 64 { // A socket's path has 107 bytes at most.
		parent = "/tmp"
	}
	dir, err := os.MkdirTemp(parent, "pinpool-")
	l.Addr = filepath.Join(dir, "socket")
	return func() { _ = os.RemoveAll(dir) }, err
}

func (l Link) verbsConfig() verbs.Config {
	return verbs.Config{DeviceName: l.Device, Secret: l.Secret, Insecure: l.Insecure}
}

// Listen listens at l.Addr.
func (l Link) Listen() (*Listener, error) {
	var listener *transport.Listener
	var err error
	switch l.Transport {
	case UnixSocket:
		return listenSocket(l.Addr)
	case Verbs:
		listener, err = verbs.Listen(l.Addr, l.verbsConfig())
	case TCP:
		listener, err = tcp.Listen(l.Addr, tcp.Config{Secret: l.Secret, Insecure: l.Insecure})
	default:
		listener, err = shm.Listen(l.Addr, shm.Config{AllowPush: l.Push})
	}
	if err != nil {
		return nil, err
	}
	accept := func(ctx context.Context) (Conn, error) { return listener.Accept(ctx) }
	return &Listener{listener, listener.Addr().String(), accept}, nil
}

// Dial connects to l.Addr.
func (l Link) Dial(ctx context.Context) (Conn, error) {
	switch l.Transport {
	case UnixSocket:
		c, err := new(net.Dialer).DialContext(ctx, "unix", l.Addr)
		return newSocket(ctx, c, err)
	case Verbs:
		return verbs.Dial(ctx, l.Addr, l.verbsConfig())
	case TCP:
		return tcp.Dial(ctx, l.Addr, tcp.Config{Secret: l.Secret, Insecure: l.Insecure})
	}
	return shm.Dial(ctx, l.Addr, shm.Config{AllowPush: l.Push})
}

func listenSocket(path string) (*Listener, error) {
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	return &Listener{listener, path, func(ctx context.Context) (Conn, error) {
		defer context.AfterFunc(ctx, func() { listener.Close() })()
		c, err := listener.Accept()
		return newSocket(ctx, c, err)
	}}, nil
}

// A socket heeds the context that it was made with, which spares each call the cost of watching one.
type socket struct {
	net.Conn
	unwatch func() bool
}

func newSocket(ctx context.Context, c net.Conn, err error) (Conn, error) {
	if err != nil {
		return nil, err
	}
	return socket{c, context.AfterFunc(ctx, func() { _ = c.SetDeadline(time.Now()) })}, nil
}

func (s socket) Close() error {
	s.unwatch()
	return s.Conn.Close()
}

// emptyMessage stands for a message of no bytes, which a stream cannot carry.
var emptyMessage = []byte{0}

func (s socket) Send(_ context.Context, _ transport.Tag, b []byte) error {
	if len(b) == 0 {
		b = emptyMessage
	}
	_, err := s.Write(b)
	return err
}

func (s socket) Recv(_ context.Context, _ transport.Tag, b []byte) (int, error) {
	if len(b) == 0 {
		_, err := io.ReadFull(s.Conn, make([]byte, len(emptyMessage)))
		return 0, err
	}
	return io.ReadFull(s.Conn, b)
}
