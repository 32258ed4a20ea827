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
	maxPayload = link.MaxPayload
	// dataSize keeps both regions of a connection near 200 KiB.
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
	// hasAnnex says that the owner has mapped the other side's annex.
	hasAnnex atomic.Uint64
	_        [apart - 24]byte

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
	memory, fd, err := newSealedFile("pinpool-ring", regionSize, regionSeals)
	if err != nil {
		return nil, noFD, fmt.Errorf("shm: making a ring of %d bytes: %w; check the limits on descriptors (ulimit -n), memory and file size", regionSize, err)
	}
	r := (*region)(unsafe.Pointer(&memory[0]))
	r.consumed.Store(firstCursor.word())
	return r, fd, nil
}

// openRegion maps the peer's region.
func openRegion(fd int) (*region, error) {
	if !isSealedFile(fd, regionSize, regionSeals) {
		return nil, link.Violation("its ring is not a sealed memfd of %d bytes in ordinary pages", regionSize)
	}
	memory, err := unix.Mmap(fd, 0, regionSize, unix.PROT_READ, unix.MAP_SHARED)
	return (*region)(unsafe.Pointer(unsafe.SliceData(memory))), os.NewSyscallError("mmap", err)
}

func (r *region) bytes() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(r)), regionSize) }

func (r *region) unmap() error {
	if r == nil {
		return nil
	}
	return os.NewSyscallError("munmap", unix.Munmap(r.bytes()))
}

// newSealedFile makes a memfd, and maps it for writing before it sets the seals.
func newSealedFile(name string, size, seals int) (memory []byte, fd int, err error) {
	if fd, err = unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING); err != nil {
		return nil, noFD, os.NewSyscallError("memfd_create", err)
	}
	if memory, err = fillAndSeal(fd, size, seals); err != nil {
		_ = unix.Close(fd)
		return nil, noFD, err
	}
	return memory, fd, nil
}

func fillAndSeal(fd, size, seals int) ([]byte, error) {
	// With its pages reserved, a lack of memory is an error now and not a SIGBUS later.
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.Fallocate(fd, 0, 0, int64(size))
	}
	if err != nil {
		return nil, os.NewSyscallError("fallocate", err)
	}
	memory, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals|unix.F_SEAL_SEAL); err != nil {
		return nil, errors.Join(os.NewSyscallError("sealing", err), unix.Munmap(memory))
	}
	return memory, nil
}

// isSealedFile reports whether reading a mapping of the peer's file can never fault.
func isSealedFile(fd, size, seals int) bool {
	var file unix.Stat_t
	var fs unix.Statfs_t
	has, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	return err == nil && has&seals == seals &&
		unix.Fstat(fd, &file) == nil && file.Size == int64(size) && unix.Fstatfs(fd, &fs) == nil && fs.Type == unix.TMPFS_MAGIC
}
