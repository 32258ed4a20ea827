package bench

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/cgroup"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/mpool/cuda"
	"github.com/pinpool/pinpool/numa"
	"github.com/pinpool/pinpool/transport"
)

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	private   = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
)

// A part is some memory of the host, or of the first GPU that the process can see.
type part struct {
	bytes    []byte // nil on a device
	writable []byte // the same memory, through a mapping that can be written
	device   cuda.Memory
}

func (p part) slice(offset, n int) part {
	if p.bytes == nil {
		return part{device: p.device.Slice(offset, offset+n)}
	}
	return part{bytes: p.bytes[offset:][:n], writable: p.writable[offset:][:n]}
}

func (p part) buf() transport.Buf {
	if p.device.Len() > 0 {
		return transport.Device(p.device)
	}
	return transport.Bytes(p.bytes)
}

func (p part) write(b []byte) error {
	if p.bytes == nil {
		return p.device.CopyFrom(b)
	}
	copy(p.writable, b)
	return nil
}

func (p part) read(b []byte) error {
	if p.bytes == nil {
		return p.device.CopyTo(b)
	}
	copy(b, p.bytes)
	return nil
}

func (p part) node() numa.Node {
	if p.bytes == nil {
		return p.device.Device().Node()
	}
	return numa.NodeOf(p.writable)
}

// A buffer owns its memory. The zero value has none, and one that got only half way must be freed too.
type buffer struct {
	part
	undo []func() error
}

func (b *buffer) onFree(undo func() error) { b.undo = append(b.undo, undo) }

func (b *buffer) free() (err error) {
	for _, undo := range slices.Backward(b.undo) {
		err = errors.Join(err, undo())
	}
	return err
}

func (b *buffer) allocate(kind Kind, size int, push bool) (err error) {
	switch kind {
	case CUDA:
		return b.fromDevicePool(size)
	case Pool:
		err = b.fromHostPool(size, push)
	case Heap:
		b.bytes, err = makeBytes(size)
	case Anon:
		b.bytes, err = b.mmap(-1, size, readWrite, private)
	case Shm, ShmRO:
		return b.fromFile(size, kind == ShmRO, reserve)
	}
	b.writable = b.bytes
	return err
}

// hostMemory is all that the machine and the cgroups have for this process.
var hostMemory = sync.OnceValue(func() int64 {
	var machine unix.Sysinfo_t
	_ = unix.Sysinfo(&machine) // It fails only for a bad address.
	return cgroup.Cap(int64(machine.Totalram) * int64(machine.Unit))
})

// checkMemory refuses a case whose buffers would get a process killed. A full GPU gives an error by itself.
func checkMemory(c fmt.Stringer, kind Kind, size int) error {
	if kind == CUDA || int64(size) <= hostMemory() {
		return nil
	}
	return fmt.Errorf("%v needs %d MiB of memory, and there are %d; choose a smaller size", c, size>>20, hostMemory()>>20)
}

func newHostPool(push bool) (*mpool.Pool, error) {
	return mpool.New(mpool.Config{MaxBytes: hostMemory(), AllowPush: push})
}

func newDevicePool() (*cuda.Pool, error) {
	device, err := cuda.Open(0)
	if err != nil {
		return nil, err
	}
	return cuda.NewPool(device, cuda.PoolConfig{})
}

func (b *buffer) fromHostPool(size int, push bool) error {
	pool, err := newHostPool(push)
	if err != nil {
		return err
	}
	block, err := pool.Alloc(size)
	b.bytes = block.Bytes()
	b.onFree(func() error { block.Free(); return pool.Close() })
	return err
}

func (b *buffer) fromDevicePool(size int) error {
	pool, err := newDevicePool()
	if err != nil {
		return err
	}
	block, err := pool.Alloc(size)
	b.device = block.Memory
	b.onFree(func() error { block.Free(); return pool.Close() })
	return err
}

func (b *buffer) mmap(fd, size, prot, flags int) ([]byte, error) {
	memory, err := unix.Mmap(fd, 0, size, prot, flags)
	if err != nil {
		return nil, fmt.Errorf("mapping %v: %w", Size(size), err)
	}
	b.onFree(func() error { return unix.Munmap(memory) })
	return memory, nil
}

// makeBytes is make, but asks the kernel first, because a make that is refused ends the process.
func makeBytes(size int) ([]byte, error) {
	var trial buffer
	if err := errors.Join(trial.allocate(Anon, size, false), trial.free()); err != nil {
		return nil, err
	}
	return make([]byte, size), nil
}

// fromFile maps a file in /dev/shm, which grow gives its size. The name goes at once, so that nothing is left
// however the process ends. Only the descriptor that b.bytes is mapped from stays open for the library to find.
func (b *buffer) fromFile(size int, readOnly bool, grow func(fd int, size int64) error) error {
	writer, err := os.CreateTemp("/dev/shm", fmt.Sprintf("pinpool-bench-%d-", os.Getpid()))
	if err != nil {
		return err
	}
	kept := writer
	if readOnly {
		defer writer.Close()
		kept, err = os.Open(writer.Name())
	}
	if err == nil {
		b.onFree(kept.Close)
	}
	if err = errors.Join(err, os.Remove(writer.Name())); err != nil {
		return err
	}
	if err := grow(int(writer.Fd()), int64(size)); err != nil {
		return fmt.Errorf("making a file of %v in /dev/shm: %w; enlarge it or choose smaller sizes", Size(size), err)
	}
	b.writable, err = b.mmap(int(writer.Fd()), size, readWrite, unix.MAP_SHARED)
	if b.bytes = b.writable; err == nil && readOnly {
		b.bytes, err = b.mmap(int(kept.Fd()), size, unix.PROT_READ, unix.MAP_SHARED)
	}
	return err
}

// reserve gives a file its pages, so that a full /dev/shm is an error and not a SIGBUS.
func reserve(fd int, size int64) (err error) {
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Fallocate(fd, 0, 0, size)
	}
	return err
}
