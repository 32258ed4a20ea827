package rcache

import (
	"errors"
	"fmt"
	"slices"

	"github.com/pinpool/pinpool/numa"
	"github.com/pinpool/pinpool/rcache/internal/hold"
)

// end implements anyCache.
func (c *Cache[K]) end(r Range, why change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	entries := c.entries.overlapping(r)
	switch why {
	case invalidated:
		c.refusals.forget(r)
		c.invalidate(entries...)
	case declared:
		c.retire(slices.DeleteFunc(entries, func(e *entry[K]) bool { return e.memory.trusted() })...)
	case discarded, unmapped:
		entries = slices.DeleteFunc(entries, func(e *entry[K]) bool { return !e.memory.watched() || e.anchor == nil })
		c.invalidate(entries...)
		for _, e := range entries {
			if why == unmapped && e.state < leaving {
				c.holes[e] = c.holes[e].with(r.clip(e.bytes()))
			}
		}
	}
}

// reap implements anyCache.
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
			c.entries.retire(e)
			barrier = e.holds.Close() || barrier
			c.index.remove(e)
			c.queues.remove(e)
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

// settle follows the end of a hold on e, which is parked or closed. If it is
// closed and that was the last hold, e is deregistered when it returns.
func (c *Cache[K]) settle(e *entry[K]) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.state == cached {
		c.unpark(e)
		return
	}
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
	if len(doomed) > 0 {
		c.deregisterAll(doomed)
	}
}

// deregisterAll may be running for any caller of the package, and entries that
// never finish leaving would hang the others. So it gets through all of them,
// even if the registrar panics or ends the goroutine.
func (c *Cache[K]) deregisterAll(doomed []*entry[K]) {
	defer func() {
		if len(doomed) > 0 {
			c.deregisterAll(doomed)
		}
	}()
	for len(doomed) > 0 {
		e := doomed[0]
		doomed = doomed[1:]
		c.deregister(e)
	}
}

var errGoexit = errors.New("the registrar ended its goroutine with runtime.Goexit")

func (c *Cache[K]) deregister(e *entry[K]) {
	err := errGoexit
	defer func() {
		if v := recover(); v != nil {
			err = fmt.Errorf("the registrar panicked: %v", v)
		}
		c.forget(e, err)
	}()
	err = c.registrar.Deregister(e.key)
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
	c.entries.remove(e)
	delete(c.holes, e)
	c.stats.Bytes -= e.size()
	c.changed.Broadcast()
	if c.closed && c.entries.len() == 0 {
		process.remove(c)
	}
}
