package rcache

import (
	"fmt"
	"slices"
	"time"

	"github.com/pinpool/pinpool/numa"
	"github.com/pinpool/pinpool/rcache/internal/hold"
)

// end implements member.
func (c *Cache[K]) end(r Range, why change) {
	c.mu.Lock()
	entries := slices.Collect(c.tree.Overlapping(r.Addr, r.End()))
	switch why {
	case invalidated:
		c.refusals.forget(r)
		c.invalidate(entries...)
		c.unlock()
	case declared:
		c.retire(slices.DeleteFunc(entries, func(e *entry[K]) bool { return e.memory.trusted() })...)
		c.unlock()
	case remapped:
		c.invalidate(slices.DeleteFunc(entries, func(e *entry[K]) bool { return !e.memory.watched() || e.anchor == nil })...)
		c.mu.Unlock() // the watcher's lock is held, so deregistering is left to reap
	}
}

// reap implements member.
func (c *Cache[K]) reap() {
	c.mu.Lock()
	c.unlock()
}

// invalidate makes the entries stale. c.mu is held.
func (c *Cache[K]) invalidate(entries ...*entry[K]) {
	for _, e := range entries {
		if !e.stale && e.state < leaving {
			e.stale = true
			c.stats.Invalidations++
		}
	}
	c.retire(entries...)
}

// retire closes the entries to hits, and dooms those that nobody holds. c.mu is held.
func (c *Cache[K]) retire(entries ...*entry[K]) {
	barrier := false
	for _, e := range entries {
		if e.state == cached {
			e.state = retired
			barrier = e.holds.Close() || barrier
			c.index.remove(e)
			c.queue.remove(e)
		}
	}
	if barrier {
		hold.Barrier()
	}
	for _, e := range entries {
		if e.state == retired && !c.holds.Held(&e.holds) {
			e.state = leaving
			c.leaving++
			c.doomed = append(c.doomed, e)
		}
	}
}

// settle follows the end of a hold on the closed entry e. If that was the last,
// e is deregistered when it returns.
func (c *Cache[K]) settle(e *entry[K]) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.retire(e); e.state == leaving; {
		c.wait()
	}
}

// unlock unlocks c.mu and then deregisters the doomed entries, since the
// registrar may be slow, and may unmap memory or call Invalidate.
func (c *Cache[K]) unlock() {
	doomed := c.doomed
	c.doomed = nil
	c.mu.Unlock()
	for _, e := range doomed {
		c.forget(e, c.deregister(e.key))
	}
}

// deregister turns a panic into an error. It may be running for any caller of
// the package, and entries that never finish leaving would hang the others.
func (c *Cache[K]) deregister(key K) (err error) {
	defer func() {
		if v := recover(); v != nil {
			err = fmt.Errorf("the registrar panicked: %v", v)
		}
	}()
	return c.registrar.Deregister(key)
}

// wait lets go of c.mu until some entry has moved on, if any is on its way.
func (c *Cache[K]) wait() {
	if len(c.doomed) == 0 && c.pending+c.leaving > 0 {
		c.changed.Wait()
		return
	}
	defer c.mu.Lock()
	c.unlock()
}

// forget takes out an entry that was never registered, or whose Deregister returned err.
func (c *Cache[K]) forget(e *entry[K], err error) {
	if e.anchor != nil {
		e.anchor.release()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.state == registering {
		c.pending--
	} else {
		c.leaving--
		c.deregistrations.Add(1)
		c.stats.account(-e.size(), e.flags(), numa.Node(e.node))
	}
	if err != nil {
		if c.stats.DeregisterErrors++; c.failure == nil {
			c.failure = fmt.Errorf("rcache: deregistering %v: %w", e.bytes(), err)
		}
	}
	if o, ok := e.anchor.(*object); ok {
		c.unpin(o, err != nil)
	}
	e.state = gone
	c.tree.Delete(&e.span)
	c.stats.Bytes -= e.size()
	c.changed.Broadcast()
	if c.closed && c.tree.Len() == 0 {
		process.remove(c)
	}
}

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

func (c *Cache[K]) tidy() {
	watcher.Poll()
	for _, e := range c.nextFiles() {
		c.check(e)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.queue.len == 0 {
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
	for e := range c.tree.Overlapping(from, ^uintptr(0)) {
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
