package rcache

import (
	"errors"
	"fmt"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/numa"
	"github.com/pinpool/pinpool/rcache/internal/interval"
)

// A request is the arguments of Acquire or AcquireRegion.
type request struct {
	Region
	flags access.Flags
	first *byte // of the slice; nil if only the address is known
}

// errRetry sends a miss back to its lookup.
var errRetry = errors.New("rcache: retry")

// miss serves a request that the index did not.
func (c *Cache[K]) miss(req request) (Handle[K], error) {
	if err := req.validate(); err != nil {
		return Handle[K]{}, err
	}
	if !req.flags.Valid() {
		return Handle[K]{}, fmt.Errorf("%w: unknown rights in %v; use the flags of package access", ErrInvalid, req.flags)
	}
	req.flags = req.flags.Normalize()
	watcher.Poll() // what is dead should go before anything is evicted
	var made Handle[K]
	defer made.Release() // unless it has been handed over
	for widen := true; ; {
		e, err := c.lookUp(req)
		if err != nil {
			return Handle[K]{}, err
		}
		if e != nil && c.serves(e, allocationOf(req.Region)) {
			if ticket, ok := c.holds.Take(&e.holds, req.first); ok {
				return Handle[K]{c, e, ticket}, nil
			}
			c.settle(e)
		}
		if e != nil && !e.holds.IsOpen() {
			continue
		}
		switch widened, err := c.create(req, widen, &made); {
		case errors.Is(err, errRetry):
		case widened && (err != nil || made.Stale()): // perhaps only for bytes that nobody asked for
			made.Release()
			widen = false
		default:
			h := made
			made = Handle[K]{}
			return h, err
		}
	}
}

// lookUp returns a cached entry that covers req, or nil. It waits for one that
// is being registered, so that concurrent misses register once.
func (c *Cache[K]) lookUp(req request) (*entry[K], error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for !c.closed {
		e := c.covering(req)
		if e == nil {
			return nil, nil
		}
		if e.state == cached {
			c.index.table.Load().link(e) // its chain may have room by now
			return e, nil
		}
		c.wait()
	}
	return nil, ErrClosed
}

// covering returns an entry that serves req or is about to. c.mu is held.
func (c *Cache[K]) covering(req request) (found *entry[K]) {
	for e := range c.entries.reusable.Containing(req.Addr, req.End()) {
		if !e.rights.serve(req.flags) || e.allocation() != allocationOf(req.Region) {
			continue
		}
		if found = e; e.state == cached {
			break
		}
	}
	return found
}

// create registers a new entry for req, and sets h. With widen the entry may
// cover more than req's pages, and create reports whether it tried that.
func (c *Cache[K]) create(req request, widen bool, h *Handle[K]) (widened bool, err error) {
	var s target
	defer s.dropAnchor() // unless an entry has taken it
	if err := c.survey(req, &s); err != nil {
		return false, err
	}
	least := s.pages
	if req.flags.Remote() != 0 || !c.limits.fits(least) {
		least = req.Range
	}
	want := least
	if widen && c.limits.WholeDeclared && req.flags.Remote() == 0 {
		want = c.wholeDeclared(&s, least)
	}
	e, err := c.reserve(req, &s, want, widen)
	if err != nil {
		return want != least, err
	}
	widened = e.bytes() != least
	return widened, c.fill(e, req, widened, h)
}

// wholeDeclared returns the declared range around r, or else r. One that is longer
// than the registrar takes is cut into pieces of that length.
func (c *Cache[K]) wholeDeclared(s *target, r Range) Range {
	if _, ok := s.anchor.(*declaration); !ok {
		return r
	}
	longest := uintptr(c.limits.maxRange)
	before := (r.Addr - s.bounds.Addr) / longest * longest
	if whole := (Range{s.bounds.Addr + before, min(longest, s.bounds.Len-before)}); whole.Contains(r) && c.limits.fits(whole) {
		return whole
	}
	return r
}

// reserve makes room for an entry that covers want, and gives it the anchor of s.
func (c *Cache[K]) reserve(req request, s *target, want Range, widen bool) (*entry[K], error) {
	c.mu.Lock()
	defer c.unlock()
	if err := c.refusals.recall(s.anchor, req); err != nil {
		return nil, err
	}
	if req.Device != Host {
		c.endOtherAllocations(req.Region)
	}
	for ; ; c.wait() {
		if c.closed {
			return nil, ErrClosed
		}
		if s.reason == 0 && c.covering(req) != nil {
			return nil, errRetry
		}
		ready, err := c.makeRoom(req.Device, s, want)
		if err != nil {
			return nil, err
		}
		if ready && len(c.doomed) == 0 { // no registrar may run between here and fill
			break
		}
	}
	e := &entry[K]{rights: rightsOf(req.flags), memory: s.memory, reason: s.reason, anchor: c.pin(s, req.first)}
	s.anchor = nil
	if widen && s.reason == 0 {
		want = c.widen(e, want, s.bounds)
	}
	e.span = interval.Node[*entry[K]]{Start: want.Addr, End: want.End(), Value: e}
	c.entries.add(e)
	c.stats.Bytes += e.size()
	c.pending++
	return e, nil
}

func (c *Cache[K]) endOtherAllocations(r Region) {
	if r.AllocationID == 0 {
		return
	}
	var others []*entry[K]
	for e := range c.entries.each(r.Range) {
		a := e.allocation()
		if a == allocationOf(r) && !e.stale && e.state.live() && e.covers(r.Range) {
			break // its own miss has ended the others
		}
		if a.device == r.Device && a.id != r.AllocationID && a.id != 0 {
			others = append(others, e)
		}
	}
	c.invalidate(others...)
}

// A merged entry is at most maxGrowth times as long as the request, or
// smallMerge bytes. Without a bound a sliding window would pin all that it has
// passed at every step.
const (
	maxGrowth  = 4
	smallMerge = 64 << 10
)

// widen returns want together with the overlapping entries that e can replace,
// as far as there is room without evicting.
func (c *Cache[K]) widen(e *entry[K], want, bounds Range) Range {
	room := uintptr(min(c.limits.maxRange, c.limits.MaxBytes-c.stats.Bytes))
	longest := min(room, max(maxGrowth*want.Len, smallMerge))
	wide := want
	for o := range c.entries.reusable.Overlapping(want.Addr, want.End()) {
		if both := wide.union(o.bytes()); e.mergesWith(o) && both.Len <= longest && bounds.Contains(both) {
			wide = both
		}
	}
	return wide
}

func (e *entry[K]) mergesWith(o *entry[K]) bool {
	return o.state == cached && o.rights == e.rights && o.anchor == e.anchor
}

// fill registers the reserved entry e and sets h, or takes e out again.
func (c *Cache[K]) fill(e *entry[K], req request, widened bool, h *Handle[K]) error {
	defer func() { // also after a panic or Goexit in the registrar, which must not strand those who wait
		if h.entry == nil {
			c.forget(e, nil)
		}
	}()
	if err := c.register(e, !widened); err != nil {
		return c.explain(e, req, err)
	}
	e.node = int16(numa.Unknown)
	if e.memory != MemoryDevice {
		e.node = int16(numa.NodeOfRange(e.span.Start, e.bytes().Len))
	}
	// An undeclare that came before e was reserved has not reached it.
	intact := e.memory == MemorySharedFile || e.anchor == nil || e.anchor.intact(e.bytes())
	*h = Handle[K]{c, e, e.holds.Count(req.first)}

	c.mu.Lock()
	defer c.unlock()
	if !intact {
		c.invalidate(e)
	}
	c.publish(e)
	return nil
}

// publish ends e's registering. c.mu is held.
func (c *Cache[K]) publish(e *entry[K]) {
	c.pending--
	c.changed.Broadcast()
	c.stats.registered(e.size(), e.flags(), numa.Node(e.node), e.reason)
	if e.stale || e.reason != 0 || c.closed {
		c.entries.retire(e)
		return
	}
	var replaced []*entry[K]
	for o := range c.entries.reusable.Overlapping(e.span.Start, e.span.End) {
		if e.mergesWith(o) && e.covers(o.bytes()) {
			replaced = append(replaced, o)
		}
	}
	c.stats.Merges += uint64(len(replaced))
	c.retire(replaced...)
	e.state = cached
	e.holds.Open()
	c.queues.push(e)
	c.index.add(e)
	c.scheduleTidy(e.memory)
}
