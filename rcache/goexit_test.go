package rcache_test

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/rcache/rcachetest"
)

// exits runs f on a goroutine of its own, and reports whether that ended before f returned.
func exits(t *testing.T, f func()) bool {
	t.Helper()
	exited := make(chan bool, 1)
	go func() {
		early := true
		defer func() { exited <- early }()
		f()
		early = false
	}()
	select {
	case early := <-exited:
		return early
	case <-time.After(20 * time.Second):
		panic(t.Name() + " hangs") // the cleanups would too
	}
}

// exiting ends the goroutine in its next calls, as t.Fatal does.
type exiting struct {
	*rcachetest.Registrar
	inRegister, inDeregister atomic.Int32 // how many of them
}

func (x *exiting) Register(r rcache.Region, flags access.Flags) (rcachetest.Key, error) {
	if x.inRegister.Add(-1) >= 0 {
		runtime.Goexit()
	}
	return x.Registrar.Register(r, flags)
}

func (x *exiting) Deregister(key rcachetest.Key) error {
	err := x.Registrar.Deregister(key)
	if x.inDeregister.Add(-1) >= 0 {
		runtime.Goexit()
	}
	return err
}

// A scene is a cache with two idle entries, of pages 0 to 1 and 2 to 3 of b.
type scene struct {
	fixture[rcachetest.Key]
	b         []byte
	undeclare func()
}

func onDevice(b []byte, id uint64) rcache.Region {
	return rcache.Region{Range: rcache.RangeOf(b), Device: 1, AllocationID: id}
}

// deregistering has each way into Deregister.
var deregistering = map[string]struct {
	device rcachetest.Config
	cfg    rcache.Config
	call   func(s scene)
}{
	"Trim":       {call: func(s scene) { s.Trim() }},
	"Close":      {call: func(s scene) { _ = s.Close() }},
	"Invalidate": {call: func(s scene) { rcache.Invalidate(rcache.RangeOf(s.b)) }},
	"undeclare":  {call: func(s scene) { s.undeclare() }},
	"Release":    {cfg: rcache.Config{NoRemoteReuse: true}, call: func(s scene) { s.use(s.b, access.RemoteRead) }},
	"merging":    {call: func(s scene) { s.use(pages(s.b, 1, 3), 0) }},
	"full cache": {cfg: rcache.Config{MaxEntries: 2}, call: func(s scene) { s.use(mapAnon(s.t, 1), 0) }},
	"full registrar": {
		device: rcachetest.Config{MaxBytes: int64(4 * page)},
		call:   func(s scene) { s.use(pages(s.b, 4, 8), 0) },
	},
	"overlap": {device: rcachetest.Config{NoOverlap: true}, call: func(s scene) { s.use(s.b, 0) }},
	"another allocation": {call: func(s scene) {
		for id := range uint64(2) {
			h, _ := s.AcquireRegion(onDevice(s.b, id+1), 0)
			h.Release()
		}
	}},
	"Declare": {call: func(s scene) {
		b := mapShared(s.t, 1)
		s.use(b, 0)
		declare(s.t, b)
	}},
	"unmapped file": {call: func(s scene) {
		b := mapShared(s.t, 1)
		s.use(b, 0)
		remap(s.t, b, rw, anon, -1, 0)
		s.use(b, 0)
	}},
	"unmapped memory": {call: func(s scene) {
		b := mapAnon(s.t, 1)
		s.use(b, 0)
		remap(s.t, b, rw, anon, -1, 0)
		s.use(b, 0)
	}},
}

func TestGoexitInDeregister(t *testing.T) {
	for name, tc := range deregistering {
		for _, times := range []int32{1, 100} {
			t.Run(fmt.Sprint(name, "/", times), func(t *testing.T) {
				x := &exiting{Registrar: rcachetest.New(tc.device)}
				s := scene{fixture: newFixture(t, x, tc.cfg), b: mapAnon(t, 8)}
				s.undeclare = declare(t, s.b)
				s.use(pages(s.b, 0, 2), 0)
				s.use(pages(s.b, 2, 4), 0)

				x.inDeregister.Store(times)
				equal(t, "the goroutine ended", exits(t, func() { tc.call(s) }), true)
				failures := times - max(x.inDeregister.Swap(0), 0)
				var acquired, closed error
				exits(t, func() {
					var h handle
					h, acquired = s.Acquire(pages(s.b, 0, 2), 0)
					h.Release()
					closed = s.Close()
				})
				if name != "Close" {
					check(t, acquired)
					equal(t, fmt.Sprint("Close gives the exit and nothing else: ", closed), closed != nil && !errors.Is(closed, rcache.ErrInUse), true)
				}
				equal(t, "errors", s.Stats().DeregisterErrors, uint64(failures))
				equal(t, "entries", s.Stats().Entries, 0)
				check(t, x.Verify())
			})
		}
	}
}

func TestGoexitInOneCacheLeavesNoOtherStale(t *testing.T) {
	b := mapDeclared(t, 1)
	var registrars [2]exiting
	var caches []fixture[rcachetest.Key]
	for i := range registrars {
		registrars[i].Registrar = new(rcachetest.Registrar)
		caches = append(caches, newFixture(t, &registrars[i], rcache.Config{}))
		caches[i].use(b, 0)
		registrars[i].inDeregister.Store(1)
	}
	exits(t, func() { rcache.Invalidate(rcache.RangeOf(b)) })
	for i, c := range caches {
		check(t, registrars[i].Verify())
		equal(t, "Close gives the exit", c.Close() != nil, true)
	}
}

func TestGoexitInRegister(t *testing.T) {
	x := &exiting{Registrar: new(rcachetest.Registrar)}
	c, b := newFixture(t, x, rcache.Config{}), mapAnon(t, 1)
	x.inRegister.Store(1)
	equal(t, "the goroutine ended", exits(t, func() { c.use(b, 0) }), true)
	equal(t, "still watched", isWatched(t, b), false)
	exits(t, func() { c.use(b, 0) })
	check(t, c.Close())
	check(t, x.Verify())
}
