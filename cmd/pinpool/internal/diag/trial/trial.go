// Package trial registers memory with the library's real registrars, to find
// out what this machine allows.
package trial

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/mpool/cuda"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/rcache/uring"
)

// The registrars' names.
const (
	VerbsName = "verbs"
	CUDAName  = "CUDA"
	UringName = "io_uring"
)

// Kinds lists the registrars, each on its first usable device.
var Kinds = []struct {
	Name string
	Open func() (*Registrar, error)
}{
	{VerbsName, func() (*Registrar, error) { return Verbs("") }},
	{CUDAName, CUDA},
	{UringName, Uring},
}

// A Registrar is an open registrar of any key type.
type Registrar struct {
	Name, Device string

	once  func(rcache.Region, access.Flags) (time.Duration, error)
	close func() error
}

func adapt[K any](name, device string, r rcache.Registrar[K], closeAll func() error) *Registrar {
	once := func(region rcache.Region, flags access.Flags) (time.Duration, error) {
		start := time.Now()
		key, err := r.Register(region, flags)
		if err != nil {
			return 0, err
		}
		elapsed := time.Since(start)
		return elapsed, r.Deregister(key)
	}
	return &Registrar{name, device, once, closeAll}
}

// Try registers and deregisters whole pages from mmap. It returns the shortest of
// three times, since the first includes faulting the pages in.
func (r *Registrar) Try(b []byte, flags access.Flags) (time.Duration, error) {
	var times [3]time.Duration
	for i := range times {
		var err error
		if times[i], err = r.once(rcache.Region{Range: rcache.RangeOf(b)}, flags); err != nil {
			return 0, err
		}
	}
	return min(times[0], times[1], times[2]), nil
}

// TryPage registers one page of ordinary memory.
func (r *Registrar) TryPage() error {
	return WithMemory(os.Getpagesize(), 0, func(b []byte) error {
		_, err := r.Try(b, access.ReadWrite)
		return err
	})
}

// WithMemory runs try on a fresh anonymous mapping, made with further flags for mmap.
func WithMemory(size, flags int, try func(b []byte) error) error {
	return WithMapping(-1, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|flags, try)
}

// WithMapping runs try on a mapping of the start of a file.
func WithMapping(fd, size, prot, flags int, try func(b []byte) error) error {
	b, err := unix.Mmap(fd, 0, size, prot, flags)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	return errors.Join(try(b), unix.Munmap(b))
}

// Close frees what opening took.
func (r *Registrar) Close() error { return r.close() }

// Verbs opens the named RDMA device, or for "" the first that is active.
func Verbs(name string) (*Registrar, error) {
	device, err := rdma.Open(name, rdma.Config{})
	if err != nil {
		return nil, err
	}
	return adapt(VerbsName, device.Info().Name, device.Registrar(), device.Close), nil
}

// CUDA opens the first GPU.
func CUDA() (*Registrar, error) {
	device, err := cuda.Open(0)
	if err != nil {
		return nil, err
	}
	r, err := cuda.NewRegistrar(device)
	if err != nil {
		return nil, err
	}
	return adapt(CUDAName, device.Name(), r, func() error { return nil }), nil
}

// Uring makes a ring that serves only to register buffers.
func Uring() (*Registrar, error) {
	var params [15]uint64 // struct io_uring_params
	ring, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, uintptr(unsafe.Pointer(&params)), 0)
	if errno != 0 {
		return nil, os.NewSyscallError("io_uring_setup", errno)
	}
	defer unix.Close(int(ring)) // the registrar has its own descriptor
	r, err := uring.New(int(ring), uring.Config{MaxBuffers: 1})
	if err != nil {
		return nil, err
	}
	return adapt(UringName, "", r, r.Close), nil
}

// Watch finds out whether a cache can keep anonymous memory registered, for
// which it has to watch the mapping.
func Watch(b []byte) error {
	cache, err := rcache.New(pretender{}, rcache.Config{})
	if err != nil {
		return err
	}
	defer cache.Close()
	handle, err := cache.Acquire(b, access.ReadOnly)
	if err != nil {
		return err
	}
	handle.Release()
	if stats := cache.Stats(); stats.Entries == 0 {
		return cmp.Or(stats.WatchErr, fmt.Errorf("the mapping was not cached: %v", stats.Uncached))
	}
	return nil
}

// A pretender registers nothing.
type pretender struct{}

func (pretender) Register(rcache.Region, access.Flags) (struct{}, error) { return struct{}{}, nil }
func (pretender) Deregister(struct{}) error                              { return nil }
