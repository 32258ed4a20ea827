package transporttest

import (
	"bytes"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Resources is what a process can leak.
type Resources struct {
	Goroutines, Descriptors int
	// SharedMappings leaves out private ones, which the runtime adds as it likes.
	SharedMappings int
	PinnedKiB      int
}

// Resources counts what this process holds.
func (f *Fixture) Resources() Resources {
	f.Helper()
	descriptors, err := os.ReadDir("/proc/self/fd")
	f.Must(err)
	maps, err := os.ReadFile("/proc/self/maps")
	f.Must(err)
	return Resources{
		Goroutines:     runtime.NumGoroutine(),
		Descriptors:    len(descriptors),
		SharedMappings: bytes.Count(maps, []byte("-s ")),
		PinnedKiB:      f.ProcessStatus("VmPin") + f.ProcessStatus("VmLck"),
	}
}

// ProcessStatus returns a number from /proc/self/status.
func (f *Fixture) ProcessStatus(field string) (n int) {
	f.Helper()
	status, err := os.ReadFile("/proc/self/status")
	f.Must(err)
	_, rest, _ := bytes.Cut(status, []byte("\n"+field+":"))
	_, err = fmt.Fscan(bytes.NewReader(rest), &n)
	f.Must(err)
	return n
}

// LeavesNothing runs a subtest, after which the process must hold no more than
// before. A first connection sets up what the process keeps for good.
func (f *Fixture) LeavesNothing(run func(*Fixture)) {
	f.Helper()
	f.Sub("warm-up", func(f *Fixture) {
		a, b := f.Pair()
		for _, kind := range []Kind{Heap, Anonymous, Pool, Shm} {
			f.Transfer(a, b, f.Buffer(kind, Large, 1).Bytes, f.Buffer(kind, Large, 0).Bytes)
		}
	})
	before := f.Resources()
	f.Sub("run", run)
	f.renew()
	f.Eventually(func() error {
		if now := f.Resources(); now.Goroutines > before.Goroutines || now.Descriptors > before.Descriptors ||
			now.SharedMappings > before.SharedMappings || now.PinnedKiB > before.PinnedKiB {
			return fmt.Errorf("the process holds %+v, and held %+v before", now, before)
		}
		return nil
	})
}

// LiveHeap is the size of the Go heap after a collection.
func LiveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func usage() (u unix.Rusage) {
	_ = unix.Getrusage(unix.RUSAGE_SELF, &u) // fails only for bad arguments
	return u
}
