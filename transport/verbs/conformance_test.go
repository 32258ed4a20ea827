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

var subject, pushing = register("verbs", false), register("push", true)

func register(name string, push bool) *tt.Transport {
	return tt.Register(tt.Transport{
		Name:    name,
		Address: func(testing.TB) string { return loopback },
		Listen: func(address string, cfg transport.Config) (*transport.Listener, error) {
			return Listen(address, Config{Config: cfg, Secret: secret, AllowPush: push})
		},
		Dial: func(ctx context.Context, address string, cfg transport.Config) (*transport.Conn, error) {
			return Dial(ctx, address, Config{Config: cfg, Secret: secret, AllowPush: push})
		},
		Path: func(kind tt.Kind) transport.Path {
			if kind == tt.ShmPrivate || !kind.Writable() && verbstest.PinsForWrite() {
				return transport.PathPipelined
			}
			return transport.PathRDMARead
		},
		Push: push,
	})
}

func TestConformance(t *testing.T) { verbstest.Need(t); subject.Conform(t) }
func TestFaults(t *testing.T)      { verbstest.Need(t); subject.Faults(t) }
func TestSoak(t *testing.T)        { verbstest.Need(t); subject.Soak(t) }

// AllowPush concerns only windows.
func TestConformanceWithPush(t *testing.T) { verbstest.Need(t); pushing.Windows(t) }

func TestRevoking(t *testing.T) {
	verbstest.Need(t)
	for _, setting := range []*tt.Transport{subject, pushing} {
		t.Run(setting.Name, func(t *testing.T) { setting.Revoking(t, 1000) })
	}
}

func TestHugeMessage(t *testing.T) {
	if verbstest.Need(t); testing.Short() {
		t.Skip("it moves 2 GiB")
	}
	subject.Fixture(t).HugeMessage(tt.Anonymous)
}
