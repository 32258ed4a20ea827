package rcache

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/errkind"
)

// Errors to test for with [errors.Is]. An unmapped range gives [access.ErrUnmapped].
var (
	// ErrClosed reports use of a closed cache. It also matches [fs.ErrClosed].
	ErrClosed = errkind.New("rcache: the cache is closed", fs.ErrClosed)

	// ErrInvalid reports an empty or overflowing range, unknown flags or a bad Config.
	ErrInvalid = errors.New("rcache: invalid argument")

	// ErrExhausted is what a [Registrar] wraps to have idle entries evicted. From
	// Acquire it means that the request may succeed once handles are released.
	ErrExhausted = errors.New("rcache: out of registration resources")

	// ErrTooLarge reports a request that would not fit even into an empty cache.
	ErrTooLarge = errors.New("rcache: range too large to register")

	// ErrRefused reports a mapping that cannot be registered with the rights asked for.
	ErrRefused = errors.New("rcache: mapping refused")

	// ErrOverlap reports a request that overlaps a held entry of an [OverlapBanner].
	ErrOverlap = errors.New("rcache: the registrar allows no overlap")

	// ErrInUse reports that handles were still held when the cache was closed.
	ErrInUse = errors.New("rcache: closed with entries still held")
)

// A Limit is something that bounds registrations.
type Limit uint8

// The limits.
const (
	LimitBytes     Limit = iota + 1 // Config.MaxBytes
	LimitEntries                    // Config.MaxEntries
	LimitRange                      // the largest range of a RangeLimiter
	LimitMemlock                    // RLIMIT_MEMLOCK
	LimitRegistrar                  // another resource of the registrar
)

// String names the limit.
func (l Limit) String() string {
	return nameOf(l, "no limit", "Config.MaxBytes", "Config.MaxEntries",
		"the registrar's largest range", "RLIMIT_MEMLOCK", "the registrar's capacity")
}

func (l Limit) remedy() string {
	switch l {
	case LimitRange:
		return "use a device that takes larger ranges"
	case LimitMemlock:
		return "raise it (ulimit -l, LimitMEMLOCK= in systemd, --ulimit memlock= in Docker) or grant CAP_IPC_LOCK"
	}
	return "raise it"
}

func nameOf[T ~uint8](v T, names ...string) string {
	if int(v) < len(names) {
		return names[v]
	}
	return fmt.Sprintf("%T(%d)", v, uint8(v))
}

// A LimitError reports a request that does not fit, whatever is evicted. It
// matches [ErrTooLarge] if it never can, and [ErrExhausted] otherwise.
type LimitError struct {
	Limit   Limit
	Max     int64 // entries for LimitEntries, else bytes; 0 if it is not known
	Bytes   int64 // registered by this cache
	Request int64 // bytes
	Err     error // the registrar's, if it was asked
}

func (e *LimitError) tooLarge() bool {
	return e.Limit != LimitEntries && e.Max > 0 && e.Request > e.Max
}

// Error gives the limit, the bytes registered, the request and the remedy.
func (e *LimitError) Error() string {
	limit, remedy := e.Limit.String(), "release handles"
	if e.Max > 0 {
		limit += fmt.Sprintf(" of %d", e.Max)
	}
	if e.Err != nil {
		limit += fmt.Sprintf(" (%v)", e.Err)
	}
	if e.tooLarge() {
		remedy = "acquire smaller pieces"
	}
	return fmt.Sprintf("rcache: a request for %d bytes, with %d bytes registered, exceeds %s; %s, or %s",
		e.Request, e.Bytes, limit, remedy, e.Limit.remedy())
}

// Is matches [ErrTooLarge] or [ErrExhausted].
func (e *LimitError) Is(target error) bool {
	if e.tooLarge() {
		return target == ErrTooLarge
	}
	return target == ErrExhausted
}

// Unwrap returns the registrar's error.
func (e *LimitError) Unwrap() error { return e.Err }

// A RegisterError reports a region that could not be registered. It matches
// [ErrRefused] if a mapping accounts for that.
type RegisterError struct {
	Region  Region
	Flags   access.Flags
	Err     error                // the registrar's or the kernel's; nil if the protection alone rules it out
	Refusal *access.RefusalError // the mapping, the cause and the remedy; nil if no mapping is to blame
}

// Error gives the region and the causes.
func (e *RegisterError) Error() string {
	s := fmt.Sprintf("rcache: cannot register %v %v", e.Region.Range, e.Flags)
	for _, err := range e.Unwrap() {
		s += ": " + err.Error()
	}
	return s
}

// Is matches [ErrRefused] if there is a refusal.
func (e *RegisterError) Is(target error) bool { return target == ErrRefused && e.Refusal != nil }

// Unwrap returns Err and Refusal, where they are set.
func (e *RegisterError) Unwrap() []error {
	var errs []error
	if e.Err != nil {
		errs = append(errs, e.Err)
	}
	if e.Refusal != nil {
		errs = append(errs, e.Refusal)
	}
	return errs
}
