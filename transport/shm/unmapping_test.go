package shm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// allow gives the rest of a test the time that is promised, or ten times that under -short.
func allow(f *tt.Fixture, limit time.Duration) time.Duration {
	if testing.Short() {
		limit *= 10
	}
	ctx, cancel := context.WithTimeout(f.Ctx, limit)
	f.Cleanup(cancel)
	f.Ctx = ctx
	return limit
}

// unmapsSoon checks that this process unmaps the memfds with a name in about two seconds.
func unmapsSoon(f *tt.Fixture, name string) {
	f.Helper()
	limit := allow(f, 3*time.Second)
	f.Eventually(func() error {
		maps, err := os.ReadFile("/proc/self/maps")
		f.Must(err)
		if n := bytes.Count(maps, []byte("/memfd:"+name+" ")); n > 0 {
			return fmt.Errorf("%v after the sender let go, the receiver still has %d of its files mapped", limit, n)
		}
		return nil
	})
}

// sendFromMemfds sends from Script.Seed files, each at an address of its own. It
// unmaps and closes each, and then makes no further call.
var sendFromMemfds = tt.NewClient("send from memfds", func(a *tt.Actor, c *transport.Conn) error {
	size := c.EagerLimit() + 1
	addresses, err := unix.Mmap(-1, 0, a.Seed*memfdStride, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	for i := range a.Seed {
		fd, err := unix.MemfdCreate("short-lived", unix.MFD_CLOEXEC)
		if err != nil {
			return err
		}
		src := addresses[i*memfdStride:][:size]
		if err := unix.Ftruncate(fd, int64(size)); err != nil {
			return err
		}
		if _, err := unix.MmapPtr(fd, 0, unsafe.Pointer(&src[0]), uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED); err != nil {
			return err
		}
		err = c.Send(a.Ctx, 1, tt.Fill(src, i))
		if err := errors.Join(err, unix.MunmapPtr(unsafe.Pointer(&src[0]), uintptr(size)), unix.Close(fd)); err != nil {
			return err
		}
	}
	a.Say("let go")
	a.AwaitCue()
	return nil
})

const memfdStride = 128 << 10

func TestReceiverLetsGoOfManyFiles(t *testing.T) {
	const count = 600
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil || limit.Cur < 3*count {
		t.Skipf("needs more than %d descriptors (%v)", limit.Cur, err)
	}
	f := plain.Fixture(t)
	sender, c := f.Connect(sendFromMemfds, tt.Script{Seed: count})
	got := make([]byte, c.EagerLimit()+1)
	for i := range count {
		r := f.StartRecv(c, 1, got)
		if status := f.Wait(r); status.Path&(transport.PathMapped|transport.PathPipelined) == 0 || status.Fallback != nil {
			t.Fatalf("file %d has the status %+v", i, status)
		}
		r.Free()
		f.Must(tt.Verify(got, len(got), i))
	}
	sender.Says("let go")
	unmapsSoon(f, "short-lived")
}

// munmap refuses a length that ends inside a huge page.
func TestReceiverLetsGoOfAPartialHugePage(t *testing.T) {
	const huge = 2 << 20
	f := plain.Fixture(t)
	fd, err := unix.MemfdCreate("partial", unix.MFD_CLOEXEC|unix.MFD_HUGETLB|unix.MFD_HUGE_2MB)
	testenv.Need(t, testenv.HugePages, err)
	file := os.NewFile(uintptr(fd), "partial")
	defer file.Close()
	// ftruncate takes only whole pages.
	testenv.Need(t, testenv.HugePages, unix.Fallocate(fd, 0, 0, huge+tt.Small))
	src, err := unix.Mmap(fd, 0, huge, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	f.Must(err)

	a, b := f.Pair()
	got := make([]byte, tt.Large)
	_, status := f.Transfer(a, b, tt.Fill(src[:tt.Large], 1), got)
	f.Must(errors.Join(tt.Verify(got, tt.Large, 1), unix.Munmap(src), file.Close()))
	if status.Path != transport.PathMapped {
		t.Fatalf("the status is %+v", status)
	}
	unmapsSoon(f, "partial")
}
