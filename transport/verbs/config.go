package verbs

import (
	"errors"
	"fmt"
	"slices"

	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/numa"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// Config configures one end of a connection. The zero value works on loopback,
// and chooses the device, port, GID and MTU.
type Config struct {
	transport.Config

	// Secret, if set, must be the same at both ends. Each proves that it has it,
	// without sending it, before anything about its queue pair is told. Use 16
	// or more random bytes: who sees a handshake can try guesses at leisure.
	Secret []byte
	// Insecure lets a listener that other machines can reach go without a Secret,
	// and one on loopback accept other users without one.
	Insecure bool

	// AllowPush gives the peer keys that write into this side's windows for writing, which are otherwise
	// served through frames. It trusts the peer not to use such a key after it has let go of the window.
	AllowPush bool

	// Device, if set, is used with its cache, and must stay open until the
	// listener and all connections are closed. Otherwise the package opens a
	// device when the first connection needs it, and closes it after the last.
	Device *rdma.Device
	// DeviceName and Port narrow the choice among the active ports.
	DeviceName string
	Port       int
	// GIDIndex, such as new(3), chooses an entry in the port's table. The default
	// is the RoCE v2 entry with the TCP connection's own address, or else one
	// that is routable.
	GIDIndex *int
	// MTU is a power of two from 256 to 4096. The default is the port's. A
	// connection uses the smaller of its two ends'.
	MTU int
	// ServiceLevel, up to 15, and TrafficClass mark this end's packets, for a
	// fabric that gives RDMA a priority of its own.
	ServiceLevel, TrafficClass uint8

	// QueueDepth is how many frames the peer can have sent and this side not read, from 4 to 1024. The default is 16,
	// or what a port above 200 Gb/s needs. On a card without shared receive queues each pins 8 KiB.
	QueueDepth int

	// PKey is the InfiniBand partition to use, such as 0x8001. The default is the first in the port's table.
	PKey uint16
	// RouterLID is the LID of the InfiniBand router through which peers in other subnets are reached.
	RouterLID uint16
	// Near prefers cards on a NUMA node, such as that of a GPU. The default is the nodes on which this process may run.
	Near numa.Placement
}

// settings is a Config that has been checked, and that the caller can no longer change.
type settings struct {
	Config
	keeper *keeper // of a listener
}

func (cfg settings) admission() handshake.Admission {
	return handshake.Admission{Secret: cfg.Secret, Insecure: cfg.Insecure}
}

func (cfg settings) common() engine.Config { return engine.Config(cfg.Config.Config) }

func validMTU(mtu int) bool     { return mtu >= 256 && mtu <= 4096 && mtu&(mtu-1) == 0 }
func validDepth(depth int) bool { return depth >= 4 && depth <= 1024 }

func (cfg Config) checked() (settings, error) {
	s := settings{Config: cfg}
	err := s.check()
	return s, err
}

func (cfg *settings) check() error {
	cfg.Secret = slices.Clone(cfg.Secret)
	if cfg.GIDIndex != nil {
		cfg.GIDIndex = new(*cfg.GIDIndex)
	}
	switch {
	case cfg.Device != nil && cfg.DeviceName != "":
		return errors.New("verbs: Config.Device and Config.DeviceName are both set; use one")
	case cfg.Port < 0:
		return fmt.Errorf("verbs: Config.Port is %d; ports count from 1, and 0 means any", cfg.Port)
	case cfg.GIDIndex != nil && (*cfg.GIDIndex < 0 || *cfg.GIDIndex > maxGIDIndex):
		return fmt.Errorf("verbs: Config.GIDIndex is %d; use 0 to %d, or nil to have one chosen", *cfg.GIDIndex, maxGIDIndex)
	case cfg.MTU != 0 && !validMTU(cfg.MTU):
		return fmt.Errorf("verbs: Config.MTU is %d; use 256, 512, 1024, 2048, 4096, or 0 for the port's", cfg.MTU)
	case cfg.ServiceLevel > 15:
		return fmt.Errorf("verbs: Config.ServiceLevel is %d; use 0 to 15", cfg.ServiceLevel)
	case cfg.QueueDepth != 0 && !validDepth(cfg.QueueDepth):
		return fmt.Errorf("verbs: Config.QueueDepth is %d; use 4 to 1024, or 0 for the default", cfg.QueueDepth)
	}
	if cfg.Device != nil {
		cfg.DeviceName = cfg.Device.Info().Name
	}
	return errors.Join(cfg.admission().Check(), cfg.common().Check())
}
