package cuda_test

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/hostchunk"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/mpool/cuda"
	"github.com/pinpool/pinpool/rcache"
)

// exporter is a peer that has passed no files, and has freed one allocation.
type exporter struct{ freed cuda.AllocationID }

func (e exporter) Freed(id link.AllocationID) bool { return cuda.AllocationID(id) == e.freed }
func (exporter) Files() ([]*link.File, uint64)     { return nil, 0 }
func (exporter) FilesVersion() uint64              { return 0 }
func (exporter) Return()                           {}

// newCopier makes a copier for the GPU of m.
func newCopier(m cuda.Memory, peer exporter) link.Copier {
	return must(m.Span().Backend.NewCopier(m.Span().Region.Device, peer))
}

// startFetch starts to copy what h names into m.
func startFetch(c link.Copier, m cuda.Memory, h cuda.Handle) (link.Transfer, error) {
	remote := link.Handle{IPC: h.IPC, Device: h.GPU, Allocation: link.AllocationID(h.Allocation), Offset: h.Offset, Len: h.Len}
	return startCopy(c, m, link.Area{Handle: &remote}, scatter.Place{}, h.Len)
}

// startCopy starts to copy size bytes at a place of an area into m.
func startCopy(c link.Copier, m cuda.Memory, from link.Area, at scatter.Place, size int) (link.Transfer, error) {
	whole := (*scatter.Shape)(nil).Cursor(nil, 0)
	t, _, err := c.Start(&link.DeviceCopy{
		To:   link.Reach{Cursor: whole, Places: []scatter.Place{{Addr: uint64(m.Ptr())}}, Areas: []link.Area{{Owner: m.Span().Owner}}},
		From: link.Reach{Cursor: whole, Places: []scatter.Place{at}, Areas: []link.Area{from}},
		Len:  size, Loan: exporter{},
	})
	return t, err
}

func finish(t *testing.T, copying link.Transfer) (err error) {
	eventually(t, "the copy has ended", func() bool {
		var progress link.Progress
		progress, err = copying.Poll()
		return progress == link.Finished
	})
	return err
}

func fetch(t *testing.T, c link.Copier, m cuda.Memory, h cuda.Handle) error {
	copying, err := startFetch(c, m, h)
	if err != nil {
		return err
	}
	return finish(t, copying)
}

func TestHandleBeyondItsAllocation(t *testing.T) {
	h, b := startPeer(t, peerConfig{}).export(300), fill(alloc(t, newPool(t, cuda.PoolConfig{}), 2*mib).Memory, 7)
	c := newCopier(b, exporter{})
	defer c.Close()
	for _, h.Offset = range []int{1, -1} {
		wantError(t, fetch(t, c, b, h), link.ErrProtocol)
	}
	check(t, holds(b, 7))
}

func TestPlacesBeyondAChunk(t *testing.T) {
	a := newAllocators(t)
	dst := a.forTest(t, inGPUPool, cut{}, kib, 7)
	chunk, c := hostchunk.Find(rcache.RangeOf(a.forTest(t, inPinnedPool, cut{}, kib, 1).host)), newCopier(dst.device, exporter{})
	defer c.Close()
	const start = 1 << 30
	for _, place := range []scatter.Place{{Addr: start - 1}, {Addr: start + uint64(chunk.Range.Len) - 1}, {Addr: ^uint64(0)}, {Addr: start, Key: 1}} {
		copying, err := startCopy(c, dst.device, link.Area{Chunk: chunk, ChunkAddr: start}, place, kib)
		wantError(t, finish(t, must(copying, err)), link.ErrProtocol)
	}
	check(t, dst.holds(7))
}

func TestSpanOfOrderedMemoryDoesNotAllocate(t *testing.T) {
	m := alloc(t, newPool(t, cuda.PoolConfig{}), mib).AfterEvent(1)
	var span link.Span
	if n := testing.AllocsPerRun(10, func() { span = m.Span() }); n != 0 || span.Event != 1 {
		t.Errorf("%v allocations for %+v", n, span)
	}
}

func TestBackendKnowsItsOwnExports(t *testing.T) {
	span := alloc(t, newPool(t, cuda.PoolConfig{}), mib).Span()
	ours, theirs := must(span.Backend.Export(span)), startPeer(t, peerConfig{}).export(300)
	if !span.Backend.Owns(ours.Allocation) || span.Backend.Owns(link.AllocationID(theirs.Allocation)) {
		t.Errorf("it cannot tell %v from %v", ours.Allocation, theirs.Allocation)
	}
}

func TestCloseWaitsForCopies(t *testing.T) {
	h, b := startPeer(t, peerConfig{}).export(300), alloc(t, newPool(t, cuda.PoolConfig{}), 2*mib)
	c := newCopier(b.Memory, exporter{})
	check(t, fetch(t, c, b.Memory, h))
	must(startFetch(c, fill(b.Memory, 7), h))
	rig.Take()
	c.Close()
	check(t, holds(b.Memory, 300))
	if awaitBackground(t); rig.Take()["CloseIPC"] != 1 {
		t.Error("the mapping of a copy that was never polled stays open")
	}
}

func TestForgetDoesNotWaitForKernels(t *testing.T) {
	h, b := startPeer(t, peerConfig{}).export(300), alloc(t, newPool(t, cuda.PoolConfig{}), 2*mib)
	c := newCopier(b.Memory, exporter{})
	defer c.Close()
	check(t, fetch(t, c, b.Memory, h))

	const kernel = time.Second
	start := time.Now()
	check(t, rig.Other.Delay(must(otherContext().NewStream()), kernel))
	rig.Take()
	closeIt := c.Forget(link.AllocationID(h.Allocation))
	if n := rig.Take()["CloseIPC"]; n != 0 || closeIt == nil {
		t.Fatalf("Forget has closed %d mappings itself, or left none to close", n)
	}
	if closeIt(); time.Since(start) < kernel {
		t.Error("it returned before the mapping could have been closed")
	}
}

func TestCloseDuringTheFirstOpenLeavesNoMapping(t *testing.T) {
	h, b := startPeer(t, peerConfig{}).export(300), alloc(t, newPool(t, cuda.PoolConfig{}), 2*mib)
	rig.Take()
	for range 20 {
		c := newCopier(b.Memory, exporter{})
		must(startFetch(c, b.Memory, h))
		c.Close()
	}
	awaitBackground(t)
	if calls := rig.Take(); calls["OpenIPC"] != calls["CloseIPC"] || calls["Copy"] != 0 {
		t.Errorf("made the driver calls %v", calls)
	}
}

func TestForgetWaitsForTheCopyThatUsesTheMapping(t *testing.T) {
	h, b := startPeer(t, peerConfig{}).export(300), alloc(t, newPool(t, cuda.PoolConfig{}), 2*mib)
	c := newCopier(b.Memory, exporter{})
	defer c.Close()
	check(t, fetch(t, c, b.Memory, h))
	copying := must(startFetch(c, b.Memory, h))
	rig.Take()
	closeIt, closes := c.Forget(link.AllocationID(h.Allocation)), make(chan int)
	go func() {
		closeIt()
		closes <- rig.Take()["CloseIPC"]
	}()
	if check(t, finish(t, copying)); <-closes != 1 {
		t.Error("the owner would have been answered while its memory was mapped")
	}
}

// The peer is this process, so nothing is opened, and the driver's free waits only for the first GPU.
func TestPoolKeepsChunkThatASecondGPUCopies(t *testing.T) {
	if rerunOnFake(t) {
		return
	}
	pool, secondPool := newPool(t, cuda.PoolConfig{}), must(cuda.NewPool(must(cuda.Open(1)), cuda.PoolConfig{}))
	t.Cleanup(func() { check(t, secondPool.Close()) })
	src, dst := alloc(t, pool, mib), alloc(t, secondPool, mib)
	c := newCopier(dst.Memory, exporter{})
	defer c.Close()
	copying := must(startFetch(c, dst.Memory, must(fill(src.Memory, 300).Export())))
	src.Free()
	rig.Take()
	if must(pool.Trim()); rig.Take()["Free"] != 0 {
		t.Error("the chunk was freed under the copy")
	}
	check(t, errors.Join(finish(t, copying), holds(dst.Memory, 300)))
	eventually(t, "the chunk is freed", func() bool { return rig.Take()["Free"] == 1 })
}

func TestFreedAllocationIsNotOpened(t *testing.T) {
	h, b := startPeer(t, peerConfig{}).export(300), alloc(t, newPool(t, cuda.PoolConfig{}), 2*mib)
	c := newCopier(b.Memory, exporter{freed: h.Allocation})
	defer c.Close()
	rig.Take()
	wantError(t, fetch(t, c, b.Memory, h), cuda.ErrFreed)
	if n := rig.Take()["OpenIPC"]; n != 0 {
		t.Errorf("%d mappings were opened that no notice will close", n)
	}
}

func TestDMABuf(t *testing.T) {
	span := alloc(t, newPool(t, cuda.PoolConfig{}), mib).Slice(5, 64*kib).Span()
	check(t, span.Backend.OpenToCards(span.Region))
	if size := span.Backend.Aperture(span.Region.Device); size&(size-1) != 0 {
		t.Errorf("an aperture of %d bytes, which is no power of two", size)
	} else {
		t.Logf("the aperture has %d MiB", size/mib)
	}
	fd, offset, err := span.Backend.DMABuf(span.Region)
	if errors.Is(err, errors.ErrUnsupported) {
		t.Log(err)
	} else {
		check(t, err)
		defer unix.Close(fd)
		if size := must(unix.Seek(fd, 0, unix.SEEK_END)); offset != 5 || size != 64*kib {
			t.Errorf("got offset %d in %d bytes", offset, size)
		}
	}
	m, _ := foreign(t, cudrv.Virtual, mib)
	wantError(t, span.Backend.OpenToCards(m.Span().Region), cuda.ErrNotExportable)
}
