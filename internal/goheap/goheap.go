// Package goheap tells the memory of a Go program's heap and executable from
// other memory.
//
// It asks the runtime in ways that a release of Go may change, so it checks the
// answers at start-up. See [Err].
package goheap

import (
	"unsafe"

	"github.com/pinpool/pinpool/internal/procmap"
)

// Contains reports whether b begins in an object on the Go heap. It makes b
// escape, so b is never on a stack.
//
// If the runtime cannot be asked, it reports whether b may be there. Then it is true
// for every private mapping but the executable, and wherever the kernel will not say.
func Contains(b []byte) bool {
	if !trusted.findsObjects {
		return mayBeHeap(Address(b))
	}
	base, _, _ := findObject(Address(b), 0, 0)
	return base != 0
}

var sink struct {
	never bool
	first *byte
}

// Address returns the address of b's first byte, or 0 if b is empty. It makes b
// escape, since a stack moves.
func Address(b []byte) uintptr {
	if len(b) == 0 {
		return 0
	}
	if sink.never {
		sink.first = &b[0]
	}
	return uintptr(unsafe.Pointer(&b[0]))
}

// Object returns the address of the heap object that p points into, and an
// upper bound on its size. Both are 0 if p points elsewhere, or [Err] is not nil.
func Object(p *byte) (base, size uintptr) {
	if trusted.err != nil {
		return 0, 0
	}
	base, s, index := findObject(uintptr(unsafe.Pointer(p)), 0, 0)
	if base == 0 {
		return 0, 0
	}
	return base, s.objectSize(base, index)
}

// Manages reports whether the runtime has ever used addr for objects or stacks.
// Unlike the other functions, it is safe for any address. If the runtime cannot
// be asked, it errs as [Contains] does.
func Manages(addr uintptr) bool {
	if !trusted.findsObjects {
		return mayBeHeap(addr)
	}
	return !notInHeap(addr)
}

func mayBeHeap(addr uintptr) bool {
	if _, _, executable := Segment(addr); executable || addr == 0 {
		return false
	}
	m, err := procmap.Stat(addr)
	return err != nil || !m.Shared
}

// span is the beginning of runtime.mspan.
type span struct {
	_            [3]uintptr
	start, pages uintptr
}

const spanPageSize = 8192

// objectSize counts the whole span for its first object, which may be the only one.
func (s *span) objectSize(base, index uintptr) uintptr {
	if index > 0 {
		return (base - s.start) / index
	}
	return s.pages * spanPageSize
}

// findObject ends the process if p lies in the heap but in no live span.
//
//go:linkname findObject runtime.findObject
func findObject(p, refBase, refOff uintptr) (base uintptr, s *span, index uintptr)

//go:linkname notInHeap reflect.verifyNotInHeapPtr
func notInHeap(p uintptr) bool
