package cuda

import (
	"fmt"
	"os"
	"strings"
	"unsafe"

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
	return link.Span{Backend: backend{}, Region: m.region(), Owner: m.owner, Order: m.after}
}

// Alike implements link.Backend.
func (backend) Alike(s *link.Span, all []link.DeviceMemory, where []rcache.Range) int {
	owner, order := ownerOf(s), s.Order // which s has shown to be valid
	where = where[:len(all)]
	for i := range all {
		m := memoryIn(&all[i])
		if m == nil || m.owner != owner || m.after != order || !m.block.IsZero() && !m.block.Live() {
			return i
		}
		where[i] = rcache.Range{Addr: uintptr(m.ptr), Len: uintptr(m.size)}
	}
	return len(all)
}

// memoryIn returns the Memory that an interface has, in place, or nil. A type assertion would copy it.
func memoryIn(i *link.DeviceMemory) *Memory {
	switch (*i).(type) {
	case Memory, *Memory, Buffer, *Buffer: // for each, the second word points to the value, and a Buffer is only a Memory
		return (*[2]*Memory)(unsafe.Pointer(i))[1]
	}
	return nil
}

func ownerOf(s *link.Span) *allocation { return s.Owner.(*allocation) }

// Export implements link.Sharer.
func (backend) Export(s link.Span) (link.Handle, error) {
	a, addr, size := ownerOf(&s), uint64(s.Region.Addr), int(s.Region.Len)
	if a.kind == Virtual {
		return link.Handle{Device: a.device.UUID(), Len: size, Addr: addr, Flags: link.Virtual}, nil
	}
	h, err := a.handle(Ptr(addr), size)
	return link.Handle{IPC: h.IPC, Device: h.GPU, Allocation: link.AllocationID(h.Allocation), Offset: h.Offset, Len: size, Addr: addr}, err
}

// Owns implements link.Sharer.
func (backend) Owns(id link.AllocationID) bool { return id.Process == thisProcess }

// OpenToCards implements link.Backend.
func (backend) OpenToCards(r rcache.Region) error {
	d := deviceOf(r.Device)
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
	regions, _ := os.ReadFile(deviceOf(device).sysfs() + "/resource") // a sandbox may hide it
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
	d := deviceOf(r.Device)
	page := uintptr(os.Getpagesize())
	start, end := r.Addr&^(page-1), (r.End()+page-1)&^(page-1)
	if fd, err = d.ctx.ExportDMABuf(cudrv.Ptr(start), int(end-start)); err != nil {
		return -1, 0, wrap("exporting device memory as a dma-buf, which takes NVIDIA's open kernel modules", err)
	}
	return fd, uint64(r.Addr - start), nil
}
