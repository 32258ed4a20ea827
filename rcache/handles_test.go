package rcache_test

import (
	"math"
	"math/rand/v2"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/rcache/rcachetest"
)

type handles = rcache.Handles[rcachetest.Key]

// everyOtherPage returns the even pages of each buffer, in a random order.
func everyOtherPage(buffers ...[]byte) (parts [][]byte) {
	for _, b := range buffers {
		for i := 0; i < len(b)/page; i += 2 {
			parts = append(parts, pages(b, i, i+1))
		}
	}
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(parts), func(i, j int) { parts[i], parts[j] = parts[j], parts[i] })
	return parts
}

// holdAll checks that each part has a live key that covers it with the rights.
func holdAll(c fixture[rcachetest.Key], fake *rcachetest.Registrar, parts [][]byte, flags access.Flags, maxGap int) *handles {
	c.t.Helper()
	h := new(handles)
	c.t.Cleanup(h.Release)
	check(c.t, c.AcquireAll(h, parts, flags, maxGap))
	for i, b := range parts {
		r, live := fake.Lookup(h.Key(i))
		if len(b) > 0 && (!live || !r.Region.Contains(rcache.RangeOf(b)) || !r.Flags.Satisfies(flags)) || len(b) == 0 && h.Index(i) != -1 {
			c.t.Fatalf("part %d, %v, has the registration %+v", i, rcache.RangeOf(b), r)
		}
	}
	return h
}

func TestAcquireAllRegistersOnceForEachMapping(t *testing.T) {
	needWatcher(t)
	c, fake := newDefault(t)
	parts := append(everyOtherPage(mapAnon(t, 64), mapDeclared(t, 64), mapShared(t, 64), make([]byte, 64*page)), nil)
	for range 3 {
		h := holdAll(c, fake, parts, access.RemoteRead, page)
		equal(t, "registrations held", len(h.All()), 4)
		equal(t, "stale", h.Stale(), false)
		h.Release()
	}
	equal(t, "registrations made", fake.Registrations(), 4)
	equal(t, "hits", c.Stats().Hits, 2*4)
}

func TestAcquireAllGivesNoRightsToGapsUnasked(t *testing.T) {
	c, fake := newDefault(t)
	b := mapDeclared(t, 4)
	holdAll(c, fake, [][]byte{b[300:400], b[100:200], b[150:250], b[250:260], pages(b, 2, 3)}, access.RemoteWrite, 0)
	var total uintptr
	for _, r := range fake.Live() {
		total += r.Region.Len
	}
	equal(t, "registrations", len(fake.Live()), 3)
	equal(t, "bytes that a peer can write", int(total), 160+100+page)
}

func TestAcquireAllLeavesOutGapsThatDoNotFit(t *testing.T) {
	c, fake := newFake(t, rcachetest.Config{}, rcache.Config{MaxBytes: int64(17 * page)})
	parts := everyOtherPage(mapDeclared(t, 16), mapDeclared(t, 16))
	equal(t, "registrations", len(holdAll(c, fake, parts, access.RemoteRead, math.MaxInt).All()), 16)
}

func TestAcquireAllTakesAllOrNothing(t *testing.T) {
	c, _ := newFake(t, rcachetest.Config{}, rcache.Config{MaxEntries: 8})
	good, gone, readOnly := mapDeclared(t, 32), mapAnon(t, 1), mapAnon(t, 1)
	unmap(t, gone)
	check(t, unix.Mprotect(readOnly, ro))
	c.use(pages(good, 0, 1), access.ReadWrite)
	var h handles
	for want, parts := range map[error][][]byte{
		access.ErrUnmapped:  {pages(good, 0, 1), pages(good, 2, 3), gone},
		rcache.ErrRefused:   {pages(good, 0, 1), readOnly, pages(good, 4, 5)},
		rcache.ErrExhausted: everyOtherPage(good),
	} {
		is(t, c.AcquireAll(&h, parts, access.ReadWrite, 0), want)
		equal(t, "handles", len(h.All()), 0)
		for _, e := range c.Snapshot() {
			equal(t, "held", e.Held, false)
		}
	}
	is(t, c.AcquireAll(&h, nil, access.ReadWrite, -1), rcache.ErrInvalid)
	is(t, c.AcquireAll(&h, [][]byte{good}, 1<<20, 0), rcache.ErrInvalid)
}

func TestAcquireAllNeverHitsWhatHasChanged(t *testing.T) {
	needWatcher(t)
	fd := newMemfd(t, 8)
	private, shared, declared := mapAnon(t, 8), mapFile(t, fd, 8, rw, unix.MAP_SHARED), mapAnon(t, 8)
	undeclare := declare(t, declared)
	c, fake := newDefault(t)
	parts := [][]byte{pages(private, 0, 1), pages(private, 4, 5), pages(shared, 0, 1), pages(shared, 4, 5), pages(declared, 4, 5)}
	for _, change := range []struct {
		part int
		make func()
	}{
		{1, func() { remap(t, parts[1], rw, anon, -1, 0) }},
		{0, func() { check(t, unix.Madvise(parts[0], unix.MADV_DONTNEED)) }},
		{2, func() {
			check(t, unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, int64(page)))
		}},
		{3, func() { remap(t, parts[3], rw, unix.MAP_SHARED, fd, 0) }},
		{4, undeclare},
	} {
		settle()
		before := holdAll(c, fake, parts, access.ReadOnly, 0)
		equal(t, "stale", before.Stale(), false)
		change.make()
		equal(t, "stale", before.Stale(), true)
		after := holdAll(c, fake, parts, access.ReadOnly, 0)
		equal(t, "the key is the old one", after.Key(change.part) == before.Key(change.part), false)
		before.Release()
		after.Release()
	}
}

func TestAcquireAllChecksAnIdleEntry(t *testing.T) {
	needWatcher(t)
	c, fake := newDefault(t)
	for _, b := range [][]byte{mapAnon(t, 8), mapShared(t, 8)} {
		parts := [][]byte{pages(b, 0, 1), pages(b, 4, 5)}
		h := holdAll(c, fake, parts, access.ReadOnly, 0)
		kept, lost := h.Key(0), h.Key(1)
		h.Release()
		remap(t, pages(b, 2, 3), rw, anon, -1, 0)
		h = holdAll(c, fake, parts, access.ReadOnly, 0)
		equal(t, "keys after a change between the parts", [2]rcachetest.Key{h.Key(0), h.Key(1)}, [2]rcachetest.Key{kept, lost})
		h.Release()
		remap(t, parts[1], rw, anon, -1, 0)
		h = holdAll(c, fake, parts, access.ReadOnly, 0)
		equal(t, "the key of the other part", h.Key(0), kept)
		equal(t, "the key of the new pages is the old one", h.Key(1) == lost, false)
	}
}

func TestAcquireAllAllocatesNothingWhenItHits(t *testing.T) {
	c, fake := newDefault(t)
	parts := everyOtherPage(mapDeclared(t, 64), make([]byte, 64*page))
	h := holdAll(c, fake, parts, access.ReadOnly, page)
	equal(t, "allocations", testing.AllocsPerRun(100, func() { check(t, c.AcquireAll(h, parts, access.ReadOnly, page)) }), 0)
}

func TestHandlesKeepEveryPartAlive(t *testing.T) {
	c, _ := newDefault(t)
	parts, collected := make([][]byte, 1000), make(chan int, 1000)
	for i := range parts {
		parts[i] = make([]byte, 64)
		runtime.AddCleanup(&parts[i][0], func(i int) { collected <- i }, i)
	}
	var h handles
	defer h.Release()
	for range 2 { // the second time, most hit an entry that pins a neighbour
		check(t, c.AcquireAll(&h, parts, access.ReadOnly, page))
	}
	last := new([64]byte)
	runtime.AddCleanup(last, func(i int) { collected <- i }, -1)
	clear(parts)
	runtime.GC()
	equal(t, "the first object that is collected", <-collected, -1)
	runtime.GC()
	equal(t, "others", len(collected), 0)
}
