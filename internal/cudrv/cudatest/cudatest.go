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
	Alloc(kind cudrv.Kind, size int) (cudrv.Ptr, error)
	Free(kind cudrv.Kind, p cudrv.Ptr, size int) error
	// Delay keeps s busy for d, as a kernel would.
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
		driver, r.Other = f, fakeLibrary{f}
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
