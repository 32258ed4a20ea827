package cuda

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/rcache"
)

// An allocation is the record of one of the driver's allocations, of an import, or of some virtual memory (see virtual.go).
type allocation struct {
	device   *Device
	base     Ptr
	size     int
	kind     Kind
	bufferID uint64
	foreign  bool // another library made it, and may free it without a word
	// otherContext says that it is not of the primary context, whose kernels would fault on it.
	otherContext bool

	// Of Virtual memory.
	mappings    []*allocation // by address; a mapping has itself
	reservation rcache.Range  // of a mapping
	hasFile     bool
	access      atomic.Uint32 // the cudrv.Access that it was last found to have

	ended    atomic.Bool
	exported atomic.Pointer[mapping] // set once, under exports.mu
	origin   *mapping                // if kind is Imported
}

func newAllocation(d *Device, info cudrv.PointerInfo) *allocation {
	a := &allocation{
		device: d, base: Ptr(info.Base), size: info.Size, kind: kindOf(info.Kind), bufferID: info.BufferID,
		otherContext: info.Context != 0 && info.Context != d.ctx.ID(),
		reservation:  rcache.Range{Addr: uintptr(info.ReservedBase), Len: uintptr(info.ReservedSize)}, hasFile: info.HasFile,
	}
	if a.kind == Virtual {
		a.mappings = []*allocation{a}
	}
	return a
}

// recent has records of the kinds that come and go too fast for known, by buffer id. Blocks that are wrapped one by one share them.
var recent [256]atomic.Pointer[allocation]

// adopt returns the record of another library's allocation.
func adopt(d *Device, info cudrv.PointerInfo) *allocation {
	slot := &recent[info.BufferID%uint64(len(recent))]
	for _, a := range [...]*allocation{known.find(Ptr(info.Base)), slot.Load()} {
		if a != nil && a.bufferID == info.BufferID && a.base == Ptr(info.Base) && a.size == info.Size && !a.Stale() {
			return a
		}
	}
	a := newAllocation(d, info)
	if a.foreign = true; a.kind == Plain || a.kind == Virtual {
		return known.add(a)
	}
	slot.Store(a)
	return a
}

func (a *allocation) bytes() rcache.Range {
	return rcache.Range{Addr: uintptr(a.base), Len: uintptr(a.size)}
}

func (a *allocation) limit() Ptr { return a.base + Ptr(a.size) }

// holds reports whether the size bytes at p lie in a.
func (a *allocation) holds(p Ptr, size int) bool {
	return p >= a.base && p <= a.limit() && size >= 0 && Ptr(size) <= a.limit()-p
}

// Stale implements link.Allocation.
func (a *allocation) Stale() bool { return a.ended.Load() }

// verify returns ErrFreed if a has ended. For foreign memory it asks the driver. It leaves out a.mappings.
func (a *allocation) verify() error {
	if a.foreign && !a.Stale() {
		info, err := cudrv.System.Pointer(cudrv.Ptr(a.base))
		if err != nil {
			return wrap("asking about a pointer", err)
		}
		if info.BufferID != a.bufferID {
			a.endLate()
		}
	}
	if a.Stale() {
		return ErrFreed
	}
	return nil
}

// end is called before a is freed. It tells the importers, and returns their claims.
func (a *allocation) end() claims {
	if e, ours := a.retire(); e != nil {
		return append(announce(e), ours)
	}
	return nil
}

// endLate is for an allocation that turns out to have been freed. The caller may
// hold a connection's lock, so it does not wait for the importers.
func (a *allocation) endLate() {
	if e, _ := a.retire(); e != nil {
		go announce(e)
	}
}

// retire returns a's export, if it has one, and the claim of those in this process that have imported it.
func (a *allocation) retire() (e *mapping, ours link.Claim) {
	if a.ended.Swap(true) {
		return nil, ours
	}
	if a.kind != StreamOrdered && a.kind != Managed {
		known.remove(a)
		rcache.Invalidate(a.bytes())
	}
	return a.unexport()
}

// known holds the Plain allocations and the Virtual mappings, so that all Memory of one shares its export and its end.
var known = registry{sweepAt: minSweep}

const minSweep = 1024

// A registry is a set of allocations that do not overlap. Live allocations never
// do, so a newcomer proves that those it overlaps have been freed.
type registry struct {
	mu      sync.RWMutex
	sorted  []*allocation // by base
	sweepAt int           // the size at which to look for foreign allocations that have been freed
}

// from returns the index of the first allocation that ends after p.
func (r *registry) from(p Ptr) int {
	i, _ := slices.BinarySearchFunc(r.sorted, p+1, func(a *allocation, p Ptr) int { return cmp.Compare(a.limit(), p) })
	return i
}

// find returns the allocation that contains p, or nil.
func (r *registry) find(p Ptr) *allocation {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if i := r.from(p); i < len(r.sorted) && r.sorted[i].base <= p {
		return r.sorted[i]
	}
	return nil
}

// add returns a, or the record of the same allocation that another goroutine added first.
func (r *registry) add(a *allocation) *allocation {
	for {
		rival, suspects := r.insert(a)
		for _, s := range suspects {
			_ = s.verify() // ends s if it has been freed
		}
		switch {
		case rival == nil:
			return a
		case rival.bufferID == a.bufferID && !rival.Stale():
			return rival
		}
		rival.endLate()
		r.remove(rival) // whoever ended it first may not have got that far
	}
}

// insert adds a unless a rival overlaps it. Each time the set has doubled, it returns all its members for a check.
func (r *registry) insert(a *allocation) (rival *allocation, suspects []*allocation) {
	r.mu.Lock()
	defer r.mu.Unlock()
	i := r.from(a.base)
	if i < len(r.sorted) && r.sorted[i].base < a.limit() {
		return r.sorted[i], nil
	}
	if len(r.sorted) >= r.sweepAt {
		suspects = slices.Clone(r.sorted)
		r.sweepAt = 2 * len(r.sorted)
	}
	r.sorted = slices.Insert(r.sorted, i, a)
	return nil, suspects
}

func (r *registry) remove(a *allocation) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := r.from(a.base); i < len(r.sorted) && r.sorted[i] == a {
		r.sorted = slices.Delete(r.sorted, i, i+1)
		r.sweepAt = min(r.sweepAt, max(2*len(r.sorted), minSweep))
	}
}
