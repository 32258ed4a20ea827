package rcache

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache/internal/hold"
)

// A Cache remembers the registrations of one [Registrar]. It is safe for
// concurrent use. One that is dropped without Close keeps its registrations
// for the life of the process.
type Cache[K any] struct {
	// Lock order: the watcher's, then mu. The registrar is never called under mu.
	// It may end the goroutine that calls it, so whatever is taken before an unlock
	// or a wait is given back by defer.
	//
	// A hit takes no lock, and of the cache it reads only holds and index.
	holds hold.Table
	index index[K]

	registrar Registrar[K]
	limits    limits

	mu      sync.Mutex
	changed sync.Cond  // an entry has stopped registering or leaving
	entries catalog[K] // every entry that is not gone
	queues  queues[K]
	holes   map[*entry[K]]rangeSet // what has been unmapped of watched entries that are still held
	doomed  []*entry[K]            // leaving; the next unlock deregisters them
	pending int                    // entries that are registering
	leaving int                    // entries that are leaving
	stats   Stats                  // all but Hits, Deregistrations and Entries
	failure error                  // the first from Deregister
	closed  bool

	deregistrations atomic.Uint64 // written under mu

	refusals refusals
	tidier   *time.Timer // runs tidy; from the first entry that needs it until the cache is empty
	tidyFrom uintptr     // where tidy goes on
}

// The compiler inlines another package's function into an instance of a generic
// one only if it has done so in this package, so here is an instance of the hit path.
var _, _ = (*Cache[int]).Acquire, (*Handle[int]).Release

// New returns an empty cache in front of r.
func New[K any](r Registrar[K], cfg Config) (*Cache[K], error) {
	if r == nil {
		return nil, fmt.Errorf("%w: the registrar is nil", ErrInvalid)
	}
	l, err := newLimits(r, cfg)
	if err != nil {
		return nil, err
	}
	c := &Cache[K]{registrar: r, limits: l, holes: map[*entry[K]]rangeSet{}, stats: newStats()}
	c.changed.L = &c.mu
	c.holds.Init()
	c.index.init()
	process.add(c)
	return c, nil
}

// Acquire returns a handle to a registration that covers b with at least the
// local rights in flags, and exactly its remote rights if it has any. The
// caller must release the handle. A hit takes no lock and allocates nothing.
//
// An empty b or unknown flags give [ErrInvalid]. Other failures are a
// [*LimitError], a [*RegisterError], [ErrOverlap] or [ErrClosed].
func (c *Cache[K]) Acquire(b []byte, flags access.Flags) (Handle[K], error) {
	first := unsafe.SliceData(b) // escapes through miss, so b is on no stack
	r := Range{uintptr(unsafe.Pointer(first)), uintptr(len(b))}
	// Anonymous memory bypasses serves: returning through each frame is slow after a system call.
	if e := c.index.find(r, flags); e != nil &&
		(e.memory.trusted() || e.memory == MemoryAnonymous && watcher.Sync() || c.serves(e, allocation{})) {
		if ticket, ok := c.holds.Taker()(&e.holds, first); ok {
			return Handle[K]{c, e, ticket}, nil
		}
		c.settle(e)
	}
	return c.miss(request{Region: Region{Range: r}, flags: flags, first: first})
}

// TryAcquire is [Cache.Acquire] for a caller that must not wait, such as one that
// holds a lock. It calls no registrar, and reports whether it had a hit. It can miss
// where Acquire would hit, above all after a change to any watched memory.
func (c *Cache[K]) TryAcquire(b []byte, flags access.Flags) (Handle[K], bool) {
	first := unsafe.SliceData(b)
	e := c.index.find(Range{uintptr(unsafe.Pointer(first)), uintptr(len(b))}, flags)
	if e == nil || !e.memory.trusted() && !e.unchanged() {
		return Handle[K]{}, false
	}
	ticket, ok := c.holds.Taker()(&e.holds, first)
	if !ok {
		go c.settle(e) // it may deregister
		return Handle[K]{}, false
	}
	return Handle[K]{c, e, ticket}, true
}

// unchanged reports whether e is host memory that is fresh if it is still open
// afterwards. Unlike [Cache.check] it ends no entry, so it gives up at any news.
func (e *entry[K]) unchanged() bool {
	return e.memory != MemoryDevice && (!e.memory.watched() || watcher.Idle()) && e.anchor.intact(e.bytes())
}

// AcquireRegion is [Cache.Acquire] for device memory, and for host memory that
// is known by its address. Use Acquire for Go memory: an address cannot keep it
// alive, so it is not cached.
func (c *Cache[K]) AcquireRegion(r Region, flags access.Flags) (Handle[K], error) {
	if e := c.index.find(r.Range, flags); e != nil && c.serves(e, allocationOf(r)) {
		if ticket, ok := c.holds.Taker()(&e.holds, nil); ok {
			return Handle[K]{c, e, ticket}, nil
		}
		c.settle(e)
	}
	return c.miss(request{Region: r, flags: flags})
}

// serves reports whether e belongs to a and, if it is still open afterwards, is fresh.
func (c *Cache[K]) serves(e *entry[K], a allocation) bool {
	if e.memory == MemoryDevice || a.device != Host {
		return e.allocation() == a
	}
	return e.memory.trusted() || c.check(e)
}

// check ends e if its pages have changed. It reports false if it did, or could not tell.
func (c *Cache[K]) check(e *entry[K]) bool {
	if e.memory.watched() && !watcher.Sync() {
		return false
	}
	if e.anchor.intact(e.bytes()) {
		return true
	}
	c.mu.Lock()
	c.invalidate(e)
	c.unlock()
	return false
}

// Trim deregisters all idle entries, and returns their total size.
func (c *Cache[K]) Trim() (released int64) {
	watcher.Poll()
	c.mu.Lock()
	defer c.unlock()
	idle := c.idle(anyEntry, math.MaxInt64)
	c.evict(idle)
	return sizeOf(idle)
}

// Close deregisters the idle entries, and makes Acquire return [ErrClosed].
// Handles stay good, and their entries are deregistered when they are released;
// if there are any, the error matches [ErrInUse]. It also includes the first
// error from Deregister. A second Close returns nil.
func (c *Cache[K]) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	c.closed = true
	if c.tidier != nil {
		c.tidier.Stop()
	}
	c.retire(c.entries.overlapping(everywhere)...)
	for c.pending+c.leaving > 0 {
		c.wait()
	}
	if n := c.entries.len(); n > 0 {
		return errors.Join(c.failure, fmt.Errorf("%w: %d stay registered until their handles are released", ErrInUse, n))
	}
	process.remove(c)
	return c.failure
}
