package mpool_test

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/cgroup"
	"github.com/pinpool/pinpool/internal/cgroup/cgrouptest"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool"
)

// This keeps a child's function on the main thread.
func init() { runtime.LockOSThread() }

func TestMain(m *testing.M) { testenv.Main(m) }

// headless ends its main thread, as pthread_exit in a C program's main does, and then prints the result of an Alloc.
var headless = testenv.NewChild("headless", func(args []string) error {
	var size int
	if _, err := fmt.Sscan(args[0], &size); err != nil {
		return err
	}
	go func() {
		for stat := []byte(nil); !bytes.Contains(stat, []byte(") Z ")); time.Sleep(time.Millisecond) {
			stat, _ = os.ReadFile("/proc/self/stat")
		}
		p, err := mpool.New(mpool.Config{MaxBytes: 1 << 30})
		if err == nil {
			_, err = p.Alloc(size)
		}
		fmt.Print(err)
		os.Exit(0)
	}()
	_, _, errno := unix.Syscall(unix.SYS_EXIT, 0, 0, 0)
	return errno
})

func allocWithoutMainThread(t *testing.T, size int) string {
	out, err := headless.Command(t, testenv.Confinement{}, fmt.Sprint(size)).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return string(out)
}

func TestAllocAfterMainThreadHasEnded(t *testing.T) {
	if got := allocWithoutMainThread(t, mib); got != "<nil>" {
		t.Error(got)
	}
}

func TestCgroupIsSeenAfterMainThreadHasEnded(t *testing.T) {
	if cgrouptest.Rerun(t, cgroup.Memory, memoryLimit) {
		return
	}
	if got := allocWithoutMainThread(t, 2*memoryLimit); !strings.Contains(got, cgrouptest.Prefix) {
		t.Error(got)
	}
}
