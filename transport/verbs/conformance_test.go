package verbs

import (
	"context"
	"testing"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/internal/verbstest"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var subject = tt.Register(tt.Transport{
	Name:    "verbs",
	Address: func(testing.TB) string { return loopback },
	Listen: func(address string, cfg transport.Config) (*transport.Listener, error) {
		return Listen(address, Config{Config: cfg, Secret: secret})
	},
	Dial: func(ctx context.Context, address string, cfg transport.Config) (*transport.Conn, error) {
		return Dial(ctx, address, Config{Config: cfg, Secret: secret})
	},
	Path: func(kind tt.Kind) transport.Path {
		if kind == tt.ShmPrivate || !kind.Writable() && verbstest.PinsForWrite() {
			return transport.PathPipelined
		}
		return transport.PathRDMARead
	},
})

func TestConformance(t *testing.T) { verbstest.Need(t); subject.Conform(t) }
func TestFaults(t *testing.T)      { verbstest.Need(t); subject.Faults(t) }
func TestSoak(t *testing.T)        { verbstest.Need(t); subject.Soak(t) }

func TestHugeMessage(t *testing.T) {
	if verbstest.Need(t); testing.Short() {
		t.Skip("it moves 2 GiB")
	}
	subject.Fixture(t).HugeMessage(tt.Anonymous)
}
