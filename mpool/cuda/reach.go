package cuda

import (
	"errors"

	"github.com/pinpool/pinpool/internal/hostchunk"
	"github.com/pinpool/pinpool/internal/link"
)

// holds keeps both ends of a copy within the GPU's reach.
type holds struct {
	areas   []area
	imports []*mapping
	pins    []pinHandle
	layout  *layout
}

func (h *holds) releaseHolds() {
	for _, m := range h.imports {
		m.release()
	}
	for i := range h.pins {
		h.pins[i].Release()
	}
	if h.layout != nil {
		h.layout.users.Done()
	}
	clear(h.areas)
	clear(h.imports)
	clear(h.pins)
	*h = holds{areas: h.areas[:0], imports: h.imports[:0], pins: h.pins[:0]}
}

// reach makes t's job. With the effort Quick it gives link.ErrSlow rather than open, map or pin anything.
func (t *deviceCopy) reach(effort link.Effort) error {
	o := t.order
	t.job.left, t.job.kernel = o.Len, t.copier.queue.device.kernelFor(t.hasOtherContext())
	for _, r := range [...]*link.Reach{&o.To, &o.From} {
		for i := range r.Areas {
			a, err := t.reachArea(&r.Areas[i], r == &o.To, effort)
			if err != nil {
				return err
			}
			t.areas = append(t.areas, a)
		}
	}
	n := len(o.To.Areas)
	t.job.to.set(o.To.Cursor, o.To.Places, t.areas[:n])
	t.job.from.set(o.From.Cursor, o.From.Places, t.areas[n:])
	return nil
}

// hasOtherContext reports whether some of this process's own memory belongs to another context.
func (t *deviceCopy) hasOtherContext() bool {
	for _, areas := range [...][]link.Area{t.order.To.Areas, t.order.From.Areas} {
		for i := range areas {
			if a, ok := areas[i].Owner.(*allocation); ok && a.otherContext {
				return true
			}
		}
	}
	return false
}

func (t *deviceCopy) reachArea(a *link.Area, writes bool, effort link.Effort) (area, error) {
	switch {
	case a.Owner != nil:
		return anywhere, nil
	case a.Chunk != nil:
		return t.reachChunk(a, effort)
	case a.Handle == nil:
		return area{}, nil
	case a.Handle.Flags&link.Virtual != 0:
		return t.reachVirtual(writes, effort)
	case a.Handle.Len == 0:
		return area{}, nil
	}
	return t.reachImport(a.Handle, effort)
}

func (t *deviceCopy) reachChunk(a *link.Area, effort link.Effort) (area, error) {
	if !a.Chunk.PinnedByPool.Load() {
		pin, err := t.copier.holdPin(a.Chunk, effort)
		if err != nil {
			return area{}, err
		}
		t.pins = append(t.pins, pin)
	}
	t.job.onHost = true
	p, err := t.copier.queue.device.ctx.Locate(a.Chunk.Range.Addr)
	return area{run: run{a.ChunkAddr, uint64(a.Chunk.Range.Len), uint64(p) - a.ChunkAddr}}, wrap("finding pinned memory on the GPU", err)
}

func (c *copier) holdPin(chunk *hostchunk.Chunk, effort link.Effort) (pinHandle, error) {
	d := c.queue.device
	if err := d.mayPin(chunk.Writable); err != nil {
		return pinHandle{}, err
	}
	if pin, ok := tryPin(chunk); ok {
		return pin, nil
	}
	if err := c.unpinned.Recall(func(refused *hostchunk.Chunk) bool { return refused == chunk }); err != nil {
		return pinHandle{}, err
	}
	if effort == link.Quick {
		return pinHandle{}, link.ErrSlow
	}
	pin, err := d.pin(chunk)
	err = wrap("pinning a pool's chunk for the GPU", err)
	remember(&c.unpinned, chunk, err)
	return pin, err
}

func (t *deviceCopy) reachVirtual(writes bool, effort link.Effort) (area, error) {
	switch m := &t.copier.mirror; {
	case t.layout != nil:
	case effort == link.Full:
		t.layout = m.hold()
	default:
		if t.layout = m.tryHold(); t.layout == nil {
			return area{}, link.ErrSlow
		}
	}
	if writes {
		return area{others: t.layout.writable}, nil
	}
	return area{others: t.layout.readable}, nil
}

func (t *deviceCopy) reachImport(from *link.Handle, effort link.Effort) (area, error) {
	c := t.copier
	m, err := c.holdImport(from, effort)
	if err != nil {
		return area{}, err
	}
	t.imports = append(t.imports, m)
	p, err := m.locate(from.Offset, from.Len)
	if err != nil {
		return area{}, link.Violation("%v", err)
	}
	if m.memory.device != c.queue.device || m.memory.otherContext { // the peer is this process
		t.job.kernel = c.queue.device.kernelFor(true)
	}
	return area{run: run{from.Addr, uint64(from.Len), uint64(p) - from.Addr}}, nil
}

func (c *copier) holdImport(h *link.Handle, effort link.Effort) (m *mapping, err error) {
	if effort == link.Quick && c.last != nil && c.last.key.matches(h) && c.last.holdAgain() {
		return c.last, nil
	}
	key := importKey{AllocationID(h.Allocation), h.Device, h.IPC}
	if err := c.unopened.Recall(func(k importKey) bool { return k == key }); err != nil {
		return nil, err
	}
	switch m, err = c.importer.hold(key, effort); {
	case err == nil && effort == link.Quick:
		c.last = m
	case !errors.Is(err, link.ErrSlow):
		remember(&c.unopened, key, err)
	}
	return m, err
}
