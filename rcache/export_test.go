package rcache

// EvictionSteps counts how often an entry has been queued, or looked at for eviction.
func (c *Cache[K]) EvictionSteps() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return int(c.queues.turn)
}

// Candidates counts the entries that a miss on r has to look at.
func (c *Cache[K]) Candidates(r Range) (n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for range c.entries.reusable.Overlapping(r.Addr, r.End()) {
		n++
	}
	return n
}

// Tidy is one turn of the timer, which must have been started.
func (c *Cache[K]) Tidy() { c.tidy() }

// Holes counts the unmapped ranges that are remembered for held entries.
func (c *Cache[K]) Holes() (n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, holes := range c.holes {
		n += len(holes)
	}
	return n
}
