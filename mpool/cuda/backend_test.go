package cuda_test

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/mpool/cuda"
)

func neverFreed(link.AllocationID) bool { return false }

// newCopier makes a copier for the GPU of m.
func newCopier(t *testing.T, m cuda.Memory) link.Copier {
	c := must(m.Span().Backend.NewCopier(m.Span(), neverFreed))
	t.Cleanup(c.Close)
	return c
}

// fetch starts to copy what h names into m.
func fetch(c link.Copier, m cuda.Memory, h cuda.Handle) (link.Transfer, error) {
	remote := link.Handle{IPC: h.IPC, Device: h.GPU, Allocation: link.AllocationID(h.Allocation), Offset: h.Offset, Len: h.Len}
	return c.Start(m.Span(), remote, link.Copy{End: h.Len})
}

func TestHandleBeyondItsAllocation(t *testing.T) {
	h, b := startPeer(t, peerConfig{}).export(300), fill(alloc(t, newPool(t, cuda.PoolConfig{}), 2*mib).Memory, 7)
	c := newCopier(t, b)
	for _, h.Offset = range []int{1, -1} {
		_, err := fetch(c, b, h)
		wantError(t, err, link.ErrProtocol)
	}
	check(t, holds(b, 7))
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
	c := must(b.Span().Backend.NewCopier(b.Span(), neverFreed))
	must(fetch(c, b.Memory, h))
	rig.Take()
	c.Close()
	check(t, holds(b.Memory, 300))
	if awaitBackground(t); rig.Take()["CloseIPC"] != 1 {
		t.Error("the mapping of a copy that was never polled stays open")
	}
}

func TestForgetDoesNotWaitForKernels(t *testing.T) {
	h, b := startPeer(t, peerConfig{}).export(300), alloc(t, newPool(t, cuda.PoolConfig{}), 2*mib)
	c := newCopier(t, b.Memory)
	copying := must(fetch(c, b.Memory, h))
	eventually(t, "the copy has ended", func() bool { return must(copying.Poll()) == link.Finished })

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

func TestFreedAllocationIsNotOpened(t *testing.T) {
	h, b := startPeer(t, peerConfig{}).export(300), alloc(t, newPool(t, cuda.PoolConfig{}), 2*mib)
	c := must(b.Span().Backend.NewCopier(b.Span(), func(id link.AllocationID) bool { return cuda.AllocationID(id) == h.Allocation }))
	defer c.Close()
	rig.Take()
	_, err := fetch(c, b.Memory, h)
	wantError(t, err, cuda.ErrFreed)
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
