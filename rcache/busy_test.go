package rcache_test

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/procmap"
	"github.com/pinpool/pinpool/internal/testenv"
)

// closeUserfaultfd leaves a watcher that can never tell, as a busy one cannot for a moment.
func closeUserfaultfd(t *testing.T) {
	fds, err := procmap.Descriptors()
	check(t, err)
	for _, fd := range fds {
		if name, _ := os.Readlink(procmap.Descriptor(fd)); name == "anon_inode:[userfaultfd]" {
			check(t, unix.Close(fd))
			return
		}
	}
	t.Fatal("the process has no userfaultfd")
}

func TestHandleIsStaleWhenTheWatcherCannotTell(t *testing.T) {
	if needWatcher(t); testenv.Rerun(t, testenv.Confinement{}) {
		return
	}
	c, _ := newDefault(t)
	private, mixed, fd := mapAnon(t, 1), mapAnon(t, 2), newMemfd(t, 1)
	remap(t, pages(mixed, 1, 2), rw, unix.MAP_SHARED, fd, 0)
	settle()
	ofPrivate, ofMixed := c.hold(private, access.ReadOnly), c.hold(mixed, access.ReadOnly)
	defer ofPrivate.Release()
	defer ofMixed.Release()

	closeUserfaultfd(t)
	check(t, unix.Ftruncate(fd, 0))
	equal(t, "Stale over a truncated file", ofMixed.Stale(), true)
	remap(t, private, rw, anon, -1, 0)
	equal(t, "Stale over new pages", ofPrivate.Stale(), true)
	h, hit := c.TryAcquire(private, access.ReadOnly)
	h.Release()
	equal(t, "TryAcquire hit", hit, false)
	equal(t, "old key reused", c.use(private, access.ReadOnly) == ofPrivate.Key(), false)
}
