package rcache

import (
	"fmt"
	"math"
	"slices"
)

// makeRoom reports whether an entry for want can be added now. If not, it has
// evicted entries or found some on their way out, and the caller must wait for
// them. It evicts nothing for a request that it refuses. c.mu is held.
func (c *Cache[K]) makeRoom(device Device, s *target, want Range) (ready bool, err error) {
	size := int64(min(want.Len, math.MaxInt64))
	switch {
	case want.Len > uintptr(c.limits.maxRange):
		return false, c.limitError(LimitRange, c.limits.maxRange, size)
	case size > c.limits.MaxBytes:
		return false, c.limitError(c.limits.bytesLimit, c.limits.MaxBytes, size)
	}
	if c.limits.noOverlap {
		if ready, err := c.clearOverlaps(device, want); !ready {
			return false, err
		}
	}
	bytes, entries := size-(c.limits.MaxBytes-c.stats.Bytes), c.entries.len()+1-c.limits.MaxEntries
	switch {
	case bytes <= 0 && entries <= 0:
		return c.makeHeapRoom(s), nil
	case c.leaving > 0:
		return false, nil
	}
	var victims []*entry[K]
	if bytes <= c.queues.bytes {
		victims = c.idle(anyEntry, bytes)
	}
	switch {
	case entries > c.queues.len:
		err = c.limitError(LimitEntries, int64(c.limits.MaxEntries), size)
	case bytes > sizeOf(victims):
		err = c.limitError(c.limits.bytesLimit, c.limits.MaxBytes, size)
	default:
		c.evict(victims)
	}
	return false, err
}

func (c *Cache[K]) limitError(l Limit, limit, request int64) *LimitError {
	return &LimitError{Limit: l, Max: limit, Bytes: c.stats.Bytes, Request: request}
}

// clearOverlaps is makeRoom for the ban on overlap.
func (c *Cache[K]) clearOverlaps(device Device, want Range) (ready bool, err error) {
	var victims []*entry[K]
	ready = true
	for e := range c.entries.each(want) {
		if e.allocation().device != device {
			continue
		}
		if e.state.live() && c.holds.Held(&e.holds) {
			return false, fmt.Errorf("%w: %v overlaps %v, which is held %v; release it first, or acquire the whole buffer at once",
				ErrOverlap, want, e.bytes(), e.flags())
		}
		if ready = false; e.state == cached {
			victims = append(victims, e)
		}
	}
	c.evict(victims)
	return ready, nil
}

// makeHeapRoom is makeRoom for MaxHeapBytes. An object that cannot fit is not cached.
func (c *Cache[K]) makeHeapRoom(s *target) (ready bool) {
	o, ok := s.anchor.(*object)
	if !ok || s.reason != 0 {
		return true
	}
	size := int64(o.size)
	if size <= c.limits.MaxHeapBytes {
		excess := c.stats.HeapBytes + size - c.limits.MaxHeapBytes
		if excess <= 0 || c.pinned(o) != nil {
			return true
		}
		if c.leaving > 0 || c.evict(c.idleObjects(excess)) {
			return false
		}
	}
	s.reason = ReasonHeapLimit
	return true
}

// idleObjects picks idle entries that alone keep the given bytes of Go objects
// alive, or none if there are not enough.
func (c *Cache[K]) idleObjects(bytes int64) []*entry[K] {
	if bytes > c.queues.objectBytes {
		return nil
	}
	picked := map[*object]int32{}
	victims := c.idleUntil(isGoHeap, func(e *entry[K]) bool {
		o := e.anchor.(*object)
		if picked[o]++; picked[o] == o.entries {
			bytes -= int64(o.size)
		}
		return bytes <= 0
	})
	if bytes > 0 {
		return nil
	}
	return slices.DeleteFunc(victims, func(e *entry[K]) bool {
		o := e.anchor.(*object)
		return picked[o] < o.entries
	})
}

// pinned returns the cache's own record of the object that o describes, or nil.
func (c *Cache[K]) pinned(o *object) *object {
	for e := range c.entries.each(Range{o.base, o.size}) {
		if e.reason != 0 {
			break // the rest share no object
		}
		if have, ok := e.anchor.(*object); ok && have.base == o.base {
			return have
		}
	}
	return nil
}

// pin returns the anchor for a new entry at s. If it is an object, first points into it.
func (c *Cache[K]) pin(s *target, first *byte) anchor {
	o, ok := s.anchor.(*object)
	if !ok {
		return s.anchor
	}
	if s.reason != 0 {
		o = new(object) // neither shared nor counted, since the handle keeps it alive anyway
	}
	if have := c.pinned(o); have != nil {
		o = have
	} else {
		o.pinner.Pin(first)
		c.stats.HeapBytes += int64(o.size)
	}
	c.queues.recount(o, 1, 0)
	return o
}

// unpin undoes pin. After a failed Deregister the device may still write to the
// object, which therefore is never freed.
func (c *Cache[K]) unpin(o *object, failed bool) {
	if failed {
		process.keep(o)
		return
	}
	if c.queues.recount(o, -1, 0); o.entries == 0 {
		o.pinner.Unpin()
		c.stats.HeapBytes -= int64(o.size)
	}
}
