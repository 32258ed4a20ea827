package goheap_test

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/goheap"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/rcache/rcachetest"
)

func TestThisRuntimePasses(t *testing.T) {
	if err := goheap.Err(); err != nil {
		t.Fatal(err)
	}
}

var global [64]byte

func TestGoMemoryIsUncachedUnderAnotherRuntime(t *testing.T) {
	shared, err := unix.Mmap(-1, 0, 4096, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(shared) }()
	for name, fault := range goheap.Faults {
		t.Run(name, func(t *testing.T) {
			if fault.StartUp(t); goheap.Err() == nil {
				t.Fatal("the check passed")
			}
			heap := make([]byte, 1<<20)
			if !goheap.Contains(heap) || !goheap.Manages(goheap.Address(heap)) || goheap.Contains(shared) || goheap.Contains(global[:]) {
				t.Error("the heap is not told from shared memory and globals")
			}
			if got := reasonFor(t, heap); got != rcache.ReasonGoRuntime {
				t.Errorf("Go memory: %v", got)
			}
			if got := reasonFor(t, global[:]); got != 0 {
				t.Errorf("a global: %v", got)
			}
		})
	}
}

func reasonFor(t *testing.T, b []byte) rcache.Reason {
	c, err := rcache.New(new(rcachetest.Registrar), rcache.Config{})
	if err != nil {
		t.Fatal(err)
	}
	h, err := c.Acquire(b, access.ReadOnly)
	reason := h.Uncached()
	h.Release()
	if err := errors.Join(err, c.Close()); err != nil {
		t.Fatal(err)
	}
	return reason
}
