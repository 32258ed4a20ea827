package rcache_test

import (
	"runtime"
	"testing"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/rcache/rcachetest"
)

const crowd = 1000

// takesFewSteps lets the first misses pass all entries once.
func takesFewSteps[K any](t *testing.T, c fixture[K], miss func(i int)) {
	t.Helper()
	const warmUp, misses = 20, 50
	var before int
	for i := range warmUp + misses {
		if i == warmUp {
			before = c.EvictionSteps()
		}
		miss(i)
	}
	if steps := (c.EvictionSteps() - before) / misses; steps > 4 {
		t.Errorf("%d steps for each miss", steps)
	}
}

func (f fixture[K]) holdEachPage(b []byte, flags access.Flags) []rcache.Handle[K] {
	held := make([]rcache.Handle[K], len(b)/page)
	for i := range held {
		held[i] = f.hold(pages(b, i, i+1), flags)
		f.t.Cleanup(held[i].Release)
	}
	return held
}

func TestMissAmongHeldEntries(t *testing.T) {
	c, b := newFixture(t, nothing{}, rcache.Config{MaxEntries: crowd + 1}), mapDeclared(t, 100)
	c.holdEachPage(mapDeclared(t, crowd), 0)
	takesFewSteps(t, c, func(i int) { c.use(pages(b, i, i+1), 0) })
}

func TestRefusalInAFullCache(t *testing.T) {
	c := newFixture(t, nothing{}, rcache.Config{MaxBytes: int64(crowd * page)})
	for _, h := range c.holdEachPage(mapDeclared(t, crowd), 0)[1:] {
		h.Release()
	}
	b := mapDeclared(t, crowd)
	takesFewSteps(t, c, func(int) { is(t, c.fails(b, 0), rcache.ErrExhausted) })
}

func TestEvictingGoObjectsAmongOtherEntries(t *testing.T) {
	const size = 64 << 10
	c := newFixture(t, nothing{}, rcache.Config{MaxHeapBytes: 2 * size})
	for _, h := range c.holdEachPage(mapDeclared(t, crowd), 0) {
		h.Release()
	}
	takesFewSteps(t, c, func(int) { c.use(make([]byte, size), 0) })
	equal(t, "entries", c.Stats().Entries, crowd+2)
}

func TestGoObjectThatCannotFit(t *testing.T) {
	const limit = 32 << 20
	c := newFixture(t, nothing{}, rcache.Config{MaxHeapBytes: limit})
	held := c.hold(make([]byte, limit/2), 0)
	defer held.Release()
	for range crowd {
		c.use(make([]byte, 8<<10), 0)
	}
	b := make([]byte, limit-1<<20)
	takesFewSteps(t, c, func(int) { c.use(b, 0) })
	equal(t, "evictions", c.Stats().Evictions, 0)
}

func TestMissPassesNoEntryThatCannotServeIt(t *testing.T) {
	c, b := newFixture(t, nothing{}, rcache.Config{NoRemoteReuse: true}), mapDeclared(t, 1)
	for range crowd / 10 {
		c.holdEachPage(b, access.ReadOnly)
		rcache.Invalidate(rcache.RangeOf(b))
	}
	for range crowd {
		c.holdEachPage(b, access.RemoteRead)
	}
	equal(t, "candidates", c.Candidates(rcache.RangeOf(b)), 0)
}

func TestReleaseMakesAPassedEntryEvictable(t *testing.T) {
	c, fake := newFake(t, rcachetest.Config{}, rcache.Config{MaxEntries: 1})
	b, other := mapDeclared(t, 1), mapDeclared(t, 1)
	held := []handle{c.hold(b, 0), c.hold(b, 0)} // one from a miss and one from a hit
	key := held[0].Key()
	for i := range held {
		is(t, c.fails(other, 0), rcache.ErrExhausted)
		equal(t, "key of a hit meanwhile", c.use(b, 0), key)
		is(t, c.fails(other, 0), rcache.ErrExhausted)
		held[i].Release()
	}
	c.use(other, 0)
	equal(t, "still registered", registered(fake, key), false)
}

// No release may slip between an eviction that finds an entry held and the entry's parking.
func TestNoEntryStaysParked(t *testing.T) {
	c, b := newFixture(t, nothing{}, rcache.Config{}), mapDeclared(t, 1)
	for range rounds(20_000) {
		c.use(b, 0)
		h, released := c.hold(b, 0), make(chan struct{})
		go func() { h.Release(); close(released) }()
		for trimming := true; trimming; c.Trim() {
			select {
			case <-released:
				trimming = false
			default:
				runtime.Gosched()
			}
		}
		equal(t, "entries", c.Stats().Entries, 0)
	}
}

func TestOldestGoesFirstWhateverItsKind(t *testing.T) {
	c, fake := newFake(t, rcachetest.Config{}, rcache.Config{MaxEntries: 4})
	var keys []rcachetest.Key
	for _, b := range [][]byte{mapShared(t, 1), make([]byte, 1<<16), mapDeclared(t, 1), mapShared(t, 1)} {
		keys = append(keys, c.use(b, 0))
	}
	for _, key := range keys {
		equal(t, "registered before its turn", registered(fake, key), true)
		c.use(mapDeclared(t, 1), 0)
		equal(t, "registered after its turn", registered(fake, key), false)
	}
}
