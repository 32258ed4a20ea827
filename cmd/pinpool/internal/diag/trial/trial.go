// Package trial registers memory with the library's real registrars, to find
// out what this machine allows.
package trial

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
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
	Device string
	// Try registers and deregisters whole pages from mmap. It returns the shortest of
	// three times, since the first includes faulting the pages in.
	Try   func([]byte, access.Flags) (time.Duration, error)
	Close func() error
}

func adapt[K any](device string, r rcache.Registrar[K], closeAll func() error) *Registrar {
	try := func(b []byte, flags access.Flags) (time.Duration, error) {
		var times [3]time.Duration
		for i := range times {
			start := time.Now()
			key, err := r.Register(rcache.Region{Range: rcache.RangeOf(b)}, flags)
			if times[i] = time.Since(start); err == nil {
				err = r.Deregister(key)
			}
			if err != nil {
				return 0, err
			}
		}
		return slices.Min(times[:]), nil
	}
	return &Registrar{device, try, closeAll}
}

// Page opens a registrar and gives it one page: of ordinary memory for ReadWrite,
// and of read-only shared memory for ReadOnly.
func Page(open func() (*Registrar, error), rights access.Flags) error {
	r, err := open()
	if err != nil {
		return err
	}
	defer r.Close() //nolint:errcheck // nothing is registered by then
	prot, flags := unix.PROT_READ, unix.MAP_SHARED
	if rights.Writes() {
		prot, flags = unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE
	}
	return WithMapping(-1, os.Getpagesize(), prot, flags|unix.MAP_ANONYMOUS, func(b []byte) error {
		_, err := r.Try(b, rights)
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

// IsVerbsFile reports whether a path is that through which an RDMA device is opened.
func IsVerbsFile(path string) bool { return strings.HasPrefix(path, "/dev/infiniband/uverbs") }

// Verbs opens the named RDMA device, or for "" the first that is active.
func Verbs(name string) (*Registrar, error) {
	device, err := rdma.Open(name, rdma.Config{})
	if err != nil {
		return nil, err
	}
	return adapt(device.Info().Name, device.Registrar(), device.Close), nil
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
	return adapt(device.Name(), r, func() error { return nil }), nil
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
	return adapt("", r, r.Close), nil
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

// Scratch makes a nameless file in dir. Its space is reserved, so that a full file
// system shows here and does not look like a registrar's refusal.
func Scratch(dir string, size int64) (*os.File, error) {
	f, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if errors.Is(err, errors.ErrUnsupported) { // as on NFS
		if f, err = os.CreateTemp(dir, ".pinpool-"); err == nil {
			_ = os.Remove(f.Name())
		}
	}
	if err != nil {
		return nil, fmt.Errorf("no scratch file can be made in %s: %w", dir, errors.Unwrap(err))
	}
	if err = unix.Fallocate(int(f.Fd()), 0, 0, size); errors.Is(err, errors.ErrUnsupported) {
		err = f.Truncate(size)
	}
	if err != nil {
		_ = f.Close()
		return nil, fmt.Errorf("no scratch file of %d KiB fits in %s: %w", size>>10, dir, err)
	}
	return f, nil
}
