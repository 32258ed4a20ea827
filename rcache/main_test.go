package rcache_test

import (
	"bytes"
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/rcache"
)

const endMainThread = "PINPOOL_TEST_END_MAIN_THREAD"

func init() {
	if os.Getenv(endMainThread) != "" {
		runtime.LockOSThread() // keeps TestMain on the main thread
	}
}

func TestMain(m *testing.M) {
	if os.Getenv(endMainThread) == "" {
		m.Run()
		return
	}
	go func() {
		for status := []byte(nil); !bytes.Contains(status, []byte("zombie")); time.Sleep(time.Millisecond) {
			status, _ = os.ReadFile("/proc/self/status")
		}
		os.Exit(m.Run())
	}()
	_, _, _ = unix.Syscall(unix.SYS_EXIT, 0, 0, 0) // as pthread_exit does
}

func TestAfterTheMainThreadHasEnded(t *testing.T) {
	for name, confinement := range map[string]testenv.Confinement{
		"plain": {}, "confined": {NoProcmapQuery: true, Unprivileged: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv(endMainThread, "1")
			if testenv.Rerun(t, confinement) {
				return
			}
			pool, err := mpool.New(mpool.Config{})
			check(t, err)
			defer pool.Close()
			buf, err := pool.Alloc(page)
			check(t, err)
			defer buf.Free()

			c, _ := newDefault(t)
			c.use(mapAnon(t, 1), access.ReadWrite)
			for _, b := range [][]byte{buf.Bytes(), mapShared(t, 1), mapReadOnly(t, diskFile(t), unix.MAP_SHARED)} {
				equal(t, "key of a second use", c.use(b, 0), c.use(b, 0))
			}
			m, err := access.Query(rcache.RangeOf(mapReadOnly(t, diskFile(t), unix.MAP_SHARED)).Addr)
			check(t, err)
			equal(t, "knows the file system", m.Filesystem != "", true)
		})
	}
}
