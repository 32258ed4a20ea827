package rcache

import (
	"errors"
	"iter"
	"os"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/goheap"
	"github.com/pinpool/pinpool/internal/mapfile"
	"github.com/pinpool/pinpool/internal/readable"
	"github.com/pinpool/pinpool/rcache/internal/watch"
)

var pageSize = uintptr(os.Getpagesize())

func pageSizeOf(m access.Mapping) uintptr { return max(uintptr(m.PageSize), pageSize) }

// mappings yields the mappings that make up r, and ends with an error at a hole.
func mappings(r Range) iter.Seq2[access.Mapping, error] {
	return func(yield func(access.Mapping, error) bool) {
		for addr := r.Addr; addr < r.End(); {
			m, err := access.Query(addr)
			if !yield(m, err) || err != nil {
				return
			}
			addr = m.End
		}
	}
}

// A target is what a miss finds out about a range, or about a part of one kind.
type target struct {
	pages  Range // the range in whole pages
	bounds Range // how far an entry with this anchor may reach
	memory Memory
	reason Reason
	anchor anchor
}

func (s *target) dropAnchor() {
	if s.anchor != nil {
		s.anchor.release()
		s.anchor = nil
	}
}

// A part is a target that may still need an anchor for its mapping.
type part struct {
	target
	mapping access.Mapping
}

// survey finds out what the request's memory is, and anchors it in s. Watching
// starts and stamps are taken here, before any page is pinned.
func (c *Cache[K]) survey(req request, s *target) error {
	var one [1]part
	parts, err := req.divide(one[:0])
	if err != nil {
		return err
	}
	*s = parts[0].target
	for _, p := range parts[1:] {
		s.pages, s.bounds = s.pages.union(p.pages), Range{}
		if p.memory != s.memory {
			s.memory = MemoryMixed
		}
	}
	if a, ok := c.registrar.(Admitter); ok {
		if err := a.Admit(req.Region, req.flags, s.memory); err != nil {
			return err
		}
	}
	c.anchorAll(s, parts, req.flags)
	// Events from an earlier mapping at this address must not end the new entry.
	if s.anchor != nil && s.memory.watched() && !watcher.Sync() {
		s.dropAnchor()
		s.reason = ReasonWatcherBusy
	}
	if c.limits.NoRemoteReuse && req.flags.Remote() != 0 {
		s.reason = ReasonNoRemoteReuse
	}
	return nil
}

// divide appends the parts of the request's range to parts.
func (req request) divide(parts []part) ([]part, error) {
	if req.Device != Host {
		s := target{pages: req.Range, bounds: everywhere, memory: MemoryDevice, anchor: allocationOf(req.Region)}
		if req.AllocationID == 0 {
			s.reason = ReasonNoAllocation
		}
		return append(parts, part{target: s}), nil
	}
	// A declaration that covers all of a Go slice comes first.
	if d := process.declarationAt(req.Addr); req.first != nil && (d == nil || d.span.End < req.End()) {
		if base, size := goheap.Object(req.first); (Range{base, size}).Contains(req.Range) {
			s := target{pages: req.round(pageSize), bounds: Range{base, size}.round(pageSize), memory: MemoryGoHeap}
			s.anchor = &object{base: base, size: size}
			return append(parts, part{target: s}), nil
		}
	}
	for addr := req.Addr; addr < req.End(); {
		p, end, err := req.partFrom(addr)
		if err != nil {
			return nil, err
		}
		parts, addr = append(parts, p), end
	}
	return parts, nil
}

// partFrom returns the part that begins at addr, and where it ends.
func (req request) partFrom(addr uintptr) (p part, end uintptr, err error) {
	d := process.declarationAt(addr)
	var page uintptr
	if d != nil && (access.Mapping{Prot: d.prot}).Check(req.flags) == nil {
		p.bounds, page = everywhere, d.pageSize
	} else {
		if p.mapping, err = access.Query(addr); err != nil {
			return part{}, 0, req.failed(err, nil)
		}
		if err := p.mapping.Check(req.flags); err != nil {
			return part{}, 0, req.failed(nil, err)
		}
		p.bounds, page = between(p.mapping.Start, p.mapping.End), pageSizeOf(p.mapping)
	}
	if d != nil {
		p.bounds, p.memory, p.anchor = p.bounds.clip(d.bytes()), MemoryDeclared, d
	} else if first, last, ok := goheap.Segment(addr); ok {
		p.bounds, p.memory, p.anchor = p.bounds.clip(between(first, last)), MemoryExecutable, fixedAnchor{}
	} else {
		p.memory, p.reason = classify(p.mapping, addr)
	}
	end = min(req.End(), p.bounds.End())
	p.pages, p.bounds = between(addr, end).round(page), p.bounds.round(page)
	return p, end, nil
}

func classify(m access.Mapping, addr uintptr) (Memory, Reason) {
	switch m.Backing() {
	case access.Anonymous:
		// Watching the runtime's memory would slow its every madvise a hundredfold.
		switch managed := goheap.Manages(addr) || goheap.Manages(m.Start); {
		case managed && goheap.Err() != nil:
			return MemoryGoHeap, ReasonGoRuntime
		case managed:
			return MemoryGoHeap, ReasonHeapAddress
		case m.Path == watch.BreakHeap:
			return MemoryAnonymous, ReasonProgramBreak
		}
		return MemoryAnonymous, 0
	case access.SharedMemory, access.DiskFile:
		if !m.Shared {
			return MemoryPrivateFile, ReasonPrivateFile
		}
		if pageSizeOf(m) > pageSize {
			return MemorySharedFile, ReasonHugeFile
		}
		return MemorySharedFile, 0
	case access.SystemV:
		return MemorySystemV, ReasonSystemV
	}
	return MemoryOther, ReasonOtherMapping
}

// anchorAll gives s one anchor for all the parts, or the reason why there is none.
func (c *Cache[K]) anchorAll(s *target, parts []part, flags access.Flags) {
	if len(parts) == 1 {
		s.anchor, s.reason = c.anchorPart(&parts[0], flags)
		return
	}
	all := new(compositeAnchor)
	s.anchor = all
	for i := range parts {
		var a anchor
		if a, s.reason = c.anchorPart(&parts[i], flags); s.reason != 0 {
			s.dropAnchor()
			return
		}
		all.pieces = append(all.pieces, piece{parts[i].pages, a})
	}
}

func (c *Cache[K]) anchorPart(p *part, flags access.Flags) (anchor, Reason) {
	switch {
	case p.anchor != nil || p.reason != 0:
		return p.anchor, p.reason
	case p.memory == MemoryAnonymous:
		return c.anchorAnonymous(p.mapping)
	}
	if flags.Writes() && p.mapping.Backing() == access.SharedMemory {
		// The write faults of pinning would move the change time. A read fault maps
		// the page writable and does not. If this fails, the next use registers again.
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, p.pages.Addr, p.pages.Len, unix.MADV_POPULATE_READ)
	}
	return c.anchorFile(p.mapping)
}

func (c *Cache[K]) anchorAnonymous(m access.Mapping) (anchor, Reason) {
	w, err := watcher.Add(m.Start, m.End)
	for errors.Is(err, watch.ErrLimit) && c.evictOne(Memory.watched) {
		w, err = watcher.Add(m.Start, m.End)
	}
	switch {
	case err == nil:
		return watchAnchor{w}, 0
	case errors.Is(err, watch.ErrLimit):
		return nil, ReasonWatcherBusy
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stats.WatchErr = readable.Error(err)
	return nil, ReasonNoWatcher
}

func (c *Cache[K]) anchorFile(m access.Mapping) (anchor, Reason) {
	f, stamp, err := mapfile.Hold(m)
	for errors.Is(err, mapfile.ErrLimit) && c.evictOne(Memory.hasFile) {
		f, stamp, err = mapfile.Hold(m)
	}
	switch {
	case err == nil:
		return fileAnchor{f, stamp, uint64(m.Start) - m.Offset, uint8(m.Prot)}, 0
	case errors.Is(err, mapfile.ErrFilesystem):
		return nil, ReasonFilesystem
	case errors.Is(err, mapfile.ErrChanged):
		return nil, ReasonFileChanged
	}
	return nil, ReasonNoFile
}
