package shm

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/link"
)

const (
	lineSize = 64
	// apart is the distance at which neighbouring-line prefetch stops coupling two words.
	apart = 2 * lineSize

	slotCount  = 256
	inlineSize = lineSize - 16
	maxPayload = 16 << 10
	// dataSize keeps both regions of a connection below 200 KiB.
	dataSize = 5 * maxPayload
)

// region is the memory that one side writes and the other maps read-only. As no
// word has two writers, a peer can lie but cannot disturb what we wrote. Its
// layout is part of the wire format.
type region struct {
	// armed asks for the doorbell, stored by Arm and loaded after each
	// store to a slot or to consumed. Those two pairs of a store and a load are
	// why no wake-up is lost.
	armed atomic.Uint64
	// ended is stored after the last slot.
	ended atomic.Uint64
	_     [apart - 16]byte

	// consumed is the cursor up to which the owner has finished with the other
	// region's frames. The peer loads it when its ring looks full.
	consumed atomic.Uint64
	_        [apart - 8]byte

	// withdrawn has a bit for each of the owner's tickets. The peer loads it after copying.
	withdrawn [link.Tickets / 64]atomic.Uint64

	slots [slotCount]slot
	data  [dataSize]byte // the payloads that do not fit their slots, in the same order
}

// slot is one frame, in one cache line, so that a small message costs one transfer between cores.
type slot struct {
	stamp  atomic.Uint64 // stored after the rest of the frame, and loaded before it
	word   uint64
	inline [inlineSize]byte
}

const regionSize = int(unsafe.Sizeof(region{}))

// regionSeals keep a region from shrinking under the peer, and the peer from writing it.
const regionSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_FUTURE_WRITE

// newRegion returns a region and its descriptor, which the caller closes.
func newRegion() (*region, int, error) {
	fd, err := unix.MemfdCreate("pinpool-ring", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, -1, fmt.Errorf("shm: memfd_create: %w; if descriptors ran out, raise ulimit -n", err)
	}
	r, err := setUpRegion(fd)
	if err != nil {
		_ = unix.Close(fd)
		return nil, -1, fmt.Errorf("shm: making a ring of %d bytes: %w; check the limits on memory and file size", regionSize, err)
	}
	return r, fd, nil
}

func setUpRegion(fd int) (*region, error) {
	// With its pages reserved, a lack of memory is an error now and not a SIGBUS later.
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.Fallocate(fd, 0, 0, int64(regionSize))
	}
	if err != nil {
		return nil, os.NewSyscallError("fallocate", err)
	}
	r, err := mapRegion(fd, unix.PROT_READ|unix.PROT_WRITE)
	if err != nil {
		return nil, err
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, regionSeals|unix.F_SEAL_SEAL); err != nil {
		return nil, errors.Join(os.NewSyscallError("sealing", err), r.unmap())
	}
	r.consumed.Store(firstCursor.word())
	return r, nil
}

// openRegion maps the peer's region, if reading it can never fault.
func openRegion(fd int) (*region, error) {
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&regionSeals != regionSeals {
		return nil, link.Violation("its ring is not a sealed memfd")
	}
	var file unix.Stat_t
	var fs unix.Statfs_t
	if unix.Fstat(fd, &file) != nil || file.Size != int64(regionSize) || unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return nil, link.Violation("its ring is not %d bytes of ordinary pages", regionSize)
	}
	return mapRegion(fd, unix.PROT_READ)
}

func mapRegion(fd, prot int) (*region, error) {
	p, err := unix.MmapPtr(fd, 0, nil, uintptr(regionSize), prot, unix.MAP_SHARED)
	return (*region)(p), os.NewSyscallError("mmap", err)
}

func (r *region) unmap() error {
	if r == nil {
		return nil
	}
	return os.NewSyscallError("munmap", unix.MunmapPtr(unsafe.Pointer(r), uintptr(regionSize)))
}
