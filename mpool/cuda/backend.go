package cuda

import (
	"os"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/link"
)

func init() { link.DeviceSupport.Store(true) }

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

// DMABuf implements link.Backend. It needs only the span's Region, which a cache may have widened.
func (backend) DMABuf(s *link.Span) (fd int, offset uint64, err error) {
	d, err := Open(int(s.Region.Device - firstGPU))
	if err != nil {
		return -1, 0, err
	}
	r, page := s.Region, uintptr(os.Getpagesize())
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
