package rcache

import (
	"errors"
	"math"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/procmap"
)

// A Registrar makes and undoes registrations, each named by a key. It may also
// be a [Budgeter], a [RangeLimiter], an [OverlapBanner] or an [Admitter].
//
// The cache calls it from many goroutines at once and under no lock. Register
// runs within Acquire. Deregister runs within any function of this package but
// TryAcquire, on any cache, and on the cache's own goroutines, so do not call them
// while holding a lock that Deregister takes. A registrar may unmap memory and
// call [Invalidate], but must not acquire from or close its own cache.
//
// When the cache is full it evicts idle entries. If every entry is held, Acquire
// does not wait: it returns a [*LimitError].
type Registrar[K any] interface {
	// Register registers r, which may be wider than what was acquired. The flags
	// include the rights that they imply.
	//
	// After an error that matches [ErrExhausted], ENOMEM or EAGAIN the cache evicts
	// idle entries and tries again, unless it is ENOMEM for a range larger than
	// RLIMIT_MEMLOCK. Other errors evict nothing and reach the caller in a
	// [*RegisterError]; but a full cache makes room before it calls Register.
	Register(r Region, flags access.Flags) (K, error)

	// Deregister is called once for each key, when nobody holds it. The memory may
	// be unmapped by then. Errors, panics and calls of runtime.Goexit are counted in
	// [Stats], and [Cache.Close] returns the first.
	Deregister(key K) error
}

// A Budgeter is a registrar that can keep only so much registered.
type Budgeter interface {
	// Budget returns that number of bytes, or 0 for no limit. A registrar that
	// pins pages returns [MemlockBudget]. It is asked once, by [New].
	Budget() int64
}

// A RangeLimiter is a registrar whose registrations have a largest size.
type RangeLimiter interface {
	// MaxRange returns that size in bytes, or 0 for no limit. It is asked once, by [New].
	MaxRange() int64
}

// An OverlapBanner is a registrar that cannot register an address twice. The
// cache evicts the idle entries in the way of a new one, and returns
// [ErrOverlap] if one is held.
type OverlapBanner interface {
	// BansOverlap reports whether the ban applies. It is asked once, by [New].
	BansOverlap() bool
}

// An Admitter is a registrar that takes only some memory.
type Admitter interface {
	// Admit sees the region of each miss as it was acquired, before anything is
	// rounded, watched or evicted. Acquire returns its error unchanged.
	Admit(r Region, flags access.Flags, m Memory) error
}

// MemlockBudget returns how many bytes this process may pin: its
// RLIMIT_MEMLOCK, or 0 if that is unlimited or the process has CAP_IPC_LOCK.
func MemlockBudget() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur > math.MaxInt64 || mayLockAnything() {
		return 0
	}
	return max(int64(limit.Cur), 1) // a limit of zero is not "no limit"
}

func mayLockAnything() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	if err != nil || sets[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	// The capability counts only in the first user namespace, which maps every id.
	ids, err := procmap.ReadFile("uid_map")
	return err != nil || strings.Contains(string(ids), "4294967295")
}

func isExhausted(err error) bool {
	return errors.Is(err, ErrExhausted) || errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EAGAIN)
}
