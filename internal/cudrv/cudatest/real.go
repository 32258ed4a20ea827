package cudatest

// #cgo LDFLAGS: -ldl
// #include "real.h"
import "C"

import (
	"runtime"
	"sync"
	"time"

	"github.com/pinpool/pinpool/internal/cudrv"
)

// Real is a Library on the real driver, with some abilities that the fake has no use for.
type Real struct{}

// RealLibrary returns a Real.
func RealLibrary() Library { return Real{} }

func check(status C.int) error {
	if status == 0 {
		return nil
	}
	return cudrv.Code(status)
}

// Alloc implements Library.
func (Real) Alloc(kind cudrv.Kind, size int) (cudrv.Ptr, error) {
	var p C.uintptr_t
	var status C.int
	switch n := C.size_t(size); kind {
	case cudrv.Virtual:
		status = C.alloc_virtual(&p, n, PageSize)
	case cudrv.StreamOrdered:
		status = C.alloc_ordered(&p, n)
	case cudrv.Managed:
		status = C.alloc_managed(&p, n)
	default:
		status = C.alloc_plain(&p, n)
	}
	return cudrv.Ptr(p), check(status)
}

// AllocVirtual implements Library.
func (Real) AllocVirtual(mappings, each int) (cudrv.Ptr, error) {
	var p C.uintptr_t
	err := check(C.alloc_virtual(&p, C.size_t(mappings*each), C.size_t(each)))
	return cudrv.Ptr(p), err
}

// Free implements Library.
func (Real) Free(kind cudrv.Kind, p cudrv.Ptr, size int) error {
	if kind == cudrv.Virtual {
		return check(C.free_virtual(C.uintptr_t(p), C.size_t(size)))
	}
	return check(C.free_plain(C.uintptr_t(p)))
}

// UnmapPage implements Library.
func (Real) UnmapPage(p cudrv.Ptr) error { return check(C.unmap_page(C.uintptr_t(p))) }

// MapPage implements Library.
func (Real) MapPage(p cudrv.Ptr, hasFile bool) error {
	if hasFile {
		return check(C.map_page(C.uintptr_t(p), 1))
	}
	return check(C.map_page(C.uintptr_t(p), 0))
}

// ProtectPage implements Library.
func (Real) ProtectPage(p cudrv.Ptr, a cudrv.Access) error {
	return check(C.protect_page(C.uintptr_t(p), C.unsigned(a)))
}

// InOtherContext implements Library.
func (Real) InOtherContext(size int) (cudrv.Ptr, cudrv.Stream, func() error, error) {
	var c, p, s C.uintptr_t
	err := check(C.in_other_context(&c, &p, C.size_t(size), &s))
	return cudrv.Ptr(p), cudrv.Stream(s), func() error { return check(C.destroy_context(c)) }, err
}

var loadSpin = sync.OnceValue(func() error { return check(C.load_spin()) })

// Delay implements Library.
func (Real) Delay(s cudrv.Stream, d time.Duration) error {
	if err := loadSpin(); err != nil {
		return err
	}
	return check(C.delay(C.uintptr_t(s), C.uint64_t(d.Nanoseconds())))
}

// Fill implements Library.
func (Real) Fill(s cudrv.Stream, p cudrv.Ptr, size int, value byte) error {
	return check(C.fill(C.uintptr_t(s), C.uintptr_t(p), C.size_t(size), C.uchar(value)))
}

// Capture implements Library.
func (Real) Capture(s cudrv.Stream) (end func() error, err error) {
	results, stop := make(chan error, 1), make(chan struct{})
	go func() {
		runtime.LockOSThread() // the thread that began a capture must end it
		defer runtime.UnlockOSThread()
		err := check(C.begin_capture(C.uintptr_t(s)))
		if results <- err; err == nil {
			<-stop
			results <- check(C.end_capture(C.uintptr_t(s)))
		}
	}()
	return func() error {
		close(stop)
		return <-results
	}, <-results
}

// VariableSize is the size of a Variable.
const VariableSize = 64 << 10

// Variable loads a module, which stays, and returns a __device__ variable of it.
func (Real) Variable() (cudrv.Ptr, error) {
	var p C.uintptr_t
	err := check(C.load_variable(&p))
	return cudrv.Ptr(p), err
}

// AllocInGraph returns what a graph has allocated. Free takes it as StreamOrdered.
func (Real) AllocInGraph(size int) (cudrv.Ptr, error) {
	var p C.uintptr_t
	err := check(C.alloc_in_graph(&p, C.size_t(size)))
	return cudrv.Ptr(p), err
}

// CurrentContext returns the calling thread's.
func (Real) CurrentContext() uintptr { return uintptr(C.current_context()) }

// OwnContext makes a new context current on the calling thread, which must be locked until destroy.
func (Real) OwnContext() (destroy func() error, err error) {
	var c C.uintptr_t
	err = check(C.create_context(&c))
	return func() error { return check(C.destroy_context(c)) }, err
}
