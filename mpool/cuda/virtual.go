package cuda

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sort"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/spare"
)

// Virtual memory is made of mappings, each with its own buffer id, which their owner may replace one by one.
// Each is an allocation that all its users share. A range from Wrap that spans several is another, which only lists them.

// wrapVirtual returns the record of size bytes at p, whose first mapping info describes.
func wrapVirtual(d *Device, info cudrv.PointerInfo, p Ptr, size int) (*allocation, error) {
	m := adopt(d, info)
	if m.holds(p, size) { // so that a list of many such blocks has few allocations
		return m, nil
	}
	a := &allocation{device: d, base: p, size: size, kind: Virtual, bufferID: info.BufferID, mappings: []*allocation{m}}
	for size > int(m.limit()-p) {
		var err error
		switch info, err = cudrv.System.Pointer(cudrv.Ptr(m.limit())); {
		case err != nil:
			return nil, wrap("asking about a pointer", err)
		case info.Kind != cudrv.Virtual || info.Ordinal != d.ordinal:
			return nil, fmt.Errorf("%w: the %d bytes at %#x have a gap at %#x, where GPU %d has no virtual memory mapped; "+
				"map it, or wrap each stretch by itself", ErrNotDeviceMemory, size, p, m.limit(), d.ordinal)
		}
		m = adopt(d, info)
		a.mappings = append(a.mappings, m)
	}
	return a, nil
}

// mappingsOf returns the indexes of the mappings that some bytes of a lie in.
func (a *allocation) mappingsOf(p Ptr, size int) (from, to int) {
	all := a.mappings
	if len(all) == 0 {
		return 0, 0
	}
	// Allocators make them all of one size, which spares each block of a list a search.
	if from = min(int(p-all[0].base)/all[0].size, len(all)-1); !all[from].holds(p, 1) {
		from = sort.Search(len(all), func(i int) bool { return all[i].limit() > p })
	}
	for to = from; to < len(all) && all[to].base < p+Ptr(size); {
		to++
	}
	return from, to
}

// appendMappings appends those that b's bytes lie in. A list over a large range often touches few.
func appendMappings(into []*allocation, b *link.Buffer) []*allocation {
	if b.List == nil {
		a := ownerOf(&b.Device)
		from, to := a.mappingsOf(Ptr(b.Device.Region.Addr), int(b.Device.Region.Len))
		return append(into, a.mappings[from:to]...)
	}
	if !slices.ContainsFunc(b.Spans, func(s link.Span) bool { return ownerOf(&s).kind == Virtual }) {
		return into
	}
	seen := make([][]bool, len(b.Spans))
	for part, place := range b.List.Places {
		a := ownerOf(&b.Spans[place.Key])
		if seen[place.Key] == nil {
			seen[place.Key] = make([]bool, len(a.mappings))
		}
		from, to := a.mappingsOf(Ptr(place.Addr), b.List.Reach(part))
		for i, taken := range seen[place.Key][from:to] {
			if !taken {
				seen[place.Key][from+i], into = true, append(into, a.mappings[from+i])
			}
		}
	}
	return into
}

// endWithItsMappings makes the Memory of a Wrap invalid if one of its mappings is known to have ended.
func (a *allocation) endWithItsMappings() {
	if slices.ContainsFunc(a.mappings, (*allocation).Stale) {
		a.ended.Store(true)
	}
}

// An inquiry asks the driver about many allocations in one call.
type inquiry struct {
	at  []cudrv.Ptr
	ids []uint64
}

var inquiries spare.Pool[inquiry]

// findFreed calls found for each of some allocations that the driver has no more.
func findFreed(all []*allocation, found func(*allocation)) error {
	if len(all) == 0 {
		return nil
	}
	q := inquiries.Take()
	defer inquiries.Put(q)
	q.at, q.ids = q.at[:0], slices.Grow(q.ids[:0], len(all))[:len(all)]
	for _, a := range all {
		q.at = append(q.at, cudrv.Ptr(a.base))
	}
	if err := cudrv.System.BufferIDs(q.at, q.ids); err != nil {
		return wrap("asking about a pointer", err)
	}
	for i, a := range all {
		if q.ids[i] != a.bufferID {
			found(a)
		}
	}
	return nil
}

// verifyAll is allocation.verify for many.
func verifyAll(all []*allocation) error {
	if err := findFreed(all, (*allocation).endLate); err != nil {
		return err
	}
	if slices.ContainsFunc(all, (*allocation).Stale) {
		return ErrFreed
	}
	return nil
}

// checkAccess keeps the kernel for lists from faulting, which would kill the context, and a peer from writing what its
// owner cannot. A right that was seen once is not asked for again, since that would double the cost of a mapping.
func checkAccess(mappings []*allocation, writes bool) error {
	need, verb := cudrv.ReadOnly, "read"
	if writes {
		need, verb = cudrv.ReadWrite, "write"
	}
	for _, m := range mappings {
		if cudrv.Access(m.access.Load()) >= need {
			continue
		}
		has, err := m.device.ctx.Access(cudrv.Ptr(m.base))
		if errors.Is(err, cudrv.InvalidValue) { // it is none of cuMemMap's, or the start will find it gone
			has = cudrv.ReadWrite
		} else if err != nil {
			return wrap("asking for the rights to virtual memory", err)
		}
		if m.access.Store(uint32(has)); has < need {
			return fmt.Errorf("cuda: %w: GPU %d may not %s the virtual memory at %#x; allow that with cuMemSetAccess",
				link.ErrProtected, m.device.ordinal, verb, m.base)
		}
	}
	return nil
}

var errNoFile = fmt.Errorf("%w: it is virtual (VMM) memory that was made without CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR; "+
	"ask cuMemCreate for that handle type, or use a Pool or cudaMalloc", ErrNotExportable)

var allocationLists spare.Pool[[]*allocation]

// Mappings implements link.Sharer.
func (backend) Mappings(into []link.Mapping, b *link.Buffer) ([]link.Mapping, error) {
	list := allocationLists.Take()
	defer allocationLists.Put(list)
	*list = appendMappings((*list)[:0], b)
	defer clear(*list)
	for _, m := range *list {
		into = append(into, (*sharedMapping)(m))
		if !m.hasFile {
			return into, errNoFile
		}
		if _, err := m.export(); err != nil {
			return into, err
		}
	}
	return into, nil
}

// sharedMapping is one that has been exported, as a link.Mapping.
type sharedMapping allocation

func (m *sharedMapping) Stale() bool { return m.ended.Load() }

func (m *sharedMapping) ID() link.AllocationID { return link.AllocationID(m.exported.Load().key.id) }

func (m *sharedMapping) Export() (*link.File, error) {
	a := (*allocation)(m)
	fd, err := a.device.ctx.ExportFile(cudrv.Ptr(a.base))
	if err != nil {
		return nil, errors.Join(a.verify(), fmt.Errorf("%w: %w", ErrNotExportable, err))
	}
	file := os.NewFile(uintptr(fd), "GPU memory")
	if err := a.verify(); err != nil { // the driver was asked by address
		return nil, errors.Join(err, file.Close())
	}
	return &link.File{FileInfo: link.FileInfo{ID: m.ID(), Range: a.bytes(), Reservation: a.reservation}, File: file}, nil
}
