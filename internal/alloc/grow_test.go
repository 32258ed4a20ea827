package alloc

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"
)

// fill allocates blocks of one size until there is no room.
func fill(t testing.TB, a *Allocator[uintptr], size int) (blocks []Block[uintptr]) {
	t.Helper()
	for {
		b, err := a.Alloc(size)
		if errors.Is(err, ErrExhausted) {
			return blocks
		} else if err != nil {
			t.Fatal(err)
		}
		blocks = append(blocks, b)
	}
}

func largestChunk(f *fakeSource) int { return slices.Max(slices.Collect(maps.Values(f.chunks))) }

func TestLargePoolHasFewChunks(t *testing.T) {
	// A chunk that is being sent from holds three descriptors, and the usual limit is 1,024.
	const maxBytes, most = 100 << 30, 250
	for _, size := range []int{1 << 20, 4 << 20, 5 << 20, 100 << 20} {
		source := &fakeSource{}
		blocks := fill(t, newFake(t, source, Config{MaxBytes: maxBytes}), size)
		t.Logf("blocks of %d MiB: %d chunks", size>>20, source.made)
		if len(blocks) != maxBytes/size || source.made > most || largestChunk(source) > 1<<30 {
			t.Errorf("%d of %d blocks of %d bytes fit, in %d chunks of up to %d bytes",
				len(blocks), maxBytes/size, size, source.made, largestChunk(source))
		}
	}
}

func TestGrowthReservesLittleMoreThanIsUsed(t *testing.T) {
	source := &fakeSource{}
	a := newFake(t, source, Config{MaxBytes: 100 << 30})
	for used := 1 << 20; used < 20<<30; used += 1 << 20 {
		if mustAlloc(t, a, 1<<20); source.held > used+used/4+DefaultChunkSize {
			t.Fatalf("%d bytes are held for %d", source.held, used)
		}
	}
}

func TestOneLargeBlockDoesNotSwellTheNextChunk(t *testing.T) {
	a := newFake(t, &fakeSource{}, Config{MaxBytes: 1 << 30})
	for _, size := range []int{800 << 20, 64, 220 << 20} {
		mustAlloc(t, a, size)
	}
}

func TestChunksKeepToTheirBounds(t *testing.T) {
	for want, cfg := range map[int]Config{
		1 << 20:  {ChunkSize: 1 << 20},
		2 << 20:  {MaxChunk: 2 << 20},
		3 << 20:  {ChunkSize: 8 << 20, MaxChunk: 3 << 20},
		8 << 20:  {ample: func() int { return 10 << 20 }},
		16 << 20: {FirstChunk: 16 << 20, MaxChunk: 30 << 20},
	} {
		source := &fakeSource{}
		if fill(t, newFake(t, source, cfg), 1<<20); largestChunk(source) != want {
			t.Errorf("the largest chunk has %d bytes, want %d", largestChunk(source), want)
		}
	}
}

// A source may fill a chunk with pages before it finds that it cannot register them.
func TestFullSourceIsNotAskedForLargeChunksAgain(t *testing.T) {
	source := &fakeSource{capacity: 10<<30 + 3<<20}
	a := newFake(t, source, Config{MaxBytes: 100 << 30})
	if fill(t, a, 1<<20); source.held != source.capacity {
		t.Errorf("%d of %d bytes were taken", source.held, source.capacity)
	}
	a.source = func(_ context.Context, size int) (Chunk[uintptr], error) {
		if size > DefaultChunkSize {
			t.Errorf("asked for %d bytes", size)
		}
		return source.chunk(size)
	}
	fill(t, a, 1<<20)
}

func TestBlockOfMaxBytes(t *testing.T) {
	for _, cfg := range []Config{{MaxBytes: 5000}, {MaxBytes: 1_000_000}, {MaxBytes: 10_000_001, Alignment: 2 << 20}} {
		a := newFake(t, &fakeSource{}, cfg)
		if _, err := a.Alloc(int(cfg.MaxBytes) + 1); !errors.Is(err, ErrTooLarge) {
			t.Errorf("one byte above %d: %v", cfg.MaxBytes, err)
		}
		mustAlloc(t, a, int(cfg.MaxBytes))
	}
}

// closedWith returns the blocks of a closed allocator in the order that is worst for a search: one of each slab,
// and then the rest.
func closedWith(t testing.TB, source *fakeSource, count, size int) (*Allocator[uintptr], []Block[uintptr]) {
	a := newFake(t, source, Config{MaxBytes: 1 << 40, ChunkSize: 1 << 20})
	var first, rest []Block[uintptr]
	for range count {
		if b := mustAlloc(t, a, size); b.slot.offset == 0 {
			first = append(first, b)
		} else {
			rest = append(rest, b)
		}
	}
	if err := a.Close(); !errors.Is(err, ErrInUse) {
		t.Fatalf("Close: %v", err)
	}
	return a, append(first, rest...)
}

// A Free after Close walks the open slabs and the emptied chunks, so it takes constant time if there are none.
func TestFreeAfterCloseHasNothingToSearch(t *testing.T) {
	for _, size := range []int{4096, 64 << 10} {
		source := &fakeSource{}
		a, blocks := closedWith(t, source, 200_000, size)
		for n, b := range blocks {
			b.Free()
			for i := range a.shards {
				if a.shards[i].open[classOf(4096)] != nil || len(a.heap.emptied) > 0 {
					t.Fatalf("size %d: free %d left something to search", size, n)
				}
			}
		}
		if source.held != 0 {
			t.Errorf("size %d: %d bytes are still held", size, source.held)
		}
	}
}

// The time for a block should not depend on their number.
func BenchmarkFreeAfterClose(b *testing.B) {
	for _, count := range []int{2000, 200_000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				_, blocks := closedWith(b, &fakeSource{}, count, 4096)
				b.StartTimer()
				for _, block := range blocks {
					block.Free()
				}
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*count), "ns/block")
		})
	}
}
