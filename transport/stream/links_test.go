package stream_test

import (
	"context"
	"net"
	"path/filepath"
	"testing"

	"golang.org/x/net/nettest"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/internal/verbstest"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
	"github.com/pinpool/pinpool/transport/shm"
	"github.com/pinpool/pinpool/transport/stream"
	"github.com/pinpool/pinpool/transport/tcp"
	"github.com/pinpool/pinpool/transport/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func loopback(testing.TB) string { return "127.0.0.1:0" }

var (
	overShm = tt.Register(tt.Transport{
		Name:    "shm",
		Address: func(t testing.TB) string { return filepath.Join(t.TempDir(), "s") },
		Listen: func(address string, cfg transport.Config) (*transport.Listener, error) {
			return shm.Listen(address, shm.Config{Config: cfg})
		},
		Dial: func(ctx context.Context, address string, cfg transport.Config) (*transport.Conn, error) {
			return shm.Dial(ctx, address, shm.Config{Config: cfg})
		},
	})
	overTCP = tt.Register(tt.Transport{
		Name:    "tcp",
		Address: loopback,
		Listen: func(address string, cfg transport.Config) (*transport.Listener, error) {
			return tcp.Listen(address, tcp.Config{Config: cfg})
		},
		Dial: func(ctx context.Context, address string, cfg transport.Config) (*transport.Conn, error) {
			return tcp.Dial(ctx, address, tcp.Config{Config: cfg})
		},
	})
	overVerbs = tt.Register(tt.Transport{
		Name:    "verbs",
		Address: loopback,
		Listen: func(address string, cfg transport.Config) (*transport.Listener, error) {
			return verbs.Listen(address, verbs.Config{Config: cfg})
		},
		Dial: func(ctx context.Context, address string, cfg transport.Config) (*transport.Conn, error) {
			return verbs.Dial(ctx, address, verbs.Config{Config: cfg})
		},
	})
)

func TestShm(t *testing.T)   { testLink(t, overShm) }
func TestTCP(t *testing.T)   { testLink(t, overTCP) }
func TestVerbs(t *testing.T) { verbstest.Need(t); testLink(t, overVerbs) }

func testLink(t *testing.T, link *tt.Transport) {
	t.Run("nettest", func(t *testing.T) {
		nettest.TestConn(t, func() (a, b net.Conn, stop func(), err error) {
			a, b = pair(link.Fixture(t), transport.Config{})
			return a, b, func() { _, _ = a.Close(), b.Close() }, nil
		})
	})
	for _, test := range tests {
		t.Run(test.name, func(t *testing.T) { test.run(link.Fixture(t)) })
	}
}

// halfCloser is how programs find CloseWrite.
type halfCloser interface {
	net.Conn
	CloseWrite() error
}

func pair(f *tt.Fixture, cfg transport.Config) (a, b halfCloser) {
	x, y := f.PairWith(cfg, cfg)
	return stream.New(x).(halfCloser), stream.New(y).(halfCloser)
}
