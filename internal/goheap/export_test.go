package goheap

import (
	"testing"
	"unsafe"
)

// A Fault is a way in which another release of Go could differ.
type Fault struct {
	find    func(p, _, _ uintptr) (uintptr, *span, uintptr)
	outside func(uintptr) bool
}

func movedFields(words int) Fault {
	return Fault{func(p, _, _ uintptr) (uintptr, *span, uintptr) {
		base, s, index := findObject(p, 0, 0)
		if base != 0 {
			s = (*span)(unsafe.Add(unsafe.Pointer(s), 8*words))
		}
		return base, s, index
	}, notInHeap}
}

var Faults = map[string]Fault{
	"fields moved up":   movedFields(1),
	"fields moved down": movedFields(-1),
	"other page size": {func(p, _, _ uintptr) (uintptr, *span, uintptr) {
		base, s, index := findObject(p, 0, 0)
		if base != 0 {
			s = &span{start: s.start, pages: (s.pages + 1) / 2}
		}
		return base, s, index
	}, notInHeap},
	"no object is found":   {func(_, _, _ uintptr) (uintptr, *span, uintptr) { return 0, nil, 0 }, notInHeap},
	"nothing is in a span": {findObject, func(uintptr) bool { return true }},
	"all is in a span":     {findObject, func(uintptr) bool { return false }},
}

// StartUp repeats the check of start-up against f. Its verdict stands until the test ends.
func (f Fault) StartUp(t *testing.T) {
	before := trusted
	t.Cleanup(func() { trusted = before })
	trusted = check(f.find, f.outside)
}
