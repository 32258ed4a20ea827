// Package cudatest lets the same tests run on a fake CUDA driver and on the real one.
//
// The real driver is used if $PINPOOL_REQUIRE names cuda. The fake keeps the
// real one's rules, works across processes, and runs each piece of a stream's
// work as late as it may, so that a missing wait shows as wrong bytes.
package cudatest

import (
	"fmt"
	"os"
	"time"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/testenv"
)

// dirVariable hands the fake's directory to child processes.
const dirVariable = "PINPOOL_TEST_GPUS"

// PageSize is the size of a GPU's pages.
const PageSize = 2 << 20

// Variables of the environment that change the fake.
const (
	// LinkedVariable, if it is set, lets a process open memory of the GPUs that it cannot see, as NVLink does.
	LinkedVariable = "PINPOOL_TEST_GPUS_LINKED"
	// OldVariable, if it is set, has the GPUs refuse to pin read-only memory.
	OldVariable = "PINPOOL_TEST_GPUS_OLD"
)

// Rig is the driver that Install chose.
type Rig struct {
	*Counter
	// Other works once the driver has started.
	Other Library
	Real  bool

	dir string // to remove
}

// Library is another CUDA library in the process, such as PyTorch, on GPU 0.
type Library interface {
	// Alloc makes Virtual memory of one mapping for each PageSize.
	Alloc(kind cudrv.Kind, size int) (cudrv.Ptr, error)
	// AllocVirtual makes it of larger mappings, as PyTorch's expandable segments do.
	AllocVirtual(mappings, each int) (cudrv.Ptr, error)
	Free(kind cudrv.Kind, p cudrv.Ptr, size int) error
	// UnmapPage frees one mapping of Virtual memory.
	UnmapPage(p cudrv.Ptr) error
	// MapPage puts new memory in its place, which can be exported only if it has a file.
	MapPage(p cudrv.Ptr, hasFile bool) error
	// ProtectPage sets what the GPU may do with one mapping.
	ProtectPage(p cudrv.Ptr, a cudrv.Access) error
	// InOtherContext makes a context with some memory and a stream.
	InOtherContext(size int) (p cudrv.Ptr, s cudrv.Stream, destroy func() error, err error)
	// Delay keeps s busy with a kernel for d.
	Delay(s cudrv.Stream, d time.Duration) error
	// Fill starts to set size bytes to value.
	Fill(s cudrv.Stream, p cudrv.Ptr, size int, value byte) error
	// Capture begins to capture a graph on s, on a thread of its own and in the default mode.
	// end fails with cudrv.CaptureInvalidated if a call has ruined the capture.
	Capture(s cudrv.Stream) (end func() error, err error)
}

// Install sets cudrv.System. Call it first in TestMain, and Close last.
func Install() *Rig {
	r := &Rig{Real: testenv.Required(testenv.CUDA)}
	driver := cudrv.Native()
	if r.Real {
		r.Other = RealLibrary()
	} else {
		if os.Getenv(dirVariable) == "" {
			var err error
			if r.dir, err = os.MkdirTemp("", "pinpool-gpus-"); err == nil {
				err = os.Setenv(dirVariable, r.dir)
			}
			if err != nil {
				panic(fmt.Sprintf("cudatest: %v", err))
			}
		}
		f := newFake(os.Getenv(dirVariable))
		driver, r.Other = f, fakeLibrary{&context{fake: f}}
	}
	r.Counter = &Counter{driver: driver}
	cudrv.System = r.Counter
	return r
}

// Close removes the fake's files.
func (r *Rig) Close() {
	if r.dir != "" {
		_ = os.RemoveAll(r.dir)
	}
}
