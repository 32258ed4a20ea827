package rcache

import "time"

// Entries of unmapped memory keep its pages, and those of a deleted file its
// space. So that this does not last in a program that has stopped using the
// cache, a timer looks for them, a few at a time.
const (
	tidyInterval = time.Second
	tidyChecks   = 64
	tidySteps    = 4096
)

// scheduleTidy is called for the memory of a cached entry. c.mu is held.
func (c *Cache[K]) scheduleTidy(m Memory) {
	if c.tidier == nil && (m.watched() || m.hasFile()) {
		c.tidier = time.AfterFunc(tidyInterval, c.tidy)
	}
}

// tidy goes on for as long as it finds dead entries.
func (c *Cache[K]) tidy() {
	defer c.rescheduleTidy()
	watcher.Poll()
	for more := true; more; {
		more = false
		for _, e := range c.nextFiles() {
			more = !c.check(e) && !e.holds.IsOpen() || more
		}
	}
}

func (c *Cache[K]) rescheduleTidy() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.index.len == 0 {
		c.tidier = nil
	} else {
		c.tidier.Reset(tidyInterval)
	}
}

// nextFiles returns some cached entries that have files, going round by address.
func (c *Cache[K]) nextFiles() (found []*entry[K]) {
	c.mu.Lock()
	defer c.mu.Unlock()
	from, steps := c.tidyFrom, 0
	c.tidyFrom = 0
	for e := range c.entries.reusable.Overlapping(from, ^uintptr(0)) {
		if steps++; e.span.Start > from && (steps > tidySteps || len(found) >= tidyChecks) {
			c.tidyFrom = e.span.Start
			break
		}
		if e.state == cached && e.memory.hasFile() {
			found = append(found, e)
		}
	}
	return found
}
