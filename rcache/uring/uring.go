// Package uring registers memory as fixed buffers of an io_uring, for use with
// a [rcache.Cache]. It works with any io_uring library, since all it needs is
// the ring's descriptor.
//
// The kernel pins fixed buffers for writing whatever the rights asked for, so
// it refuses read-only mappings and shared mappings of disk files.
package uring

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/errkind"
	"github.com/pinpool/pinpool/rcache"
)

// ErrClosed reports use of a closed registrar. It also matches [fs.ErrClosed].
var ErrClosed = errkind.New("uring: the registrar is closed", fs.ErrClosed)

// An Index is the buf_index of a fixed read or write. The request's address
// may lie anywhere in the handle's range.
type Index uint16

// Config sizes the table. The zero value is a good default.
type Config struct {
	// MaxBuffers is the number of slots. The default is the kernel's limit, 16,384.
	MaxBuffers int
}

// From <linux/io_uring.h> and io_uring/rsrc.c.
const (
	opUnregisterBuffers = 1
	opRegisterBuffers2  = 15
	opUpdateBuffers     = 16
	flagSparse          = 1

	maxBuffers = 1 << 14
	maxRange   = 1 << 30
)

// A Registrar owns the fixed-buffer table of a ring. It is safe for concurrent use.
type Registrar struct {
	mu      sync.Mutex
	ring    int // our own descriptor; -1 once closed
	inUse   []bool
	free    []Index
	emptied time.Time // when a slot was last emptied
}

// New gives the ring an empty fixed-buffer table. The ring must have none, and
// must not be IORING_SETUP_SINGLE_ISSUER, since a cache calls from any thread.
// It needs Linux 5.19.
func New(ringFD int, cfg Config) (*Registrar, error) {
	n := cfg.MaxBuffers
	if n == 0 {
		n = maxBuffers
	}
	if n < 0 || n > maxBuffers {
		return nil, fmt.Errorf("uring: MaxBuffers is %d; use 1 to %d, or 0 for the default", n, maxBuffers)
	}
	// With a descriptor of our own, a ring closed early cannot send us to another file.
	fd, err := unix.FcntlInt(uintptr(ringFD), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("uring: descriptor %d: %w; pass that of an open ring", ringFD, err)
	}
	r := &Registrar{ring: fd, inUse: make([]bool, n), free: make([]Index, n)}
	if err := r.call(opRegisterBuffers2, &table{n: uint32(n), flags: flagSparse}); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("uring: %w; pass a ring that has no fixed buffers", err)
	}
	for i := range r.free {
		r.free[i] = Index(n - 1 - i)
	}
	return r, nil
}

// Register implements [rcache.Registrar].
func (r *Registrar) Register(region rcache.Region, _ access.Flags) (Index, error) {
	if region.Device != rcache.Host {
		return 0, fmt.Errorf("uring: a fixed buffer must be host memory: %w", errors.ErrUnsupported)
	}
	for {
		i, retry, err := r.fill(region.Range)
		if !retry {
			return i, err
		}
		time.Sleep(unpinDelay() / 20)
	}
}

// fill puts bytes in a free slot. It asks for a retry if the kernel may be about
// to unpin enough.
func (r *Registrar) fill(bytes rcache.Range) (i Index, retry bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.ring < 0:
		return 0, false, ErrClosed
	case len(r.free) == 0:
		return 0, false, fmt.Errorf("uring: all %d slots are in use: %w", len(r.inUse), rcache.ErrExhausted)
	}
	i = r.free[len(r.free)-1]
	if err := r.update(i, bytes); err != nil {
		return 0, errors.Is(err, unix.ENOMEM) && time.Since(r.emptied) < unpinDelay(), fmt.Errorf("uring: %w", err)
	}
	r.free, r.inUse[i] = r.free[:len(r.free)-1], true
	return i, false, nil
}

// unpinDelay is how long the pages of an emptied slot may still count against
// RLIMIT_MEMLOCK. Before Linux 6.4 a timer releases them after a second.
var unpinDelay = sync.OnceValue(func() time.Duration {
	var name unix.Utsname
	var major, minor int
	_ = unix.Uname(&name)
	if _, err := fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor); err == nil && major*100+minor < 604 {
		return 1500 * time.Millisecond
	}
	return 0
})

// Deregister implements [rcache.Registrar]. Requests in flight keep their pages.
func (r *Registrar) Deregister(i Index) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.ring < 0:
		return ErrClosed
	case int(i) >= len(r.inUse) || !r.inUse[i]:
		return fmt.Errorf("uring: slot %d is not in use; deregister each key once", i)
	}
	if err := r.update(i, rcache.Range{}); err != nil {
		return fmt.Errorf("uring: %w", err)
	}
	r.free, r.inUse[i], r.emptied = append(r.free, i), false, time.Now()
	return nil
}

// Budget implements [rcache.Budgeter]. The kernel adds up the fixed buffers of
// all of a user's processes against RLIMIT_MEMLOCK.
func (r *Registrar) Budget() int64 { return rcache.MemlockBudget() }

// MaxRange implements [rcache.RangeLimiter]. It is 1 GiB.
func (r *Registrar) MaxRange() int64 { return maxRange }

// Close takes the table from the ring, which stays open. Close the cache first.
// A second Close returns nil.
func (r *Registrar) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ring < 0 {
		return nil
	}
	err := errors.Join(r.call(opUnregisterBuffers, nil), unix.Close(r.ring))
	r.ring = -1
	if err != nil {
		return fmt.Errorf("uring: %w", err)
	}
	return nil
}

// table is both struct io_uring_rsrc_register, where n is the number of slots,
// and struct io_uring_rsrc_update2, where it is the slot to change.
type table struct {
	n, flags   uint32
	iovecs     *rcache.Range // which has the layout of an iovec
	_          uint64
	updates, _ uint32
}

func (r *Registrar) update(i Index, bytes rcache.Range) error {
	return r.call(opUpdateBuffers, &table{n: uint32(i), iovecs: &bytes, updates: 1})
}

func (r *Registrar) call(op uintptr, arg *table) error {
	var size uintptr
	if arg != nil {
		size = unsafe.Sizeof(*arg)
	}
	for {
		_, _, errno := unix.Syscall6(unix.SYS_IO_URING_REGISTER, uintptr(r.ring), op, uintptr(unsafe.Pointer(arg)), size, 0, 0)
		if errno == 0 {
			return nil
		}
		if errno != unix.EINTR {
			return os.NewSyscallError("io_uring_register", errno)
		}
	}
}
