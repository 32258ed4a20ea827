package engine

import (
	"cmp"
	"fmt"
	"time"

	"github.com/pinpool/pinpool/internal/link"
)

// Config has the fields of transport.Config, which documents them.
type Config struct {
	Forbid             link.Path
	MaxMessageBytes    int64
	MaxUnexpectedBytes int64
	MaxHandshakes      int
	HandshakeTimeout   time.Duration
	CloseTimeout       time.Duration
	OnReject           func(error)
}

// maxLimit keeps sums of limits far from overflow.
const maxLimit = 1 << 56

// Check reports a bad field.
func (cfg Config) Check() error {
	const remedy = "use 0 for the default"
	switch {
	case cfg.Forbid&link.Eager != 0 || cfg.Forbid&^link.AllPaths != 0:
		return fmt.Errorf("transport: Config.Forbid is %v; it can hold only the paths of large messages", cfg.Forbid)
	case cfg.MaxMessageBytes < 0:
		return fmt.Errorf("transport: Config.MaxMessageBytes is %d; %s", cfg.MaxMessageBytes, remedy)
	case cfg.MaxUnexpectedBytes < 0:
		return fmt.Errorf("transport: Config.MaxUnexpectedBytes is %d; %s", cfg.MaxUnexpectedBytes, remedy)
	case cfg.MaxHandshakes < 0:
		return fmt.Errorf("transport: Config.MaxHandshakes is %d; %s", cfg.MaxHandshakes, remedy)
	case cfg.HandshakeTimeout < 0:
		return fmt.Errorf("transport: Config.HandshakeTimeout is %v; %s", cfg.HandshakeTimeout, remedy)
	case cfg.CloseTimeout < 0:
		return fmt.Errorf("transport: Config.CloseTimeout is %v; %s", cfg.CloseTimeout, remedy)
	}
	return nil
}

// WithDefaults fills in the fields that are zero.
func (cfg Config) WithDefaults() Config {
	cfg.MaxMessageBytes = min(cmp.Or(cfg.MaxMessageBytes, 64<<30), maxLimit)
	cfg.MaxUnexpectedBytes = min(cmp.Or(cfg.MaxUnexpectedBytes, 4<<20), maxLimit)
	cfg.MaxHandshakes = cmp.Or(cfg.MaxHandshakes, 128)
	cfg.HandshakeTimeout = cmp.Or(cfg.HandshakeTimeout, 10*time.Second)
	cfg.CloseTimeout = cmp.Or(cfg.CloseTimeout, 5*time.Second)
	return cfg
}

// Limits is what one side lets the other send. It is part of the wire format.
type Limits struct {
	MaxMessageBytes    int64
	MaxUnexpectedBytes int64
	Forbid             link.Path
}

// Limits returns those that cfg sets.
func (cfg Config) Limits() Limits {
	cfg = cfg.WithDefaults()
	return Limits{cfg.MaxMessageBytes, cfg.MaxUnexpectedBytes, cfg.Forbid}
}

// Check reports limits that no Config gives.
func (l Limits) Check() error {
	if l.MaxMessageBytes <= 0 || l.MaxUnexpectedBytes <= 0 || l.MaxUnexpectedBytes > maxLimit {
		return link.Violation("a hello with the limits %+v", l)
	}
	return nil
}
