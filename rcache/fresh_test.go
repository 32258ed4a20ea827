package rcache_test

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/rcache/rcachetest"
)

// A change makes memory, and a function that puts other pages behind it.
type change func(t *testing.T) (b []byte, replace func())

func ofAnonymous(replace func(t *testing.T, b []byte)) change {
	return func(t *testing.T) ([]byte, func()) {
		needWatcher(t)
		b := mapAnon(t, 2)
		return b, func() { replace(t, b) }
	}
}

func ofFile(replace func(t *testing.T, b []byte, fd int)) change {
	return func(t *testing.T) ([]byte, func()) {
		fd := newMemfd(t, 4)
		b := mapFile(t, fd, 2, rw, unix.MAP_SHARED)
		return b, func() { replace(t, b, fd) }
	}
}

func moveAway(t *testing.T, b []byte, flags int) {
	to := mapAnon(t, len(b)/page)
	_, err := unix.MremapPtr(pointer(b), uintptr(len(b)), pointer(to), uintptr(len(b)), unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED|flags)
	check(t, err)
	unmap(t, to)
}

func truncate(t *testing.T, fd int) {
	check(t, unix.Ftruncate(fd, 0))
	check(t, unix.Ftruncate(fd, int64(4*page)))
}

func remapToNewFile(t *testing.T, b []byte, offset int) {
	fd, err := unix.MemfdCreate("other", unix.MFD_CLOEXEC)
	check(t, err)
	defer unix.Close(fd)
	check(t, unix.Ftruncate(fd, int64(offset+len(b))))
	remap(t, b, rw, unix.MAP_SHARED, fd, offset)
}

var changes = map[string]change{
	"munmap":        ofAnonymous(func(t *testing.T, b []byte) { unmap(t, b); remap(t, b, rw, anon, -1, 0) }),
	"MAP_FIXED":     ofAnonymous(func(t *testing.T, b []byte) { remap(t, pages(b, 1, 2), rw, anon, -1, 0) }),
	"MADV_DONTNEED": ofAnonymous(func(t *testing.T, b []byte) { check(t, unix.Madvise(b, unix.MADV_DONTNEED)) }),
	"mremap":        ofAnonymous(func(t *testing.T, b []byte) { moveAway(t, b, 0); remap(t, b, rw, anon, -1, 0) }),
	"DONTUNMAP":     ofAnonymous(func(t *testing.T, b []byte) { moveAway(t, b, unix.MREMAP_DONTUNMAP) }),

	"truncate": ofFile(func(t *testing.T, _ []byte, fd int) { truncate(t, fd) }),
	"unmap and truncate": ofFile(func(t *testing.T, b []byte, fd int) {
		unmap(t, b)
		truncate(t, fd)
		remap(t, b, rw, unix.MAP_SHARED, fd, 0)
	}),
	"punch a hole": ofFile(func(t *testing.T, _ []byte, fd int) {
		check(t, unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, int64(page)))
	}),
	"MADV_REMOVE": ofFile(func(t *testing.T, b []byte, _ int) { check(t, unix.Madvise(b, unix.MADV_REMOVE)) }),
	"other offset": ofFile(func(t *testing.T, b []byte, fd int) {
		m, err := access.Query(rcache.RangeOf(b).Addr)
		check(t, err)
		remap(t, b, rw, unix.MAP_SHARED, fd, 2*page-int(m.Offset))
	}),
	"mixed, by another file": ofFile(func(t *testing.T, b []byte, _ int) { remapToNewFile(t, pages(b, 1, 2), page) }),
	"other file":             ofFile(func(t *testing.T, b []byte, _ int) { remapToNewFile(t, b, 0) }),
	"private copy":           ofFile(func(t *testing.T, b []byte, fd int) { remap(t, b, rw, unix.MAP_PRIVATE, fd, 0) }),

	"undeclare": func(t *testing.T) ([]byte, func()) {
		b := mapAnon(t, 2)
		undeclare := declare(t, b)
		return b, func() { undeclare(); remap(t, b, rw, anon, -1, 0); undeclare = declare(t, b) }
	},
	"Invalidate": func(t *testing.T) ([]byte, func()) {
		b := mapDeclared(t, 2)
		return b, func() { remap(t, b, rw, anon, -1, 0); rcache.Invalidate(rcache.RangeOf(b[len(b)-1:])) }
	},

	"mixed, anonymous part": func(t *testing.T) ([]byte, func()) {
		b, _ := mapMixed(t)
		return b, func() { remap(t, pages(b, 0, 1), rw, anon, -1, 0) }
	},
	"mixed, file part": func(t *testing.T) ([]byte, func()) {
		b, fd := mapMixed(t)
		return b, func() { truncate(t, fd) }
	},
}

// mapMixed returns an anonymous page, a declared one and one of a file.
func mapMixed(t *testing.T) (b []byte, fd int) {
	needWatcher(t)
	b, fd = mapAnon(t, 3), newMemfd(t, 4)
	remap(t, pages(b, 1, 2), rw, unix.MAP_SHARED|unix.MAP_ANON, -1, 0)
	declare(t, pages(b, 1, 2))
	remap(t, pages(b, 2, 3), rw, unix.MAP_SHARED, fd, 0)
	settle()
	return b, fd
}

func TestDeviceSeesCurrentPages(t *testing.T) {
	for name, change := range changes {
		t.Run(name, func(t *testing.T) {
			b, replace := change(t)
			p := newPinner(t, rcache.Config{})
			n := rounds(500)
			if strings.HasPrefix(name, "mixed") {
				needMixedBuffers(t, p)
			}
			if name == "munmap" || name == "MADV_DONTNEED" {
				n = rounds(10_000)
			}
			for round := range n {
				if !p.sees(b, byte(round%255+1)) {
					t.Fatalf("round %d: the device sees old pages", round)
				}
				replace()
			}
		})
	}
}

func needMixedBuffers(t *testing.T, p pinner) {
	b, _ := mapMixed(t)
	h, err := p.Acquire(b, access.ReadOnly)
	if h.Release(); errors.Is(err, unix.EINVAL) {
		t.Skip("this kernel takes no fixed buffer that spans files")
	}
	p.Trim()
}

func TestHeldEntryGoesStale(t *testing.T) {
	for name, change := range changes {
		t.Run(name, func(t *testing.T) {
			b, replace := change(t)
			first, fake := newDefault(t)
			second, _ := newDefault(t)
			h, idle := first.hold(b, access.ReadOnly), second.use(b, access.ReadOnly)
			old := h.Key()
			equal(t, "key of a second use", first.use(b, access.ReadOnly), old)
			equal(t, "stale before", h.Stale(), false)

			replace()
			equal(t, "stale after", h.Stale(), true)
			equal(t, "old key reused", first.use(b, access.ReadOnly) == old, false)
			equal(t, "old key reused in the other cache", second.use(b, access.ReadOnly) == idle, false)
			equal(t, "invalidations", first.Stats().Invalidations, 1)
			equal(t, "registered while held", registered(fake, old), true)
			h.Release()
			equal(t, "registered after Release", registered(fake, old), false)
		})
	}
}

func registered(fake *rcachetest.Registrar, key rcachetest.Key) bool {
	_, ok := fake.Lookup(key)
	return ok
}

func TestChangeDuringRegistration(t *testing.T) {
	for name, change := range changes {
		t.Run(name, func(t *testing.T) {
			b, replace := change(t)
			replace = sync.OnceFunc(replace)
			c, _ := newFake(t, rcachetest.Config{OnRegister: func(rcache.Region, access.Flags) error {
				replace()
				return nil
			}}, rcache.Config{})
			old := c.use(b, access.ReadOnly)
			equal(t, "key reused", c.use(b, access.ReadOnly) == old, false)
		})
	}
}

type admitter struct {
	*rcachetest.Registrar
	admit func(rcache.Region, rcache.Memory) error
}

func (a admitter) Admit(r rcache.Region, _ access.Flags, m rcache.Memory) error { return a.admit(r, m) }

func TestUndeclareDuringMiss(t *testing.T) {
	b := mapAnon(t, 1)
	undeclare := declare(t, b)
	c := newFixture(t, admitter{new(rcachetest.Registrar), func(rcache.Region, rcache.Memory) error {
		undeclare()
		return nil
	}}, rcache.Config{})
	old := c.use(b, access.ReadOnly)
	remap(t, b, rw, anon, -1, 0)
	equal(t, "key reused", c.use(b, access.ReadOnly) == old, false)
}

// The kernel frees the address before it sends the event.
func TestUnmapRacesWithMap(t *testing.T) {
	needWatcher(t)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	c, _ := newDefault(t)
	b := mapAnon(t, 1)
	deadline := time.Now().Add(2 * time.Second)
	for round := 0; round < 5000 && time.Now().Before(deadline); round++ {
		old := c.use(b, access.ReadOnly)
		var wg sync.WaitGroup
		wg.Go(func() { _ = unix.MunmapPtr(pointer(b), uintptr(page)) })
		for err := error(unix.EEXIST); err != nil; {
			_, err = unix.MmapPtr(-1, 0, pointer(b), uintptr(page), rw, anon|unix.MAP_FIXED_NOREPLACE)
		}
		var h handle
		hit := false
		if round%2 == 1 {
			h, hit = c.TryAcquire(b, access.ReadOnly)
		}
		if !hit {
			h = c.hold(b, access.ReadOnly)
		}
		wg.Wait()
		equal(t, "old key reused", h.Key() == old, false)
		equal(t, "new entry ended by the old event", h.Stale(), false)
		h.Release()
	}
}

func TestLostEventsEndAllWatchedEntries(t *testing.T) {
	needWatcher(t)
	c, _ := newDefault(t)
	b, declared := mapAnon(t, 2), mapDeclared(t, 1)
	old, kept := c.use(pages(b, 0, 1), access.ReadOnly), c.use(declared, access.ReadOnly)
	check(t, unix.Madvise(pages(b, 0, 1), unix.MADV_DONTNEED))
	for range 8200 { // more than the queue holds
		check(t, unix.Madvise(pages(b, 1, 2), unix.MADV_DONTNEED))
	}
	equal(t, "old key reused", c.use(pages(b, 0, 1), access.ReadOnly) == old, false)
	equal(t, "key of declared memory", c.use(declared, access.ReadOnly), kept)
}

// Two watched mappings become one when the hole between them is mapped and used.
func TestWatchOutlivesItsNeighbour(t *testing.T) {
	needWatcher(t)
	c, _ := newDefault(t)
	b := mapAnon(t, 3)
	unmap(t, pages(b, 1, 2))
	c.use(pages(b, 0, 1), access.ReadOnly)
	old := c.use(pages(b, 2, 3), access.ReadOnly)
	remap(t, pages(b, 1, 2), rw, anon, -1, 0)
	c.use(pages(b, 1, 2), access.ReadOnly)
	rcache.Invalidate(rcache.RangeOf(pages(b, 0, 2)))
	remap(t, b, rw, anon, -1, 0)
	equal(t, "old key reused", c.use(pages(b, 2, 3), access.ReadOnly) == old, false)
}

func TestNewMappingUnderAnOldWatch(t *testing.T) {
	needWatcher(t)
	c, _ := newDefault(t)
	b := mapAnon(t, 2)
	c.use(pages(b, 0, 1), access.ReadOnly)
	for last := rcachetest.Key(0); last < 4; {
		remap(t, pages(b, 1, 2), rw, anon, -1, 0)
		key := c.use(pages(b, 1, 2), access.ReadOnly)
		equal(t, "old key reused", key == last, false)
		last = key
	}
}

func TestSystemVIsNeverReused(t *testing.T) {
	c, fake := newDefault(t)
	b := mapAnon(t, 1)
	unmap(t, b)
	n := rounds(10_000)
	for range n {
		id, err := unix.SysvShmGet(unix.IPC_PRIVATE, page, 0o600)
		check(t, err)
		segment, err := unix.SysvShmAttach(id, rcache.RangeOf(b).Addr, 0)
		_, _ = unix.SysvShmCtl(id, unix.IPC_RMID, nil)
		check(t, err)
		equal(t, "registered after Release", registered(fake, c.use(segment, access.ReadWrite)), false)
		check(t, unix.SysvShmDetach(segment))
	}
	equal(t, "uncached uses", c.Stats().Uncached[rcache.ReasonSystemV], uint64(n))
}

func TestFreshAfterCollection(t *testing.T) {
	p := newPinner(t, rcache.Config{MaxHeapBytes: 16 << 20})
	for round := range rounds(30) {
		if !p.sees(make([]byte, 4<<20)[2<<20:][:page], byte(round+1)) {
			t.Fatalf("round %d: the device sees old pages", round)
		}
		debug.FreeOSMemory()
	}
	equal(t, "uncached uses", len(p.Stats().Uncached), 0)
}

func TestHandleKeepsItsOwnSlice(t *testing.T) {
	c, _ := newDefault(t)
	for {
		neighbour, b := make([]byte, 64), make([]byte, 64)
		key, h := c.use(neighbour, access.ReadOnly), c.hold(b, access.ReadOnly)
		alive := weak.Make(&b[0])
		runtime.GC()
		equal(t, "collected while held", alive.Value() == nil, false)
		samePage := h.Key() == key
		if h.Release(); samePage {
			return
		}
	}
}

func TestStackSlicesEscape(t *testing.T) {
	c, _ := newDefault(t)
	var local [64]byte
	c.use(local[:], access.ReadOnly)
	equal(t, "memory", c.Snapshot()[0].Memory, rcache.MemoryGoHeap)
	equal(t, "reason", c.Snapshot()[0].Uncached, 0)
}

// Disk file systems give a deleted file's inode number to the next new file.
func TestReusedInodeNumber(t *testing.T) {
	dir := t.TempDir()
	if disk := os.Getenv("GUEST_DISK"); disk != "" {
		dir = disk
	}
	c, _ := newDefault(t)
	b, path := mapAnon(t, 1), filepath.Join(dir, "rcache-inode")
	for last := rcachetest.Key(0); last < 10; {
		f, err := os.Create(path)
		check(t, err)
		check(t, f.Truncate(int64(page)))
		remap(t, b, ro, unix.MAP_SHARED, int(f.Fd()), 0)
		check(t, f.Close())
		settle()
		key := c.use(b, access.ReadOnly)
		equal(t, "old key reused", key == last, false)
		unmap(t, b)
		check(t, os.Remove(path))
		last = key
	}
}

func TestProtectionOfAFileIsChecked(t *testing.T) {
	c, _ := newDefault(t)
	b := mapShared(t, 1)
	c.use(b, access.ReadWrite)
	check(t, unix.Mprotect(b, ro))
	is(t, c.fails(b, access.ReadWrite), rcache.ErrRefused)
}

func TestDeviceAllocations(t *testing.T) {
	c, fake := newDefault(t)
	host := mapDeclared(t, 2)
	acquire := func(b []byte, device rcache.Device, id uint64) handle {
		r := rcache.Region{Range: rcache.RangeOf(b), Device: device, AllocationID: id}
		h, err := c.AcquireRegion(r, access.ReadWrite)
		check(t, err)
		t.Cleanup(h.Release)
		got, _ := fake.Lookup(h.Key())
		equal(t, "registered device and id", [2]uint64{uint64(got.Region.Device), got.Region.AllocationID}, [2]uint64{uint64(device), id})
		return h
	}
	old, again := acquire(host[10:], 1, 7), acquire(host[20:30], 1, 7)
	equal(t, "key of the same allocation", again.Key(), old.Key())
	equal(t, "range", old.Range(), rcache.RangeOf(host[10:]))
	acquire(host[10:], rcache.Host, 0)
	acquire(host[10:], 2, 8)
	equal(t, "stale through another device", old.Stale(), false)
	acquire(host[20:30], 1, 9)
	equal(t, "stale through another id", old.Stale(), true)
	unnamed := acquire(host, 1, 0)
	equal(t, "reason", unnamed.Uncached(), rcache.ReasonNoAllocation)
}

// Nothing calls the cache here, and the pages and the file must still be let go.
func TestDeadEntriesGoUnasked(t *testing.T) {
	var left atomic.Int32
	c, _ := newFake(t, rcachetest.Config{OnDeregister: func(rcachetest.Key) error { left.Add(-1); return nil }}, rcache.Config{})
	left.Store(2)
	private, shared := mapAnon(t, 1), mapShared(t, 1)
	c.use(private, access.ReadOnly)
	c.use(shared, access.ReadOnly)
	unmap(t, private)
	unmap(t, shared)
	eventually(t, func() bool { return left.Load() == 0 })
}

func TestManyDeadFilesGoAtOnce(t *testing.T) {
	const n = 200
	c, b, fd := newFixture(t, nothing{}, rcache.Config{}), mapAnon(t, n), newMemfd(t, n)
	remap(t, b, ro, unix.MAP_SHARED, fd, 0)
	settle()
	for i := range n {
		c.use(pages(b, i, i+1), access.ReadOnly)
	}
	unmap(t, b)
	c.Tidy()
	equal(t, "entries", c.Stats().Entries, 0)
}

func eventually(t *testing.T, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("still waiting after a minute")
		}
	}
}
