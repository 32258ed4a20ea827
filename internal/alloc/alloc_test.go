package alloc

import (
	"context"
	"errors"
	"math"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestClasses(t *testing.T) {
	if classOf(maxSmall) != smallClasses-1 || classOf(math.MaxInt) != allClasses-1 {
		t.Errorf("the last classes are %d and %d", classOf(maxSmall), classOf(math.MaxInt))
	}
	for size := 1; size <= 1<<20; size++ {
		c := classOf(size)
		if c.size() < size || c > 0 && (c-1).size() >= size {
			t.Fatalf("size %d is in class %d, of size %d", size, c, c.size())
		}
	}
}

func TestRoundingWastesAtMostAnEighth(t *testing.T) {
	a := newFake(t, &fakeSource{}, Config{})
	for size := 513; size < 1<<20; size += 64 {
		b := mustAlloc(t, a, size)
		if used := int(a.Stats().InUseBytes); (used-size)*8 > size {
			t.Fatalf("%d bytes take %d", size, used)
		}
		b.Free()
	}
}

func TestNeighboursCoalesce(t *testing.T) {
	source := &fakeSource{}
	a := newFake(t, source, Config{MaxBytes: 1 << 20})
	var blocks []Block[uintptr]
	for _, size := range []int{64, 256 << 10, 5000, 256 << 10, 256 << 10} {
		blocks = append(blocks, mustAlloc(t, a, size))
	}
	for _, i := range []int{3, 0, 1, 4, 2} {
		blocks[i].Free()
	}
	mustAlloc(t, a, 1<<20)
	if source.made != 1 {
		t.Errorf("it took %d chunks", source.made)
	}
}

func TestSmallBlocksFillTheLimit(t *testing.T) {
	for _, size := range []int{64, 1024, 4096, maxSmall} {
		a := newFake(t, &fakeSource{}, Config{MaxBytes: 96 << 10})
		for range 96 << 10 / size {
			mustAlloc(t, a, size)
		}
		if _, err := a.Alloc(size); !errors.Is(err, ErrExhausted) {
			t.Errorf("size %d, above the limit: %v", size, err)
		}
	}
}

func TestSlotsOfOtherShardsAreUsedAtTheLimit(t *testing.T) {
	a := newFake(t, &fakeSource{}, Config{MaxBytes: minSlabSize})
	a.shards = make([]shard[uintptr], 2*maxShards)
	sp, err := a.takeOrGrow(minSlabSize, false)
	if err != nil {
		t.Fatal(err)
	}
	a.shards[len(a.shards)-1].adopt(sp, classOf(64))
	mustAlloc(t, a, 64)
}

func TestFullSourceIsTrimmedAndAskedForLess(t *testing.T) {
	source := &fakeSource{capacity: 7 << 20}
	a := newFake(t, source, Config{})
	mustAlloc(t, a, 1<<20).Free()
	mustAlloc(t, a, 6<<20) // only once the idle chunk is gone
	mustAlloc(t, a, 1<<20) // only in a chunk of less than the usual size

	_, err := a.Alloc(1 << 20)
	if !errors.Is(err, ErrExhausted) || !errors.Is(err, errNoMemory) || !strings.Contains(err.Error(), "7340032") {
		t.Errorf("got %v, want exhaustion with its cause and figures", err)
	}
}

func TestOtherErrorsOfTheSourceKeepIdleChunks(t *testing.T) {
	a := newFake(t, &fakeSource{}, Config{})
	mustAlloc(t, a, 64).Free()
	broken := errors.New("broken")
	a.source = func(context.Context, int) (Chunk[uintptr], error) { return Chunk[uintptr]{}, broken }
	if _, err := a.AllocWait(t.Context(), 8<<20); !errors.Is(err, broken) || a.Stats().Chunks != 1 {
		t.Errorf("got %v and %+v", err, a.Stats())
	}
}

func TestMisalignedChunkIsRefused(t *testing.T) {
	source := &fakeSource{next: 256}
	a := newFake(t, source, Config{Alignment: 512})
	if _, err := a.Alloc(1); err == nil || source.held != 0 {
		t.Errorf("got %v with %d bytes held", err, source.held)
	}
}

func TestReleaseErrorReachesClose(t *testing.T) {
	source := &fakeSource{releaseErr: errors.New("stuck")}
	a := newFake(t, source, Config{MaxBytes: 8 << 20})
	mustAlloc(t, a, 64).Free()
	b := mustAlloc(t, a, 8<<20) // releases the first chunk
	want := source.releaseErr
	source.releaseErr = nil
	b.Free()
	if err := a.Close(); !errors.Is(err, want) {
		t.Errorf("Close: %v", err)
	}
}

// startWaiter returns once AllocWait has ended or is waiting. It is for use in a synctest bubble.
func startWaiter(ctx context.Context, a *Allocator[uintptr], size int) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := a.AllocWait(ctx, size)
		result <- err
	}()
	synctest.Wait()
	return result
}

func TestWaitersAreServedInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newFake(t, &fakeSource{}, Config{MaxBytes: 1 << 20})
		first, second := mustAlloc(t, a, 512<<10), mustAlloc(t, a, 512<<10)
		large := startWaiter(t.Context(), a, 768<<10)
		first.Free()
		small := startWaiter(t.Context(), a, 64)
		if len(large)+len(small) > 0 {
			t.Fatal("a waiter did not wait its turn")
		}
		second.Free()
		if err := errors.Join(<-large, <-small); err != nil || a.Stats().Waits != 2 {
			t.Errorf("got %v and %+v", err, a.Stats())
		}
	})
}

func TestWaitEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newFake(t, &fakeSource{}, Config{MaxBytes: 1 << 20})
		defer mustAlloc(t, a, 1<<20).Free()
		ctx, cancel := context.WithCancel(t.Context())
		cancelled := []<-chan error{startWaiter(ctx, a, 64), startWaiter(ctx, a, 64)}
		closed := []<-chan error{startWaiter(t.Context(), a, 64), startWaiter(t.Context(), a, 64)}
		if err := <-startWaiter(t.Context(), a, 2<<20); !errors.Is(err, ErrTooLarge) {
			t.Errorf("above the limit: %v", err)
		}
		cancel()
		for _, result := range cancelled {
			if err := <-result; !errors.Is(err, context.Canceled) {
				t.Errorf("after cancel: %v", err)
			}
		}
		if err := a.Close(); !errors.Is(err, ErrInUse) {
			t.Errorf("Close: %v", err)
		}
		for _, result := range closed {
			if err := <-result; !errors.Is(err, ErrClosed) {
				t.Errorf("after Close: %v", err)
			}
		}
	})
}

func TestWaitOnFullSource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newFake(t, &fakeSource{capacity: 1 << 20}, Config{})
		if err := <-startWaiter(t.Context(), a, 2<<20); !errors.Is(err, errNoMemory) {
			t.Errorf("with nothing to wait for: %v", err)
		}
		b := mustAlloc(t, a, 1<<20)
		result := startWaiter(t.Context(), a, 1<<20)
		b.Free()
		if err := <-result; err != nil {
			t.Error(err)
		}
	})
}

func TestFencesHoldUpWaitersAndClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := &fakeSource{}
		a := newFake(t, source, Config{MaxBytes: 1 << 20})
		finishInASecond := func(b Block[uintptr]) *fakeFence {
			f := new(fakeFence)
			time.AfterFunc(time.Second, func() { f.done.Store(true) })
			b.FreeAfter(f)
			return f
		}
		held, b := mustAlloc(t, a, 256<<10), mustAlloc(t, a, 768<<10)
		fence := finishInASecond(b)
		b, err := a.AllocWait(t.Context(), 768<<10)
		if err != nil || !fence.seen.Load() {
			t.Fatalf("AllocWait did not wait for the fence: %v", err)
		}
		fence = finishInASecond(b)
		if err := a.Close(); !errors.Is(err, ErrInUse) || !fence.seen.Load() {
			t.Errorf("Close did not wait for the fence: %v", err)
		}
		if fence = finishInASecond(held); !fence.seen.Load() || source.held != 0 {
			t.Errorf("after the last FreeAfter, %d bytes are held", source.held)
		}
	})
}

func TestAttach(t *testing.T) {
	var attached int
	a, err := NewHost(Config{}, HostConfig{}, func(memory []byte) (int, func() error, error) {
		if len(memory) > 64<<10 {
			return 0, nil, Full(errNoMemory)
		}
		attached++
		return len(memory), func() error {
			memory[0]++ // still mapped
			attached--
			return nil
		}, nil
	})
	if err != nil {
		t.Fatal(err)
	}
	b := mustAlloc(t, a, 100)
	if b.Value() != 64<<10 || attached != 1 {
		t.Errorf("the chunk has %d bytes and %d are attached", b.Value(), attached)
	}
	b.Free()
	if err := a.Close(); err != nil || attached != 0 {
		t.Errorf("Close: %v, with %d attached", err, attached)
	}
}
