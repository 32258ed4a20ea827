package rcache

import "github.com/pinpool/pinpool/rcache/internal/hold"

func anyEntry(Memory) bool   { return true }
func isGoHeap(m Memory) bool { return m == MemoryGoHeap }

// idle picks idle entries of the given kinds, at least one and until they make
// up the given bytes. c.mu is held.
func (c *Cache[K]) idle(kind func(Memory) bool, bytes int64) []*entry[K] {
	return c.idleUntil(kind, func(e *entry[K]) bool {
		bytes -= e.size()
		return bytes <= 0
	})
}

// idleUntil picks idle entries of the given kinds until last reports true for one.
// It takes the oldest first, but those that had a hit since it last came by only
// if the rest are not enough.
func (c *Cache[K]) idleUntil(kind func(Memory) bool, last func(*entry[K]) bool) (picked []*entry[K]) {
	var spared, held []*entry[K]
	defer func() { c.park(held) }()
	enough := func(e *entry[K]) bool {
		picked = append(picked, e)
		return last(e)
	}
	for e := range c.queues.round(kind) {
		switch {
		case c.holds.Held(&e.holds):
			held = append(held, e)
		case e.holds.ClearUsed():
			spared = append(spared, e)
		case enough(e):
			return picked
		}
	}
	for _, e := range spared {
		if enough(e) {
			break
		}
	}
	return picked
}

// park takes held entries out of their queues until they are released, so that
// eviction does not pass over them again and again. c.mu is held.
func (c *Cache[K]) park(held []*entry[K]) {
	barrier := false
	for _, e := range held {
		barrier = e.holds.Await() || barrier
	}
	if barrier {
		hold.Barrier()
	}
	for _, e := range held {
		if c.holds.Held(&e.holds) {
			c.queues.remove(e)
		} else {
			e.holds.StopAwaiting()
		}
	}
}

// unpark follows the end of any hold on a parked entry. c.mu is held.
func (c *Cache[K]) unpark(e *entry[K]) {
	if e.holds.StopAwaiting(); !e.queued() {
		c.queues.push(e)
	}
}

func sizeOf[K any](entries []*entry[K]) (bytes int64) {
	for _, e := range entries {
		bytes += e.size()
	}
	return bytes
}

// evict retires the victims, and reports whether there were any. c.mu is held.
func (c *Cache[K]) evict(victims []*entry[K]) bool {
	c.stats.Evictions += uint64(len(victims))
	c.retire(victims...)
	return len(victims) > 0
}

// evictOne deregisters an idle entry of the given kinds, if there is one.
func (c *Cache[K]) evictOne(kind func(Memory) bool) bool {
	c.mu.Lock()
	defer c.unlock()
	return c.evict(c.idle(kind, 0))
}
