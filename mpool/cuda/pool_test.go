package cuda_test

import (
	"context"
	"errors"
	"io/fs"
	"testing"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/mpool/cuda"
	"github.com/pinpool/pinpool/numa"
)

func TestBuffersAreAlignedAndApart(t *testing.T) {
	for _, alignment := range []int{0, 64, 4 * kib, 2 * mib} {
		pool := newPool(t, cuda.PoolConfig{Alignment: alignment})
		var buffers []cuda.Buffer
		for i, size := range []int{0, 1, 255, 257, 5000, 100 * kib, 3 * mib} {
			b := alloc(t, pool, size)
			if int(b.Ptr())%max(alignment, 256) != 0 || b.Len() != size {
				t.Errorf("with alignment %d, asked for %d bytes and got %d at %#x", alignment, size, b.Len(), b.Ptr())
			}
			fill(b.Memory, 300+i)
			buffers = append(buffers, b)
		}
		for i, b := range buffers {
			check(t, holds(b.Memory, 300+i))
		}
	}
}

func TestBadConfigs(t *testing.T) {
	for _, cfg := range []cuda.PoolConfig{{Alignment: 3}, {Alignment: -256}, {ChunkSize: -1}, {MaxBytes: -1}} {
		if _, err := cuda.NewPool(gpu(), cfg); err == nil {
			t.Errorf("NewPool took %+v", cfg)
		}
	}
	if _, err := cuda.NewImporter(gpu(), cuda.ImportConfig{MaxEntries: -1}); err == nil {
		t.Error("NewImporter took a negative limit")
	}
	if _, err := cuda.NewPool(nil, cuda.PoolConfig{}); err == nil {
		t.Error("NewPool took a nil device")
	}
}

func TestWarmPoolNeitherCallsDriverNorAllocates(t *testing.T) {
	pool := newPool(t, cuda.PoolConfig{})
	cycle := func() {
		must(pool.Alloc(kib)).Free()
		must(pool.Alloc(4 * mib)).Free()
	}
	cycle()
	rig.Take()
	if allocs, calls := testing.AllocsPerRun(100, cycle), rig.Take(); allocs != 0 || len(calls) != 0 {
		t.Errorf("%v allocations a cycle, and driver calls %v", allocs, calls)
	}
}

func TestFreeAfterKeepsMemoryFromReuse(t *testing.T) {
	pool := newPool(t, cuda.PoolConfig{MaxBytes: 2 * mib})
	first := alloc(t, pool, 2*mib)
	stream := slowFill(t, first.Memory, 1)
	check(t, first.FreeAfter(stream))
	second := must(pool.AllocWait(context.Background(), 2*mib))
	defer second.Free()
	fill(second.Memory, 2)
	check(t, holds(second.After(stream), 2))

	check(t, first.FreeAfter(stream))
	if s := pool.Stats(); s.DoubleFrees != 1 || s.Buffers != 1 || s.DeferredFrees != 0 {
		t.Errorf("after a second free: %+v", s)
	}
}

func TestFailedFreeAfterKeepsBuffer(t *testing.T) {
	b := alloc(t, newPool(t, cuda.PoolConfig{}), kib)
	defer rig.Fail("Record", cudrv.InvalidHandle)()
	wantError(t, b.FreeAfter(0), cudrv.InvalidHandle)
	if b.Len() != kib {
		t.Error("the buffer was freed")
	}
}

func TestFullGPU(t *testing.T) {
	pool, free := newPool(t, cuda.PoolConfig{}), freeBytes()
	must(pool.Alloc(free / 2)).Free()
	alloc(t, pool, free/10*6) // fits only once the idle chunk has gone
	if s := pool.Stats(); s.Chunks != 1 {
		t.Errorf("the pool has %d chunks, want 1", s.Chunks)
	}
	_, err := pool.Alloc(free / 10 * 6)
	wantError(t, err, mpool.ErrExhausted)

	_, err = newPool(t, cuda.PoolConfig{}).Alloc(free / 10 * 6)
	wantError(t, err, mpool.ErrExhausted)
	full, ok := errors.AsType[*cuda.OutOfMemoryError](err)
	if !ok || full.FreeBytes <= 0 || full.FreeBytes >= int64(full.Size) || full.TotalBytes < int64(free) {
		t.Errorf("the error lacks the figures: %v", err)
	}
}

func TestCloseWithBufferInUse(t *testing.T) {
	pool := must(cuda.NewPool(gpu(), cuda.PoolConfig{}))
	b := must(pool.Alloc(mib))
	wantError(t, pool.Close(), mpool.ErrInUse)
	check(t, pool.Close())
	_, err := pool.Alloc(1)
	wantError(t, err, cuda.ErrClosed)
	wantError(t, err, fs.ErrClosed)
	check(t, holds(fill(b.Memory, 300), 300))
	rig.Take()
	if b.Free(); rig.Take()["Free"] != 1 {
		t.Error("the last buffer did not free its chunk")
	}
}

func newHostPool(t testing.TB) *cuda.HostPool {
	pool := must(cuda.NewHostPool(gpu(), cuda.HostPoolConfig{}))
	t.Cleanup(func() { check(t, pool.Close()) })
	return pool
}

func TestHostPoolIsPinnedNearGPU(t *testing.T) {
	pool, device := newHostPool(t), alloc(t, newPool(t, cuda.PoolConfig{}), mib)
	rig.Take()
	b := must(pool.Alloc(mib))
	copy(b.Bytes(), pattern(300, mib))
	if node := gpu().Node(); node != numa.Unknown && pool.Stats().Fallback == nil && numa.NodeOf(b.Bytes()) != node {
		t.Errorf("the pages are on node %v, and the GPU on %v", numa.NodeOf(b.Bytes()), node)
	}

	stream := must(otherContext().NewStream())
	check(t, rig.Other.Delay(stream, kernelTime))
	check(t, otherContext().Upload(stream, cudrv.Ptr(device.Ptr()), b.Bytes()))
	check(t, b.FreeAfter(cuda.Stream(stream)))
	next := must(pool.Alloc(mib))
	clear(next.Bytes())
	next.Free()
	check(t, holds(device.After(cuda.Stream(stream)), 300))

	must(pool.Trim())
	if calls := rig.Take(); calls["Pin"] != 1 || calls["Unpin"] != 1 {
		t.Errorf("one chunk made the calls %v", calls)
	}
}

func TestDefaultChunksGrow(t *testing.T) {
	device, host := newPool(t, cuda.PoolConfig{MaxBytes: 1 << 30}), newHostPool(t)
	for range 9 {
		alloc(t, device, 16*mib)
		t.Cleanup(must(host.Alloc(4 * mib)).Free)
	}
	if d, h := device.Stats(), host.Stats(); d.ReservedBytes != 10*16*mib || h.ReservedBytes != 10*4*mib {
		t.Errorf("nine chunks hold %d bytes of the device's memory, and %d of the host's", d.ReservedBytes, h.ReservedBytes)
	}
}
