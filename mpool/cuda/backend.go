package cuda

import (
	"fmt"
	"os"
	"strings"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/rcache"
)

// backend is this package as the transport sees it.
type backend struct{}

// Span is how package transport sees the memory. It is of no use to other callers.
func (m Memory) Span() link.Span {
	if !m.valid() {
		return link.Span{}
	}
	return link.Span{
		Backend: backend{}, Region: m.region(), Owner: m.owner,
		Stream: uintptr(m.after.stream), Event: uintptr(m.after.event), Ordered: m.after.onStream,
	}
}

// memoryOf undoes Span.
func memoryOf(s *link.Span) Memory {
	after := order{onStream: s.Ordered, stream: Stream(s.Stream), event: Event(s.Event)}
	return Memory{owner: s.Owner.(*allocation), ptr: Ptr(s.Region.Addr), size: int(s.Region.Len), after: after}
}

// Export implements link.Backend.
func (backend) Export(s link.Span) (link.Handle, error) {
	m := memoryOf(&s)
	h, err := m.owner.handle(m.ptr, m.size)
	return link.Handle{IPC: h.IPC, Device: h.GPU, Allocation: link.AllocationID(h.Allocation), Offset: h.Offset, Len: h.Len}, err
}

// Owns implements link.Backend.
func (backend) Owns(id link.AllocationID) bool { return id.Process == thisProcess }

// OnFree implements link.Backend.
func (backend) OnFree(f func(link.AllocationID)) (stop func()) {
	return OnFree(func(id AllocationID) { f(link.AllocationID(id)) })
}

// OpenToCards implements link.Backend.
func (backend) OpenToCards(r rcache.Region) error {
	d, err := Open(int(r.Device - firstGPU))
	if err != nil {
		return err
	}
	info, err := cudrv.System.Pointer(cudrv.Ptr(r.Addr))
	if err != nil {
		return wrap("asking about a pointer", err)
	}
	// The end of such memory would go unnoticed, and a registration would keep it on the GPU.
	if err := notExportable[kindOf(info.Kind)]; err != nil {
		return err
	}
	if err := d.ctx.SyncCopies(cudrv.Ptr(r.Addr)); err != nil {
		return wrap("making copies synchronous for a network card", err)
	}
	return nil
}

// Aperture implements link.Backend. It is the GPU's largest region on the bus, which NVIDIA calls BAR1.
func (backend) Aperture(device rcache.Device) (largest int64) {
	d, err := Open(int(device - firstGPU))
	if err != nil {
		return 0
	}
	regions, _ := os.ReadFile(d.sysfs() + "/resource") // a sandbox may hide it
	for line := range strings.Lines(string(regions)) {
		var first, last uint64
		if _, err := fmt.Sscan(line, &first, &last); err == nil && last > first {
			largest = max(largest, int64(last-first+1))
		}
	}
	return largest
}

// DMABuf implements link.Backend.
func (backend) DMABuf(r rcache.Region) (fd int, offset uint64, err error) {
	d, err := Open(int(r.Device - firstGPU))
	if err != nil {
		return -1, 0, err
	}
	page := uintptr(os.Getpagesize())
	start, end := r.Addr&^(page-1), (r.End()+page-1)&^(page-1)
	if fd, err = d.ctx.ExportDMABuf(cudrv.Ptr(start), int(end-start)); err != nil {
		return -1, 0, wrap("exporting device memory as a dma-buf, which takes NVIDIA's open kernel modules", err)
	}
	return fd, uint64(r.Addr - start), nil
}
