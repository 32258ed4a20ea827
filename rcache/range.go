package rcache

import (
	"fmt"
	"slices"
	"sort"

	"github.com/pinpool/pinpool/internal/goheap"
)

// A Range is Len bytes from the address Addr.
type Range struct{ Addr, Len uintptr }

// RangeOf returns the range of b, which it keeps off the stack. The range does
// not keep b alive.
func RangeOf(b []byte) Range { return Range{goheap.Address(b), uintptr(len(b))} }

// End returns the first address past r.
func (r Range) End() uintptr { return r.Addr + r.Len }

// Contains reports whether all of o lies in r.
func (r Range) Contains(o Range) bool {
	return o.Addr >= r.Addr && o.Len <= r.Len && o.Addr-r.Addr <= r.Len-o.Len
}

// String returns the address and the length, as in "0x7f000000+4096".
func (r Range) String() string { return fmt.Sprintf("%#x+%d", r.Addr, r.Len) }

var everywhere = Range{Len: ^uintptr(0)}

func between(start, end uintptr) Range { return Range{start, end - start} }

func (r Range) union(o Range) Range { return between(min(r.Addr, o.Addr), max(r.End(), o.End())) }

// clip returns the part of r in o, which must overlap it.
func (r Range) clip(o Range) Range { return between(max(r.Addr, o.Addr), min(r.End(), o.End())) }

func (r Range) overlaps(o Range) bool { return r.Addr < o.End() && o.Addr < r.End() }

func (r Range) round(pageSize uintptr) Range {
	return between(r.Addr&^(pageSize-1), (r.End()+pageSize-1)&^(pageSize-1))
}

func (r Range) validate() error {
	switch {
	case r.Len == 0:
		return fmt.Errorf("%w: the range is empty; an empty buffer needs no registration", ErrInvalid)
	case r.End() < r.Addr:
		return fmt.Errorf("%w: %v runs past the end of the address space", ErrInvalid, r)
	}
	return nil
}

// A rangeSet is ranges in ascending order, with a gap between each two.
type rangeSet []Range

// reaching returns the index of the first range that ends at addr or later.
func (s rangeSet) reaching(addr uintptr) int {
	return sort.Search(len(s), func(i int) bool { return s[i].End() >= addr })
}

// with returns s and r together. It reuses s.
func (s rangeSet) with(r Range) rangeSet {
	from := s.reaching(r.Addr)
	to := from
	for ; to < len(s) && s[to].Addr <= r.End(); to++ {
		r = r.union(s[to])
	}
	return slices.Replace(s, from, to, r)
}

func (s rangeSet) overlaps(r Range) bool {
	i := s.reaching(r.Addr + 1)
	return i < len(s) && s[i].overlaps(r)
}

// A Device names the owner of device memory. Whoever makes the regions chooses
// the numbers, other than [Host].
type Device uint32

// Host is the Device of ordinary memory.
const Host Device = 0

// A Region is a range of host or device memory.
type Region struct {
	Range
	Device Device

	// AllocationID names the allocation that holds a range of device memory, and
	// is never given to another. An entry is stale once any of its addresses is
	// seen with another id. With 0 the region is not cached. Host memory has none.
	AllocationID uint64
}
