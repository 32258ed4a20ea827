package rcache

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"unsafe"

	"github.com/pinpool/pinpool/access"
)

// Handles keeps the registrations of many slices, and the slices, alive until it is released.
// The zero value is empty. It must not be copied, and using it again spares its allocations.
type Handles[K any] struct {
	all   []Handle[K]
	parts []heldPart

	// For the time of a call.
	indexes map[*entry[K]]int32
	missing []missingPart
	files   map[anchor]Range
}

type heldPart struct {
	first  *byte
	handle int32 // in Handles.all, or none
}

const none = -1

type missingPart struct {
	Range
	part int
}

// AcquireAll is [Cache.Acquire] for all of parts or none. It releases into, and fills it. Its cost
// follows the mappings: parts that one entry covers share one hold, and each mapping is checked once.
//
// Parts that miss share a registration if they lie in one mapping, declared range or Go
// object, and at most maxGap bytes apart. The gaps are then pinned too, and get the rights:
// with a maxGap of 0, a remote key covers only what was asked for. If that does not fit,
// the gaps are left out. Parts may overlap, and empty ones are passed over.
func (c *Cache[K]) AcquireAll(into *Handles[K], parts [][]byte, flags access.Flags, maxGap int) (err error) {
	if into.Release(); maxGap < 0 {
		return fmt.Errorf("%w: maxGap is %d; use 0 or more", ErrInvalid, maxGap)
	}
	done := false
	defer func() { // also if the registrar ends the goroutine
		if !done {
			into.Release()
		}
	}()
	if into.takeHits(c, parts, flags); into.Stale() {
		into.takeNothing(parts)
	}
	if err = into.takeMissing(c, flags, uintptr(maxGap)); err != nil {
		taken := slices.Collect(maps.Keys(into.indexes))
		if into.takeNothing(parts); errors.Is(err, ErrExhausted) || errors.Is(err, ErrOverlap) {
			c.evictIdle(taken) // they may be in the way with their gaps, and would be hit again
		}
		err = into.takeMissing(c, flags, 0)
	}
	done = err == nil
	return err
}

func (c *Cache[K]) evictIdle(entries []*entry[K]) {
	c.mu.Lock()
	defer c.unlock()
	c.evict(slices.DeleteFunc(entries, func(e *entry[K]) bool { return e.state != cached || c.holds.Held(&e.holds) }))
}

// takeHits holds the entries that the index has for parts, without checking them.
func (h *Handles[K]) takeHits(c *Cache[K], parts [][]byte, flags access.Flags) {
	// Scattered parts keep coming back to a few entries, which this remembers by 4 MiB of address.
	var recent [64]int32
	h.missing = h.missing[:0]
	for i, b := range parts {
		r, first := RangeOf(b), unsafe.SliceData(b)
		guess := &recent[r.Addr>>22%uintptr(len(recent))]
		if int(*guess) >= len(h.all) || !h.all[*guess].entry.covers(r) {
			index := h.hit(c, r, first, flags)
			if index == none {
				h.miss(i, b)
				continue
			}
			*guess = index
		}
		h.parts = append(h.parts, heldPart{first, *guess})
	}
}

func (h *Handles[K]) hit(c *Cache[K], r Range, first *byte, flags access.Flags) int32 {
	e := c.index.find(r, flags)
	if e == nil || e.memory == MemoryDevice {
		return none
	}
	if index, ok := h.indexes[e]; ok {
		return index
	}
	ticket, ok := c.holds.Take(&e.holds, first)
	if !ok {
		c.settle(e)
		return none
	}
	return h.add(Handle[K]{c, e, ticket})
}

func (h *Handles[K]) add(handle Handle[K]) int32 {
	if index, ok := h.indexes[handle.entry]; ok {
		handle.Release()
		return index
	}
	if h.indexes == nil {
		h.indexes = map[*entry[K]]int32{}
	}
	index := int32(len(h.all))
	h.all, h.indexes[handle.entry] = append(h.all, handle), index
	return index
}

func (h *Handles[K]) miss(i int, b []byte) {
	if h.parts = append(h.parts, heldPart{unsafe.SliceData(b), none}); len(b) > 0 {
		h.missing = append(h.missing, missingPart{RangeOf(b), i})
	}
}

// takeNothing starts over with all parts missing.
func (h *Handles[K]) takeNothing(parts [][]byte) {
	h.Release()
	h.missing = h.missing[:0]
	for i, b := range parts {
		h.miss(i, b)
	}
}

func (h *Handles[K]) takeMissing(c *Cache[K], flags access.Flags, maxGap uintptr) error {
	sorted := false
	for rest := h.missing; len(rest) > 0; {
		req := request{Region: Region{Range: rest[0].Range}, flags: flags, first: h.parts[rest[0].part].first}
		bounds, n := req.bounds(), len(rest)
		if sorted {
			req.Range, n = c.neighbours(rest, bounds, flags, maxGap)
		} else if all := hullOf(rest); bounds.Contains(all) && (n == 1 || all.Len <= maxGap) && c.limits.fits(all) {
			req.Range = all // memory that cannot be cached comes here each time, and is spared the sorting
		} else {
			slices.SortFunc(rest, func(a, b missingPart) int { return cmp.Compare(a.Addr, b.Addr) })
			sorted = true
			continue
		}
		handle, err := c.miss(req)
		if err != nil {
			return fmt.Errorf("part %d: %w", rest[0].part, err)
		}
		index := h.add(handle)
		for _, m := range rest[:n] {
			h.parts[m.part].handle = index
		}
		rest = rest[n:]
	}
	return nil
}

func hullOf(parts []missingPart) Range {
	hull := parts[0].Range
	for _, p := range parts[1:] {
		hull = hull.union(p.Range)
	}
	return hull
}

// neighbours returns how many of some sorted parts share a registration with the first, and its range.
func (c *Cache[K]) neighbours(parts []missingPart, bounds Range, flags access.Flags, maxGap uintptr) (hull Range, n int) {
	for hull, n = parts[0].Range, 1; n < len(parts); n++ {
		next, reached := parts[n].Range, hull
		if flags.Remote() == 0 {
			reached = hull.round(pageSize) // as the registration will be
		}
		both := hull.union(next)
		if next.Addr > reached.End() && next.Addr-reached.End() > maxGap || !bounds.Contains(both) || !c.limits.fits(both) {
			break
		}
		hull = both
	}
	return hull, n
}

// bounds returns the mapping, declared range or Go object that the request lies in, or else its own range.
func (req request) bounds() Range {
	var one [1]part
	parts, err := req.divide(one[:0])
	if err != nil || len(parts) > 1 {
		return req.Range
	}
	if o, ok := parts[0].anchor.(*object); ok {
		return Range{o.base, o.size}
	}
	if parts[0].memory == MemoryGoHeap { // whose objects are not known
		return req.Range
	}
	return parts[0].bounds
}

// All returns a handle for each distinct registration. They belong to h: do not release them.
func (h *Handles[K]) All() []Handle[K] { return h.all }

// Index returns which of [Handles.All] covers a part, or -1 for an empty part.
func (h *Handles[K]) Index(part int) int { return int(h.parts[part].handle) }

// Key returns the registrar's key for a part, or the zero value for an empty part.
func (h *Handles[K]) Key(part int) (key K) {
	if index := h.Index(part); index != none {
		key = h.all[index].Key()
	}
	return key
}

// Stale reports whether any of the handles is [Handle.Stale], with one check for each mapping.
func (h *Handles[K]) Stale() bool {
	watched := false
	clear(h.files)
	for i := range h.all {
		switch e := h.all[i].entry; {
		case e.memory.trusted() || e.anchor == nil:
		case e.memory == MemoryAnonymous:
			watched = true
		case e.memory != MemorySharedFile:
			if !h.all[i].cache.check(e) {
				return true
			}
		default:
			h.noteFile(e)
		}
	}
	if watched && !watcher.Sync() {
		return true
	}
	for a, hull := range h.files {
		if a.intact(hull) {
			delete(h.files, a)
		}
	}
	return slices.ContainsFunc(h.all, func(handle Handle[K]) bool {
		// What has changed may lie between the entries, so each of them is asked.
		if _, doubtful := h.files[handle.entry.anchor]; doubtful {
			return handle.Stale()
		}
		return handle.ended()
	})
}

func (h *Handles[K]) noteFile(e *entry[K]) {
	if h.files == nil {
		h.files = map[anchor]Range{}
	}
	hull, ok := h.files[e.anchor]
	if !ok {
		hull = e.bytes()
	}
	h.files[e.anchor] = hull.union(e.bytes())
}

// Release gives all registrations back and empties h.
func (h *Handles[K]) Release() {
	const fewEntries = 256
	if len(h.all) > fewEntries { // or each later call would clear their room
		h.indexes, h.files = nil, nil
	}
	clear(h.indexes)
	clear(h.files)
	for i := range h.all {
		h.all[i].Release()
	}
	clear(h.parts)
	h.all, h.parts = h.all[:0], h.parts[:0]
}
