package rcache_test

import (
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/rcache/rcachetest"
)

func TestUnmappedTellsAGoneBufferFromAStaleOne(t *testing.T) {
	needWatcher(t)
	discard := func(t *testing.T, b []byte) { check(t, unix.Madvise(b, unix.MADV_DONTNEED)) }
	replace := func(t *testing.T, b []byte) { remap(t, b, rw, anon, -1, 0) }
	mixed := func(t testing.TB, n int) []byte {
		b := mapAnon(t, n)
		remap(t, pages(b, 1, n), rw, unix.MAP_SHARED, newMemfd(t, n), 0)
		settle()
		return b
	}
	for _, tc := range []struct {
		name     string
		memory   func(testing.TB, int) []byte
		change   func(t *testing.T, buf, neighbour []byte)
		unmapped bool
	}{
		{"discarded", mapAnon, func(t *testing.T, buf, _ []byte) { discard(t, buf) }, false},
		{"neighbour unmapped", mapAnon, func(t *testing.T, _, neighbour []byte) { unmap(t, neighbour) }, false},
		{"unmapped", mapAnon, func(t *testing.T, buf, _ []byte) { unmap(t, buf) }, true},
		{"last page replaced", mapAnon, func(t *testing.T, buf, _ []byte) { replace(t, pages(buf, 1, 2)) }, true},
		{"replaced when already stale", mapAnon, func(t *testing.T, buf, neighbour []byte) {
			replace(t, neighbour)
			replace(t, buf)
		}, true},
		{"replaced before a flood of discards", mapAnon, func(t *testing.T, buf, neighbour []byte) {
			replace(t, buf)
			for range rounds(20_000) {
				discard(t, neighbour)
			}
		}, true},
		{"file made read-only", mapShared, func(t *testing.T, buf, _ []byte) { check(t, unix.Mprotect(buf, unix.PROT_READ)) }, false},
		{"file's neighbour replaced", mapShared, func(t *testing.T, _, neighbour []byte) { replace(t, neighbour) }, false},
		{"file replaced", mapShared, func(t *testing.T, buf, _ []byte) { remap(t, buf, rw, unix.MAP_SHARED, newMemfd(t, 2), 0) }, true},
		{"mixed, neighbour replaced", mixed, func(t *testing.T, _, neighbour []byte) { replace(t, neighbour) }, false},
		{"mixed, anonymous part replaced", mixed, func(t *testing.T, buf, _ []byte) { replace(t, pages(buf, 0, 1)) }, true},
		{"mixed, file part replaced", mixed, func(t *testing.T, buf, _ []byte) { replace(t, pages(buf, 1, 2)) }, true},
	} {
		t.Run(tc.name, func(t *testing.T) {
			c, _ := newDefault(t)
			both := tc.memory(t, 4)
			buf := pages(both, 0, 2)
			h := c.hold(both, access.ReadOnly)
			defer h.Release()
			equal(t, "Unmapped beforehand", h.Unmapped(buf), false)
			tc.change(t, buf, pages(both, 2, 4))
			equal(t, "Stale", h.Stale(), true)
			equal(t, "Unmapped", h.Unmapped(buf), tc.unmapped)
		})
	}
}

func TestUndeclaredMemoryCountsAsUnmapped(t *testing.T) {
	c, _ := newDefault(t)
	b := mapAnon(t, 1)
	undeclare := declare(t, b)
	h := c.hold(b, access.ReadOnly)
	equal(t, "Unmapped while declared", h.Unmapped(b), false)
	undeclare()
	equal(t, "Unmapped after undeclare", h.Unmapped(b), true)
	h.Release()
	equal(t, "Unmapped of an empty handle", h.Unmapped(b), false)
}

func TestTryAcquireServesOnlyFreshHits(t *testing.T) {
	needWatcher(t)
	c, _ := newDefault(t)
	b := mapAnon(t, 1)
	hits := func(flags access.Flags) bool {
		h, ok := c.TryAcquire(b, flags)
		h.Release()
		return ok
	}
	equal(t, "a hit in an empty cache", hits(access.ReadOnly), false)
	c.use(b, access.ReadOnly)
	equal(t, "a hit after Acquire", hits(access.ReadOnly), true)
	equal(t, "a hit with more rights", hits(access.ReadWrite), false)
	remap(t, b, rw, anon, -1, 0)
	equal(t, "a hit after the pages changed", hits(access.ReadOnly), false)
	equal(t, "misses", c.Stats().Misses, 1)
}

func TestTryAcquireNeverCallsARegistrar(t *testing.T) {
	needWatcher(t)
	for name, memory := range map[string]func(testing.TB, int) []byte{"watched": mapAnon, "file": mapShared} {
		t.Run(name, func(t *testing.T) {
			r := &exiting{Registrar: rcachetest.New(rcachetest.Config{})}
			c, b := newFixture(t, r, rcache.Config{}), memory(t, 1)
			old := c.use(b, access.ReadOnly)
			remap(t, b, rw, anon, -1, 0)

			r.inDeregister.Store(1)
			var hit bool
			called := exits(t, func() { _, hit = c.TryAcquire(b, access.ReadOnly) })
			r.inDeregister.Store(0)
			equal(t, "called Deregister", called, false)
			equal(t, "hit", hit, false)
			equal(t, "old key reused", c.use(b, access.ReadOnly) == old, false)
		})
	}
}

func TestHolesOfAHeldEntryJoin(t *testing.T) {
	needWatcher(t)
	const n = 64
	c, _ := newDefault(t)
	b := mapAnon(t, n)
	h := c.hold(b, access.ReadOnly)
	var replaced [n]bool
	for _, i := range rand.New(rand.NewPCG(1, 2)).Perm(n) {
		remap(t, pages(b, i, i+1), rw, anon, -1, 0)
		replaced[i] = true
		for j, want := range replaced {
			equal(t, "Unmapped", h.Unmapped(pages(b, j, j+1)), want)
		}
	}
	equal(t, "holes", c.Holes(), 1)
	h.Release()
	equal(t, "holes after Release", c.Holes(), 0)
}
