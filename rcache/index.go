package rcache

import (
	"math/bits"
	"slices"
	"sync/atomic"

	"github.com/pinpool/pinpool/access"
)

// An index finds cached entries without a lock. It may miss one, and then the
// tree finds it. It is changed under Cache.mu.
//
// At level n the address space is cut into cells of 2^n bytes. An entry belongs
// to the lowest level whose cells are as long as it is, so it touches at most
// two: an even and an odd one. Cells are hashed to chains of their own parity,
// for which an entry has one link each. A lookup tries one chain per level in use.
type index[K any] struct {
	table   atomic.Pointer[table[K]]
	entries [64]int32 // by level
	len     int
}

// A table is replaced when a field has to change.
type table[K any] struct {
	chains []atomic.Pointer[entry[K]] // a power of two of them
	shift  uint                       // takes a hash down to an index
	levels []uint8                    // those that have entries, highest first
}

const (
	minChains = 256
	// maxChain bounds the work of lookups and removals where many entries overlap.
	maxChain = 16
)

func (x *index[K]) init() { x.table.Store(newTable[K](minChains, nil)) }

func newTable[K any](chains int, levels []uint8) *table[K] {
	return &table[K]{make([]atomic.Pointer[entry[K]], chains), uint(bits.LeadingZeros64(uint64(chains - 1))), levels}
}

func (t *table[K]) chain(cell uintptr) *atomic.Pointer[entry[K]] {
	hash := uint64(cell>>1) * 0x9e3779b97f4a7c15
	return &t.chains[uintptr(hash>>(t.shift&63))&^1|cell&1]
}

// find returns an entry that covers r with the rights asked for, or nil.
func (x *index[K]) find(r Range, flags access.Flags) *entry[K] {
	t := x.table.Load()
	for _, level := range t.levels {
		cell := r.Addr >> (level & 63)
		for e := t.chain(cell).Load(); e != nil; e = e.chain[cell&1].Load() {
			if e.covers(r) && e.rights.serve(flags) {
				return e
			}
		}
	}
	return nil
}

func (e *entry[K]) level() uint { return uint(bits.Len64(uint64(e.size() - 1))) }

func (x *index[K]) add(e *entry[K]) {
	x.len++
	if x.entries[e.level()]++; x.entries[e.level()] == 1 {
		x.listLevels()
	}
	t := x.table.Load()
	if 2*x.len > len(t.chains) {
		// Lookups in the old table stray into the new chains meanwhile, and at worst miss.
		linked := t.linked()
		t = newTable[K](2*len(t.chains), t.levels)
		for _, old := range linked {
			t.link(old)
		}
		x.table.Store(t)
	}
	t.link(e)
}

// linked lists an entry once for each chain that it is in.
func (t *table[K]) linked() (entries []*entry[K]) {
	for i := range t.chains {
		for e := t.chains[i].Load(); e != nil; e = e.chain[i&1].Load() {
			entries = append(entries, e)
		}
	}
	return entries
}

func (x *index[K]) listLevels() {
	t := *x.table.Load()
	t.levels = nil
	for level, n := range slices.Backward(x.entries[:]) {
		if n > 0 {
			t.levels = append(t.levels, uint8(level))
		}
	}
	x.table.Store(&t)
}

// link puts e at the end of its chains, unless it is there or they are full.
func (t *table[K]) link(e *entry[K]) {
	level := e.level()
	for cell := e.span.Start >> level; cell <= (e.span.End-1)>>level; cell++ {
		if link, depth := t.linkTo(e, cell); link.Load() == nil && depth < maxChain {
			e.chain[cell&1].Store(nil)
			link.Store(e)
		}
	}
}

func (x *index[K]) remove(e *entry[K]) {
	x.len--
	level := e.level()
	for cell := e.span.Start >> level; cell <= (e.span.End-1)>>level; cell++ {
		if link, _ := x.table.Load().linkTo(e, cell); link.Load() == e {
			link.Store(e.chain[cell&1].Load())
		}
	}
	if x.entries[level]--; x.entries[level] == 0 {
		x.listLevels()
	}
}

// linkTo returns the link in cell's chain that points to e, or else the last one.
func (t *table[K]) linkTo(e *entry[K], cell uintptr) (link *atomic.Pointer[entry[K]], depth int) {
	link = t.chain(cell)
	for next := link.Load(); next != nil && next != e; next = link.Load() {
		link = &next.chain[cell&1]
		depth++
	}
	return link, depth
}
