package rcache

import (
	"runtime"

	"github.com/pinpool/pinpool/internal/mapfile"
	"github.com/pinpool/pinpool/internal/procmap"
	"github.com/pinpool/pinpool/rcache/internal/watch"
)

// An anchor is what vouches for an entry's pages. Anchors are comparable, and
// entries merge only if theirs are equal.
type anchor interface {
	// intact reports whether r means the pages it did when the anchor was made,
	// leaving aside the changes that are reported to the cache.
	intact(r Range) bool
	// mapped reports false if r is sure to be another mapping by now, with the same exception.
	mapped(r Range) bool
	// release is called once for each time that the anchor was obtained.
	release()
}

// A fixedAnchor has nothing to check and nothing to release. By itself
// it stands for the executable.
type fixedAnchor struct{}

func (fixedAnchor) intact(Range) bool { return true }
func (fixedAnchor) mapped(Range) bool { return true }
func (fixedAnchor) release()          {}

// An allocation is device memory. Each request brings the present one.
type allocation struct {
	fixedAnchor
	device Device
	id     uint64
}

func allocationOf(r Region) allocation {
	if r.Device == Host {
		return allocation{}
	}
	return allocation{device: r.Device, id: r.AllocationID}
}

// An object is a Go object that entries of one cache pin, which keeps the
// runtime from giving back any page that it touches. Cache.mu guards it.
type object struct {
	fixedAnchor
	base, size      uintptr
	entries, queued int32 // all that pin it, and those of them that are in a queue
	pinner          runtime.Pinner
}

// A watchAnchor stands for anonymous memory.
type watchAnchor struct{ watch *watch.Watch }

func (watchAnchor) intact(Range) bool { return true }
func (watchAnchor) mapped(Range) bool { return true }
func (w watchAnchor) release()        { w.watch.Release() }

// A fileAnchor stands for a shared mapping of a file. The same file, offset and
// protection mean the same pages unless the file lost some, which moves its stamp.
type fileAnchor struct {
	file   *mapfile.File
	stamp  mapfile.Stamp
	origin uint64 // the address that offset 0 would have
	prot   uint8
}

func (v fileAnchor) intact(r Range) bool {
	for addr := r.Addr; addr < r.End(); {
		m, err := procmap.Stat(addr)
		if err != nil || m.Prot != v.prot || !v.shows(m) {
			return false
		}
		addr = m.End
	}
	stamp, err := v.file.Stamp()
	return err == nil && stamp == v.stamp
}

func (v fileAnchor) mapped(r Range) bool {
	for addr := r.Addr; addr < r.End(); {
		m, err := procmap.Stat(addr)
		if err != nil || !v.shows(m) {
			return err != nil // a hole is the caller's to find, and any other failure proves nothing
		}
		addr = m.End
	}
	return true
}

// shows reports whether m has the anchor's file at the anchor's place.
func (v fileAnchor) shows(m procmap.Area) bool {
	return m.Shared && uint64(m.Start)-m.Offset == v.origin && m.Device == v.file.Device && m.Inode == v.file.Inode
}

func (v fileAnchor) release() { v.file.Release() }

// A compositeAnchor stands for a range that spans several mappings or declarations.
type compositeAnchor struct{ pieces []piece }

type piece struct {
	bytes  Range
	anchor anchor
}

func (p *compositeAnchor) intact(r Range) bool {
	for _, piece := range p.pieces {
		if !piece.anchor.intact(piece.bytes.clip(r)) {
			return false
		}
	}
	return true
}

func (p *compositeAnchor) mapped(r Range) bool {
	for _, piece := range p.pieces {
		if piece.bytes.overlaps(r) && !piece.anchor.mapped(piece.bytes.clip(r)) {
			return false
		}
	}
	return true
}

func (p *compositeAnchor) release() {
	for _, piece := range p.pieces {
		piece.anchor.release()
	}
}
