package cuda

import (
	"os"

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
	s := link.Span{Backend: backend{}, Region: m.region(), Owner: m.owner, Stream: uintptr(m.after.stream), Ordered: m.after.onStream}
	if m.after.event != 0 {
		s.Owner = afterEvent{m.owner, m.after.event}
	}
	return s
}

// afterEvent is the owner of a span that waits for an event.
type afterEvent struct {
	*allocation
	event Event
}

// memoryOf undoes Span.
func memoryOf(s *link.Span) Memory {
	m := Memory{ptr: Ptr(s.Region.Addr), size: int(s.Region.Len), after: order{onStream: s.Ordered, stream: Stream(s.Stream)}}
	switch owner := s.Owner.(type) {
	case *allocation:
		m.owner = owner
	case afterEvent:
		m.owner, m.after.event = owner.allocation, owner.event
	}
	return m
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

// DMABuf implements link.Backend.
func (backend) DMABuf(r rcache.Region) (fd int, offset uint64, err error) {
	d, err := Open(int(r.Device - firstGPU))
	if err != nil {
		return -1, 0, err
	}
	page := uintptr(os.Getpagesize())
	info, err := cudrv.System.Pointer(cudrv.Ptr(r.Addr))
	if err != nil {
		return -1, 0, wrap("asking about a pointer", err)
	}
	// The end of such memory would go unnoticed, and a registration would keep it on the GPU.
	if err := notExportable[kindOf(info.Kind)]; err != nil {
		return -1, 0, err
	}
	start, end := r.Addr&^(page-1), (r.End()+page-1)&^(page-1)
	if fd, err = d.ctx.ExportDMABuf(cudrv.Ptr(start), int(end-start)); err != nil {
		return -1, 0, wrap("exporting device memory as a dma-buf, which takes NVIDIA's open kernel modules", err)
	}
	return fd, uint64(r.Addr - start), nil
}
