package rcache

import (
	"cmp"
	"fmt"
	"math"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/cgroup"
)

// Config sets a cache's limits. The zero value is a good default.
type Config struct {
	// MaxBytes bounds the bytes registered, held or idle. The default is the
	// registrar's budget, or if it has none, half of the machine's memory or of the
	// cgroup's limit. A budget applies even if MaxBytes is larger.
	MaxBytes int64

	// MaxEntries bounds the registrations, held or idle. The default is 16,384.
	MaxEntries int

	// MaxHeapBytes bounds the size of the Go objects that entries keep alive: a
	// small slice keeps its whole array. An object that does not fit is registered
	// for each use. The default is 256 MiB, or the MaxBytes given if that is more.
	MaxHeapBytes int64

	// NoRemoteReuse gives each request for remote rights a registration of its own, which
	// has ended when Release returns. Otherwise a peer that was once given a key can
	// use it for as long as the entry is cached. A device may give the same number
	// to a later registration, as mlx5 does, and the old key then reaches that one.
	NoRemoteReuse bool

	// WholeDeclared makes a miss in memory given to [Declare], such as a pool's
	// chunk, register all of that range, so that its other parts hit. The rights are
	// only those asked for. Remote rights are never widened: acquire the whole buffer
	// once to give them. If the range is refused, or held entries leave no room for
	// it, only the request is registered.
	WholeDeclared bool
}

const (
	defaultMaxEntries   = 1 << 14
	defaultMaxHeapBytes = 256 << 20
)

// limits is a Config with its defaults, and what the registrar adds to it.
type limits struct {
	Config
	bytesLimit Limit // where MaxBytes comes from
	maxRange   int64
	noOverlap  bool
}

func newLimits[K any](r Registrar[K], cfg Config) (limits, error) {
	if cfg.MaxBytes < 0 || cfg.MaxEntries < 0 || cfg.MaxHeapBytes < 0 {
		return limits{}, fmt.Errorf("%w: a limit in %+v is negative; use 0 for the default", ErrInvalid, cfg)
	}
	l := limits{Config: cfg, bytesLimit: LimitBytes, maxRange: math.MaxInt64}
	l.MaxEntries = cmp.Or(cfg.MaxEntries, defaultMaxEntries)
	l.MaxHeapBytes = cmp.Or(cfg.MaxHeapBytes, max(cfg.MaxBytes, defaultMaxHeapBytes))
	if b, ok := r.(Budgeter); ok {
		l.applyBudget(b.Budget())
	}
	if l.MaxBytes == 0 {
		var machine unix.Sysinfo_t
		if err := unix.Sysinfo(&machine); err != nil {
			return limits{}, fmt.Errorf("rcache: sysinfo: %w; set Config.MaxBytes", err)
		}
		l.MaxBytes = cgroup.Cap(int64(machine.Totalram)*int64(machine.Unit)) / 2
	}
	if m, ok := r.(RangeLimiter); ok {
		if n := m.MaxRange(); n > 0 {
			l.maxRange = n
		}
	}
	if o, ok := r.(OverlapBanner); ok {
		l.noOverlap = o.BansOverlap()
	}
	return l, nil
}

func (l *limits) applyBudget(budget int64) {
	if budget <= 0 || l.MaxBytes != 0 && l.MaxBytes < budget {
		return
	}
	l.MaxBytes, l.bytesLimit = budget, LimitRegistrar
	if budget == MemlockBudget() {
		l.bytesLimit = LimitMemlock
	}
}

// fits reports whether r would fit into an empty cache.
func (l *limits) fits(r Range) bool { return r.Len <= uintptr(min(l.MaxBytes, l.maxRange)) }
