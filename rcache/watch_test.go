package rcache_test

import (
	"fmt"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/rcache"
)

func TestReservationStillJoinsAndMoves(t *testing.T) {
	const mib = 1 << 20
	for _, first := range []int{0, 1} {
		for _, trim := range []bool{false, true} {
			t.Run(fmt.Sprintf("piece %d first, trim %v", first, trim), func(t *testing.T) {
				needWatcher(t)
				c, _ := newDefault(t)
				b, target := mapAnon(t, 8*mib/page), mapAnon(t, 16*mib/page)
				check(t, unix.Mprotect(b, unix.PROT_NONE))
				for _, i := range []int{first, 1 - first} {
					piece := b[i*mib:][:mib]
					check(t, unix.Mprotect(piece, rw))
					if piece[0] = 1; i == first {
						equal(t, "key of a second use", c.use(piece, access.ReadWrite), c.use(piece, access.ReadWrite))
					}
				}
				if trim {
					c.Trim()
				}
				_, err := unix.MremapPtr(pointer(b), 2*mib, pointer(target), 16*mib, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED)
				check(t, err)
				equal(t, "entries", c.Stats().Entries, 0)
				equal(t, "the rest is still watched", isWatched(t, b), false)
			})
		}
	}
}

func TestNeighbourOfAnotherUserfaultfd(t *testing.T) {
	needWatcher(t)
	const userModeOnly, api, register, writeProtect = 1, 0xc018aa3f, 0xc020aa00, 2
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC|userModeOnly, 0, 0)
	equal(t, "userfaultfd", errno, 0)
	defer unix.Close(int(fd))
	ioctl := func(request uintptr, args [4]uint64) {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, fd, request, uintptr(unsafe.Pointer(&args)))
		equal(t, "ioctl", errno, 0)
	}
	b := mapAnon(t, 2)
	ours, theirs := pages(b, 0, 1), pages(b, 1, 2)
	ioctl(api, [4]uint64{0xaa})
	ioctl(register, [4]uint64{uint64(rcache.RangeOf(theirs).Addr), uint64(page), writeProtect})

	c, _ := newDefault(t)
	equal(t, "key of a second use", c.use(ours, 0), c.use(ours, 0))
	c.Trim()
	equal(t, "watched", [2]bool{isWatched(t, ours), isWatched(t, theirs)}, [2]bool{false, true})
}

func TestGrowingBreakStaysOneMapping(t *testing.T) {
	if testenv.Rerun(t, testenv.Confinement{}) {
		return
	}
	c, _ := newDefault(t)
	old := brk(0)
	defer brk(old)
	b := unsafe.Slice((*byte)(address((old+uintptr(page-1))&^uintptr(page-1))), 20*page)
	for i := range 20 {
		top := pages(b, i, i+1)
		brk(rcache.RangeOf(top).End())
		top[0] = 1
		c.use(top, access.ReadWrite)
	}
	m, err := access.Query(rcache.RangeOf(b).Addr)
	check(t, err)
	equal(t, "end of the heap's mapping", m.End, rcache.RangeOf(b).End())
	equal(t, "uncached uses", c.Stats().Uncached[rcache.ReasonProgramBreak], 20)
}
