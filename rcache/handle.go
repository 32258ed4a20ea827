package rcache

import (
	"errors"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/numa"
	"github.com/pinpool/pinpool/rcache/internal/hold"
)

// A Handle keeps a registration, and the slice it was acquired for, alive until
// it is released. It may be copied and passed to another goroutine; releasing
// one copy releases all, but two must not be released at the same time. The zero value is empty.
type Handle[K any] struct {
	cache  *Cache[K]
	entry  *entry[K]
	ticket hold.Ticket // keeps the slice, since the entry may pin only another object on its page
}

// Key returns the registrar's key, or the zero value if h is empty.
func (h *Handle[K]) Key() (key K) {
	if h.entry == nil {
		return key
	}
	return h.entry.key
}

// Range returns the registered range, which contains the one acquired.
func (h *Handle[K]) Range() Range {
	if h.entry == nil {
		return Range{}
	}
	return h.entry.bytes()
}

// Flags returns the rights of the registration, which include those asked for.
func (h *Handle[K]) Flags() access.Flags {
	if h.entry == nil {
		return access.ReadOnly
	}
	return h.entry.flags()
}

// Node returns where the pages were just after they were registered:
// a node, [numa.Mixed] or [numa.Unknown].
func (h *Handle[K]) Node() numa.Node {
	if h.entry == nil {
		return numa.Unknown
	}
	return numa.Node(h.entry.node)
}

// Uncached returns why the registration serves only this use, or 0 if it was cached.
func (h *Handle[K]) Uncached() Reason {
	if h.entry == nil {
		return 0
	}
	return h.entry.reason
}

// Stale reports whether h is empty, or some of its range may no longer mean the
// registered pages. It costs what a hit does. The key stays registered until
// Release; acquire again for one that is fresh.
//
// It errs on the safe side: any new change time of a file counts, and a write
// system call gives one; so does a watcher that is too busy to tell, while that lasts.
// For memory that cannot be cached it knows only of [Invalidate].
func (h *Handle[K]) Stale() bool {
	c, e := h.cache, h.entry
	if e == nil {
		return true
	}
	return !e.memory.trusted() && e.anchor != nil && !c.check(e) || h.ended()
}

// ended reports whether the cache knows already that h is stale.
func (h *Handle[K]) ended() bool {
	c, e := h.cache, h.entry
	if e.holds.IsOpen() {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return e.stale || e.state > retired
}

// Unmapped reports whether some of b, which lies in h's range, is known to have been
// unmapped or undeclared since h was acquired, whatever is at its address now. It tells
// a buffer that is gone from one that is only [Handle.Stale] and can be acquired
// again: its pages were discarded, its file was written, or a neighbour went.
//
// It makes system calls, so ask Stale first. An empty handle gives false. Of memory
// that cannot be cached it knows only whether something is mapped there now.
func (h *Handle[K]) Unmapped(b []byte) bool {
	c, e, r := h.cache, h.entry, RangeOf(b)
	if e == nil || e.memory == MemoryDevice {
		return false
	}
	for _, err := range mappings(r) {
		if errors.Is(err, access.ErrUnmapped) {
			return true
		}
	}
	if e.anchor != nil && !e.anchor.mapped(r) {
		return true
	}
	watcher.Sync()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.holes[e].overlaps(r)
}

// Release gives the registration back and empties h. If the entry is stale or
// not cached, the last Release deregisters it. Releasing an empty handle, or a
// copy of a released one, does nothing.
func (h *Handle[K]) Release() {
	c, e, ticket := h.cache, h.entry, h.ticket
	if e == nil {
		return
	}
	*h = Handle[K]{}
	if (ticket.DropSlot() || ticket.DropSpare(&e.holds)) && e.holds.MustTell() {
		c.settle(e)
	}
}
