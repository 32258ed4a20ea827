package goheap

import (
	"fmt"
	"runtime"
)

// Err is nil if the runtime is as this package expects. Otherwise no Go object's
// size is known, so none may be cached.
func Err() error { return trusted.err }

// A verdict says how far the runtime's answers can be trusted.
type verdict struct {
	findsObjects bool // it tells the heap from other memory, whatever else is wrong
	err          error
}

var trusted = check(findObject, notInHeap)

// check asks about memory whose place and size it knows: a global, and objects
// that share a span or have one to themselves.
func check(find func(p, _, _ uintptr) (uintptr, *span, uintptr), outside func(uintptr) bool) verdict {
	failed := func(what string) error {
		return fmt.Errorf("goheap: %s under %s; update pinpool, or build with an earlier Go", what, runtime.Version())
	}
	v := verdict{findsObjects: true}
	for _, n := range [...]uintptr{48, 48, 48, 3072, 3072, large} {
		b := make([]byte, n)
		first := Address(b)
		base, s, index := find(first+n-1, 0, 0)
		if base != first || outside(first) {
			return verdict{err: failed("the runtime does not find its own objects")}
		}
		if s == nil || !s.describes(base, index, n) {
			v.err = failed("the runtime's record of a span has another layout")
		}
		runtime.KeepAlive(b)
	}
	global := Address(aGlobal[:])
	if base, _, _ := find(global, 0, 0); base != 0 || !outside(global) {
		return verdict{err: failed("the runtime takes a global for a heap object")}
	}
	return v
}

var aGlobal [8]byte

const large = 5 * spanPageSize // has a span to itself

// describes reports whether s makes sense for an object of n bytes at base.
func (s *span) describes(base, index, n uintptr) bool {
	length, size := s.pages*spanPageSize, s.objectSize(base, index)
	if s.start%spanPageSize != 0 || base < s.start || base+n > s.start+length || length > 1<<20 || size < n {
		return false
	}
	return size <= 2*n || index == 0 && n < large
}
