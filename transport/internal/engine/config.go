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

	MaxLargeMessages        int
	MaxConns                int
	MaxTotalUnexpectedBytes int64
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
	case cfg.MaxLargeMessages < 0 || cfg.MaxLargeMessages > link.MaxOffers:
		return fmt.Errorf("transport: Config.MaxLargeMessages is %d; use at most %d, or 0 for the default", cfg.MaxLargeMessages, link.MaxOffers)
	case cfg.MaxConns < 0:
		return fmt.Errorf("transport: Config.MaxConns is %d; %s", cfg.MaxConns, remedy)
	case cfg.MaxTotalUnexpectedBytes < 0:
		return fmt.Errorf("transport: Config.MaxTotalUnexpectedBytes is %d; %s", cfg.MaxTotalUnexpectedBytes, remedy)
	case cfg.MaxTotalUnexpectedBytes > 0 && cfg.WithDefaults().share() < minShare:
		return fmt.Errorf("transport: Config.MaxTotalUnexpectedBytes is %d, which leaves each of %d connections less than %d; raise it, or lower MaxConns",
			cfg.MaxTotalUnexpectedBytes, cfg.WithDefaults().MaxConns, minShare)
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
	cfg.MaxLargeMessages = cmp.Or(cfg.MaxLargeMessages, 1024)
	if total := cfg.MaxTotalUnexpectedBytes; total > 0 {
		cfg.MaxConns = cmp.Or(cfg.MaxConns, int(min(max(total/minShare, 1), 1024)))
		// The inverse of newAccount, for three quarters of the share.
		cfg.MaxUnexpectedBytes = min(cfg.MaxUnexpectedBytes, (cfg.share()/4*3-cost(link.MaxPayload)-1)/5*4)
	}
	cfg.MaxHandshakes = cmp.Or(cfg.MaxHandshakes, 128)
	cfg.HandshakeTimeout = cmp.Or(cfg.HandshakeTimeout, 10*time.Second)
	cfg.CloseTimeout = cmp.Or(cfg.CloseTimeout, 5*time.Second)
	return cfg
}

// minShare has room for a few eager messages.
const minShare = 32 << 10

// share is what each connection of a listener has of its budget. Shares are equal, so no peer can take another's.
func (cfg Config) share() int64 { return cfg.MaxTotalUnexpectedBytes / int64(cfg.MaxConns) }

// roomForDescriptions is enough for the longest list, unless a quarter of the connection's share is less.
func (cfg Config) roomForDescriptions() int {
	const most = 20 << 20
	if cfg.MaxTotalUnexpectedBytes == 0 {
		return most
	}
	return int(min(most, cfg.share()/4/descriptionGrowth))
}

// Limits is what one side lets the other send. It is part of the wire format.
type Limits struct {
	MaxMessageBytes    int64
	MaxUnexpectedBytes int64
	Forbid             link.Path
	MaxLargeMessages   uint16
	// Full says that the sender is a listener that has its MaxConns.
	Full bool
}

// Limits returns those that cfg sets.
func (cfg Config) Limits() Limits {
	cfg = cfg.WithDefaults()
	return Limits{cfg.MaxMessageBytes, cfg.MaxUnexpectedBytes, cfg.Forbid, uint16(cfg.MaxLargeMessages), false}
}

// ErrFull is what both ends get for a connection beyond MaxConns.
var ErrFull = fmt.Errorf("%w: the listener has as many connections as its Config.MaxConns allows; try again later, or raise that limit", ErrLimit)

// Check reports limits that allow no connection.
func (l Limits) Check() error {
	if l.MaxMessageBytes <= 0 || l.MaxUnexpectedBytes <= 0 || l.MaxUnexpectedBytes > maxLimit || l.MaxLargeMessages == 0 || l.MaxLargeMessages > link.MaxOffers {
		return link.Violation("a hello with the limits %+v", l)
	}
	if l.Full {
		return ErrFull
	}
	return nil
}
