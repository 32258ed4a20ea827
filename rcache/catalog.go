package rcache

import (
	"iter"
	"slices"

	"github.com/pinpool/pinpool/rcache/internal/interval"
)

// A catalog finds entries by address. Those that can serve nobody else are kept
// apart, since any number of them may be held for one buffer, and a miss must
// not look at each. Cache.mu guards it.
type catalog[K any] struct {
	reusable  interval.Tree[*entry[K]] // cached, or registering to be cached
	retired   interval.Tree[*entry[K]] // were reusable
	singleUse interval.Tree[*entry[K]] // have a reason
}

func (c *catalog[K]) treeOf(e *entry[K]) *interval.Tree[*entry[K]] {
	switch {
	case e.reason != 0:
		return &c.singleUse
	case e.state > cached:
		return &c.retired
	}
	return &c.reusable
}

func (c *catalog[K]) len() int { return c.reusable.Len() + c.retired.Len() + c.singleUse.Len() }

func (c *catalog[K]) add(e *entry[K]) { c.treeOf(e).Insert(&e.span) }

// retire sets the state, since that decides the tree.
func (c *catalog[K]) retire(e *entry[K]) {
	from := c.treeOf(e)
	if e.state = retired; c.treeOf(e) != from {
		from.Delete(&e.span)
		c.add(e)
	}
}

func (c *catalog[K]) remove(e *entry[K]) {
	c.treeOf(e).Delete(&e.span)
	e.state = gone
}

// each yields the entries that overlap r, those for a single use last. No entry
// may change its state meanwhile.
func (c *catalog[K]) each(r Range) iter.Seq[*entry[K]] {
	return func(yield func(*entry[K]) bool) {
		for _, t := range [...]*interval.Tree[*entry[K]]{&c.reusable, &c.retired, &c.singleUse} {
			for e := range t.Overlapping(r.Addr, r.End()) {
				if !yield(e) {
					return
				}
			}
		}
	}
}

func (c *catalog[K]) overlapping(r Range) []*entry[K] { return slices.Collect(c.each(r)) }
