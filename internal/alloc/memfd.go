package alloc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/mapfile"
	"github.com/pinpool/pinpool/numa"
)

const hugePageSize = 2 << 20

// A memfd is a mapped anonymous file. It holds a bare descriptor, which no finalizer closes behind the back of
// a buffer that outlives its pool.
type memfd struct {
	fd       int
	memory   []byte
	huge     bool
	fallback error
	withdraw func() // from package mapfile
}

// newMemfd makes a memfd of at least size bytes, from ordinary pages if huge ones cannot be had.
func newMemfd(ctx context.Context, cfg HostConfig, size int) (*memfd, error) {
	var fallback error
	if cfg.HugePages {
		m, err := openMemfd(ctx, cfg, size, true)
		if err == nil || ctx.Err() != nil {
			return m, err
		}
		fallback = hugeFallback(size, err)
	}
	m, err := openMemfd(ctx, cfg, roundUp(size, os.Getpagesize()), false)
	if err != nil {
		return nil, explain(err)
	}
	m.fallback = errors.Join(fallback, m.fallback)
	return m, nil
}

// explain adds the remedy to an error of openMemfd, and marks it if it is a lack of resources.
func explain(err error) error {
	if errors.Is(err, errNoRoom) {
		return Full(err)
	}
	errno, _ := errors.AsType[unix.Errno](err)
	switch errno {
	case unix.ENOMEM, unix.ENOSPC, unix.EFAULT, unix.EAGAIN:
		return Full(fmt.Errorf("%w; free memory or raise the process's memory limits", err))
	case unix.EFBIG:
		return Full(fmt.Errorf("%w; a chunk is a file, so raise the file size limit (ulimit -f)", err))
	case unix.EMFILE, unix.ENFILE:
		return Full(fmt.Errorf("%w; each chunk holds a descriptor, so raise ulimit -n or ChunkSize", err))
	}
	return fmt.Errorf("mpool: making a chunk: %w", err)
}

func openMemfd(ctx context.Context, cfg HostConfig, size int, huge bool) (*memfd, error) {
	flags := unix.MFD_CLOEXEC | unix.MFD_ALLOW_SEALING
	if huge {
		if size%hugePageSize != 0 {
			return nil, fmt.Errorf("the limits leave a chunk of %d bytes", size)
		}
		flags |= unix.MFD_HUGETLB | unix.MFD_HUGE_2MB
	}
	fd, err := unix.MemfdCreate("pinpool", flags)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	m := &memfd{fd: fd, huge: huge, withdraw: mapfile.Announce(fd)}
	if err := m.setUp(ctx, cfg, size); err != nil {
		return nil, errors.Join(err, m.close())
	}
	return m, nil
}

func (m *memfd) setUp(ctx context.Context, cfg HostConfig, size int) (err error) {
	if err := unix.Ftruncate(m.fd, int64(size)); err != nil {
		return os.NewSyscallError("ftruncate", err)
	}
	if m.memory, err = mapAligned(m.fd, size, m.huge); err != nil {
		return os.NewSyscallError("mmap", err)
	}
	if cfg.HugePages && !m.huge {
		_ = unix.Madvise(m.memory, unix.MADV_HUGEPAGE) // Transparent huge pages are a bonus.
	}
	if err := numa.Bind(m.memory, cfg.Placement); bindDenied(err) || err != nil && cfg.Preferred {
		m.fallback = fmt.Errorf("mpool: pages are not placed: %w", err)
	} else if err != nil {
		return err
	}
	if err := m.populate(ctx, cfg.HugePages); err != nil {
		return err
	}
	return m.seal(cfg.AllowPush)
}

// populate allocates every page now, so that a lack of memory is an error here and never a SIGBUS later.
func (m *memfd) populate(ctx context.Context, wantHuge bool) (err error) {
	// Filling holds the process's mmap_lock for reading. An mmap in another thread waits for that, and all other
	// fillers wait behind it, so the pieces are short.
	length := 256 << 10
	if m.huge {
		length = hugePageSize
	}
	inPieces := func(step []byte, offset int) error {
		for piece := range slices.Chunk(step, length) {
			if err := ctx.Err(); err != nil {
				return err
			}
			if err := m.fill(piece, offset, wantHuge); err != nil {
				return err
			}
			offset += len(piece)
		}
		return nil
	}
	if m.huge {
		err = inPieces(m.memory, 0)
	} else {
		err = inSteps(m.memory, inPieces)
	}
	if err != nil {
		return fmt.Errorf("reserving %d bytes: %w", len(m.memory), err)
	}
	return nil
}

func (m *memfd) fill(piece []byte, offset int, wantHuge bool) error {
	// A fault that has to allocate its page drops and retakes mmap_lock, whose cache line then goes from filler to
	// filler for every page. fallocate needs only this file's locks, but knows nothing of the mapping's huge pages.
	if !wantHuge {
		_ = unix.Fallocate(m.fd, 0, int64(offset), int64(len(piece))) // The faults make up for what it has not done.
	}
	err := unix.Madvise(piece, unix.MADV_POPULATE_WRITE)
	if errors.Is(err, unix.EINVAL) { // before Linux 5.14
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			err = unix.Fallocate(m.fd, 0, int64(offset), int64(len(piece)))
		}
	}
	return err
}

// seal fixes the file's size and, unless peers may push, makes our mapping the only way to write it.
func (m *memfd) seal(allowPush bool) error {
	if !allowPush {
		_, err := unix.FcntlInt(uintptr(m.fd), unix.F_ADD_SEALS, unix.F_SEAL_FUTURE_WRITE)
		if errors.Is(err, unix.EINVAL) {
			m.fallback = errors.Join(m.fallback,
				errors.New("mpool: chunks are not sealed against peers' writes, which needs Linux 5.1"))
		} else if err != nil {
			return os.NewSyscallError("sealing", err)
		}
	}
	_, err := unix.FcntlInt(uintptr(m.fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	return os.NewSyscallError("sealing", err)
}

func (m *memfd) close() error {
	m.withdraw()
	var err error
	if m.memory != nil {
		err = unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(m.memory)), uintptr(len(m.memory)))
	}
	if err = errors.Join(err, unix.Close(m.fd)); err != nil {
		return fmt.Errorf("mpool: releasing a chunk: %w", err)
	}
	return nil
}

// mapAligned maps a file at a multiple of MaxAlignment. The kernel does that itself for huge pages; for
// ordinary ones it maps more than the file, moves the file's start to the right place and gives back both ends.
func mapAligned(fd, size int, huge bool) ([]byte, error) {
	const readWrite = unix.PROT_READ | unix.PROT_WRITE
	length := uintptr(size)
	if !huge {
		length += MaxAlignment
	}
	area, err := unix.MmapPtr(fd, 0, nil, length, readWrite, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	head := -uintptr(area) % MaxAlignment
	start := unsafe.Add(area, head)
	if head > 0 {
		if _, err := unix.MmapPtr(fd, 0, start, uintptr(size), readWrite, unix.MAP_SHARED|unix.MAP_FIXED); err != nil {
			return nil, errors.Join(err, unix.MunmapPtr(area, length))
		}
		_ = unix.MunmapPtr(area, head) // Cutting off an end of a mapping cannot fail.
	}
	if tail := length - head - uintptr(size); tail > 0 {
		_ = unix.MunmapPtr(unsafe.Add(start, size), tail)
	}
	return unsafe.Slice((*byte)(start), size), nil
}
