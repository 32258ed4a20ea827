package cuda

import (
	"errors"
	"time"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/refusal"
	"github.com/pinpool/pinpool/internal/spare"
)

// copier implements link.Copier.
type copier struct {
	queue    *queue
	importer *Importer
	last     *mapping // spares a run of messages from one allocation the lookup
	refused  refusal.Memo[importKey]

	copies []*deviceCopy // all that were made
	spares spare.Stack[*deviceCopy]
}

// deviceCopy implements link.Transfer.
type deviceCopy struct {
	copier *copier
	remote *mapping // held while it runs
	number uint64   // in the queue
}

// NewCopier implements link.Backend.
func (backend) NewCopier(s link.Span, freed func(link.AllocationID) bool) (link.Copier, error) {
	d := memoryOf(&s).owner.device
	importer, err := NewImporter(d, ImportConfig{})
	if err != nil {
		return nil, err
	}
	importer.closeAside, importer.hasEnded = true, func(id AllocationID) bool { return freed(link.AllocationID(id)) }
	q, err := newQueue(d)
	if err != nil {
		return nil, err
	}
	return &copier{queue: q, importer: importer}, nil
}

func (c *copier) Start(local link.Span, remote link.Handle, cp link.Copy) (link.Transfer, error) {
	m, src, err := c.hold(&Handle{remote.IPC, remote.Offset, remote.Len, remote.Device, AllocationID(remote.Allocation)})
	if err != nil {
		return nil, err
	}
	dst := Ptr(local.Region.Addr)
	if cp.Write {
		dst, src = src, dst
	}
	number, err := c.queue.start(dst+Ptr(cp.Offset), src+Ptr(cp.Offset), cp.End-cp.Offset)
	if err != nil {
		m.release()
		return nil, err
	}
	t, ok := c.spares.Take()
	if !ok {
		t = new(deviceCopy)
		c.copies = append(c.copies, t)
	}
	*t = deviceCopy{c, m, number}
	return t, nil
}

func (c *copier) hold(h *Handle) (m *mapping, p Ptr, err error) {
	key := h.key()
	if err := c.refused.Recall(func(k importKey) bool { return k == key }); err != nil {
		return nil, 0, err
	}
	switch m, p, err = c.importer.hold(h, c.last); {
	case err == nil:
		c.last = m
	case errors.Is(err, ErrBadHandle):
		err = link.Violation("%v", err)
	// These say more about the moment than about the handle.
	case !errors.Is(err, cudrv.Capturing) && !errors.Is(err, cudrv.OutOfMemory):
		c.refused.Remember(key, err, time.Second)
	}
	return m, p, err
}

func (t *deviceCopy) Poll() (link.Progress, error) {
	switch ended, soon, err := t.copier.queue.poll(t.number); {
	case ended:
		t.end()
		return link.Finished, err
	case soon:
		return link.Working, nil
	}
	return link.Unsignalled, nil
}

func (t *deviceCopy) end() {
	if t.remote != nil {
		t.remote.release()
		t.remote = nil
		t.copier.spares.Put(t)
	}
}

func (c *copier) Forget(id link.AllocationID) (closeIt func()) {
	if idle := c.importer.forget(AllocationID(id)); len(idle) > 0 {
		return func() { closeAll(idle) }
	}
	return nil
}

func (c *copier) Close() {
	c.queue.close()
	for _, t := range c.copies {
		t.end()
	}
	go c.importer.Close() // it waits for kernels, and nothing can be done about a mapping that will not close
}
