package alloc

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

const prefillUnit = 1 << 20

// newPrefillable returns an allocator of n chunks of prefillUnit, which must have leaked none when the test ends.
func newPrefillable(t *testing.T, f *fakeSource, n int64) *Allocator[uintptr] {
	a := newFake(t, f, Config{MaxBytes: n * prefillUnit, ChunkSize: prefillUnit})
	t.Cleanup(func() {
		if err := a.Close(); err != nil || f.held != 0 || a.heap.committed() != 0 {
			t.Errorf("Close: %v; the source is owed %d bytes, and %d are committed", err, f.held, a.heap.committed())
		}
	})
	return a
}

func mustPrefill(t *testing.T, a *Allocator[uintptr], n int64, cfg PrefillConfig) {
	t.Helper()
	if err := a.Prefill(t.Context(), n*prefillUnit, cfg); err != nil {
		t.Fatal(err)
	}
}

func wantChunks(t *testing.T, a *Allocator[uintptr], prefilled, reserved int64) {
	t.Helper()
	if s := a.Stats(); s.PrefilledBytes != prefilled*prefillUnit || s.ReservedBytes != reserved*prefillUnit {
		t.Fatalf("want %d MiB prefilled of %d: %+v", prefilled, reserved, s)
	}
}

// A turnstile is a Register that lets one chunk through for each token.
type turnstile struct {
	tokens        chan struct{}
	waiting, held atomic.Int32
}

func newTurnstile() *turnstile { return &turnstile{tokens: make(chan struct{})} }

func (g *turnstile) register([]byte) (func(), error) {
	g.waiting.Add(1)
	<-g.tokens
	g.held.Add(1)
	return func() { g.held.Add(-1) }, nil
}

// startPrefill returns when all the threads wait at g.
func startPrefill(ctx context.Context, a *Allocator[uintptr], n int64, threads int, g *turnstile) <-chan error {
	result := make(chan error, 1)
	go func() { result <- a.Prefill(ctx, n*prefillUnit, PrefillConfig{Threads: threads, Register: g.register}) }()
	synctest.Wait()
	return result
}

func TestPrefillServesAllocsAndOutlastsTrim(t *testing.T) {
	f := new(fakeSource)
	a := newPrefillable(t, f, 16)
	var progress []int64
	mustPrefill(t, a, 8, PrefillConfig{Threads: 3, Progress: func(done, total int64) { progress = append(progress, done*8/total) }})
	if !slices.IsSorted(progress) || progress[len(progress)-1] != 8 {
		t.Errorf("progress: %v", progress)
	}
	var blocks []Block[uintptr]
	for range 9 {
		blocks = append(blocks, mustAlloc(t, a, prefillUnit))
	}
	for _, b := range blocks {
		b.Free()
	}
	if released, err := a.Trim(); f.made != 9 || released != prefillUnit || err != nil {
		t.Errorf("%d chunks were made, and Trim gave %d, %v", f.made, released, err)
	}
	for _, n := range []int64{8, 3, 0} {
		mustPrefill(t, a, n, PrefillConfig{})
		_, _ = a.Trim()
		wantChunks(t, a, n, n)
	}
}

func TestPrefillRegistersChunksThatExist(t *testing.T) {
	a, g := newPrefillable(t, new(fakeSource), 4), newTurnstile()
	close(g.tokens)
	b := mustAlloc(t, a, prefillUnit)
	for range 2 {
		mustPrefill(t, a, 4, PrefillConfig{Register: g.register})
		if wantChunks(t, a, 4, 4); g.held.Load() != 4 {
			t.Errorf("%d registrations are held", g.held.Load())
		}
	}
	b.Free()
	if err := a.Close(); err != nil || g.held.Load() != 0 {
		t.Errorf("Close: %v, and %d registrations are held", err, g.held.Load())
	}
}

func TestPrefillChunkSizes(t *testing.T) {
	for _, c := range []struct {
		cfg    Config
		size   int64
		chunks int
	}{
		{Config{MaxBytes: 16 << 30}, 16 << 30, 64},
		{Config{MaxBytes: 100 << 30}, 100 << 30, 100},
		{Config{}, 100 << 20, 2},
		{Config{}, 1, 1},
		{Config{MaxChunk: 32 << 20}, 1 << 30, 32},
		{Config{MaxBytes: 5<<20 + 1, Granule: 2 << 20, ChunkSize: 1}, 5<<20 + 1, 3},
	} {
		a := newFake(t, new(fakeSource), c.cfg)
		err := a.Prefill(t.Context(), c.size, PrefillConfig{})
		if s := a.Stats(); err != nil || s.Chunks != c.chunks || s.PrefilledBytes < c.size || s.ReservedBytes > s.MaxBytes {
			t.Errorf("%+v: %v, %+v", c, err, s)
		}
	}
}

func TestPrefillRefusesAtOnce(t *testing.T) {
	f := new(fakeSource)
	a := newPrefillable(t, f, 4)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for want, err := range map[string]error{
		"raise MaxBytes": a.Prefill(t.Context(), 4*prefillUnit+1, PrefillConfig{}),
		"negative":       a.Prefill(t.Context(), -1, PrefillConfig{}),
		"Threads":        a.Prefill(t.Context(), 1, PrefillConfig{Threads: -1}),
		"canceled":       a.Prefill(ended, 1, PrefillConfig{}),
		"closed":         errors.Join(a.Close(), a.Prefill(t.Context(), 1, PrefillConfig{})),
	} {
		if err == nil || !strings.Contains(err.Error(), want) || f.made != 0 {
			t.Errorf("got %v and %d chunks, want %q and none", err, f.made, want)
		}
	}
}

func TestPoolWorksDuringPrefill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, g := newPrefillable(t, new(fakeSource), 8), newTurnstile()
		result := startPrefill(t.Context(), a, 8, 4, g)
		if g.waiting.Load() != 4 {
			t.Errorf("%d threads work at once", g.waiting.Load())
		}
		mustAlloc(t, a, prefillUnit).Free()
		if released, err := a.Trim(); released != prefillUnit || err != nil {
			t.Errorf("Trim: %d, %v", released, err)
		}
		defer mustAlloc(t, a, 2*prefillUnit).Free()
		close(g.tokens)
		if err := <-result; err != nil || g.held.Load() != 7 {
			t.Errorf("%v, and %d chunks are registered", err, g.held.Load())
		}
		wantChunks(t, a, 8, 8)
	})
}

func TestAllocWaitsForTheChunkThatHasItsRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, g := newPrefillable(t, new(fakeSource), 2), newTurnstile()
		result, allocated := startPrefill(t.Context(), a, 2, 2, g), make(chan error)
		go func() {
			b, err := a.Alloc(prefillUnit)
			b.Free()
			allocated <- err
		}()
		synctest.Wait()
		close(g.tokens)
		if err := errors.Join(<-allocated, <-result); err != nil {
			t.Error(err)
		}
	})
}

func TestTrimLeavesAChunkThatIsBeingRegistered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, g := newPrefillable(t, new(fakeSource), 1), newTurnstile()
		mustAlloc(t, a, prefillUnit).Free()
		result := startPrefill(t.Context(), a, 1, 1, g)
		released, err := a.Trim()
		close(g.tokens)
		if err := errors.Join(err, <-result); err != nil || released != 0 {
			t.Errorf("%v, and Trim released %d", err, released)
		}
	})
}

func TestStoppedPrefillGoesOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, g := new(fakeSource), newTurnstile()
		a := newPrefillable(t, f, 8)
		ctx, cancel := context.WithCancel(t.Context())
		result := startPrefill(ctx, a, 8, 2, g)
		cancel()
		close(g.tokens)
		if err := <-result; !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
		wantChunks(t, a, 2, 2)
		if mustPrefill(t, a, 8, PrefillConfig{}); f.made != 8 {
			t.Errorf("%d chunks were made", f.made)
		}
	})
}

func TestCloseWaitsForPrefill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, g := newPrefillable(t, new(fakeSource), 8), newTurnstile()
		result, closed := startPrefill(t.Context(), a, 8, 2, g), make(chan error, 1)
		go func() { closed <- a.Close() }()
		if synctest.Wait(); len(closed) > 0 {
			t.Error("Close has returned while chunks are being registered")
		}
		close(g.tokens)
		if err := <-closed; err != nil || g.held.Load() != 0 {
			t.Errorf("Close: %v, and %d registrations are held", err, g.held.Load())
		}
		if err := <-result; !errors.Is(err, ErrClosed) {
			t.Errorf("got %v", err)
		}
	})
}

func TestFailedPrefillLeavesAUsablePool(t *testing.T) {
	errRefused := errors.New("refused")
	for want, fail := range map[error]func() error{
		ErrExhausted: func() error { return nil }, // The source fails instead.
		errRefused:   func() error { return errRefused },
		errGoexit:    func() error { runtime.Goexit(); return nil },
	} {
		f := &fakeSource{capacity: 4 * prefillUnit}
		a := newPrefillable(t, f, 8)
		var calls atomic.Int32
		err := a.Prefill(t.Context(), 8*prefillUnit, PrefillConfig{Threads: 2, Register: func([]byte) (func(), error) {
			if calls.Add(1) == 2 {
				return nil, fail()
			}
			return nil, nil
		}})
		if s := a.Stats(); !errors.Is(err, want) || s.PrefilledBytes != int64(f.held) || a.heap.committed() != int64(f.held) {
			t.Errorf("got %v, want %v; the source is owed %d: %+v", err, want, f.held, s)
		}
		mustAlloc(t, a, prefillUnit).Free()
	}
}

func TestLargeBlockTakesFewPrefilledChunksAndSaysSo(t *testing.T) {
	for name, c := range map[string]struct{ capacity, maxChunks int }{"MaxBytes": {0, 8}, "the source": {8 * prefillUnit, 100}} {
		t.Run(name, func(t *testing.T) {
			a := newPrefillable(t, &fakeSource{capacity: c.capacity}, int64(c.maxChunks))
			mustPrefill(t, a, 8, PrefillConfig{})
			defer mustAlloc(t, a, prefillUnit).Free()
			if _, err := a.Alloc(8 * prefillUnit); !errors.Is(err, ErrExhausted) {
				t.Errorf("got %v", err)
			}
			wantChunks(t, a, 8, 8) // None goes in vain.

			defer mustAlloc(t, a, 3*prefillUnit).Free()
			wantChunks(t, a, 5, 8)
			if why := a.Stats().Fallback; why == nil || !strings.Contains(why.Error(), "prefilled") {
				t.Errorf("Fallback is %v", why)
			}
			mustPrefill(t, a, 8, PrefillConfig{})
			if wantChunks(t, a, 8, 8); a.Stats().Fallback != nil {
				t.Errorf("Fallback is still %v", a.Stats().Fallback)
			}
		})
	}
}

func TestPrefillAmongOtherCalls(t *testing.T) {
	const chunks = 32
	a := newPrefillable(t, &fakeSource{capacity: chunks * prefillUnit}, chunks) // Going over MaxBytes would be an error.
	var wg sync.WaitGroup
	for _, call := range []func() error{
		func() error {
			return a.Prefill(t.Context(), rand.Int64N(chunks*prefillUnit), PrefillConfig{Threads: 4})
		},
		func() error { _, err := a.Trim(); return err },
		func() error { b, err := a.Alloc(1 << rand.N(23)); runtime.Gosched(); b.Free(); return err },
	} {
		for range 2 {
			wg.Go(func() {
				for range 500 {
					if err := call(); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
	}
	wg.Wait()
}
