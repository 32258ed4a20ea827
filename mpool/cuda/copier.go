package cuda

import (
	"cmp"
	"errors"
	"sync"
	"time"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/hostchunk"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/refusal"
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/rcache"
)

// copier implements link.Copier.
type copier struct {
	queue    queue
	importer *Importer
	mirror   mirror
	last     *mapping // spares a run of messages from one allocation the lookup

	unopened refusal.Memo[importKey]
	unpinned refusal.Memo[*hostchunk.Chunk]

	copies []*deviceCopy // all that were made
	spares spare.Stack[*deviceCopy]
}

// NewCopier implements link.Sharer.
func (backend) NewCopier(device rcache.Device, peer link.Exporter) (link.Copier, error) {
	d := deviceOf(device)
	importer, err := NewImporter(d, ImportConfig{})
	if err != nil {
		return nil, err
	}
	importer.closeAside, importer.hasEnded = true, func(id AllocationID) bool { return peer.Freed(link.AllocationID(id)) }
	s, err := d.takeStream()
	if err != nil {
		return nil, err
	}
	return &copier{
		queue: queue{device: d, stream: s}, importer: importer,
		mirror: mirror{device: d, peer: peer, shown: map[*link.File]cudrv.Ptr{}, reservations: map[rcache.Range]*reservation{}},
	}, nil
}

func (c *copier) Start(order *link.DeviceCopy) (_ link.Transfer, slow, err error) {
	t, ok := c.spares.Take()
	if !ok {
		t = &deviceCopy{copier: c}
		c.copies = append(c.copies, t)
	}
	t.order = order
	err = t.reach(link.Quick)
	slow = t.job.slowness(max(order.To.Pieces, order.From.Pieces))
	switch {
	case err == nil:
		c.queue.feed(&t.job)
	case errors.Is(err, link.ErrSlow):
		t.prepareAside()
	default:
		t.end()
		return nil, nil, err
	}
	return t, slow, nil
}

func (c *copier) Forget(id link.AllocationID) (closeIt func()) {
	closeImports := c.importer.forget(AllocationID(id))
	if closeImports != nil || !c.mirror.inUse() {
		return closeImports
	}
	return func() { c.mirror.catchUp(false) }
}

func (c *copier) Close() {
	_ = c.queue.drain() // a dead context copies no more either
	c.queue.device.streams.Put(c.queue.stream)
	for _, t := range c.copies {
		if !t.abandon() {
			t.letGo()
		}
	}
	go func() { // closing an import waits for kernels, and nothing can be done about one that will not close
		c.mirror.catchUp(true)
		_ = c.importer.Close()
	}()
}

// deviceCopy implements link.Transfer and link.Alarm.
type deviceCopy struct {
	copier *copier
	order  *link.DeviceCopy // nil while it is a spare
	job    job
	holds

	// Opening, mapping and pinning take milliseconds, so they are left to a goroutine, which has the fields above meanwhile.
	aside     bool
	mu        sync.Mutex // guards the rest
	preparing bool
	abandoned bool
	wake      func()
}

func (t *deviceCopy) prepareAside() {
	t.aside, t.preparing, t.wake = true, true, nil
	go func() {
		t.releaseHolds()
		t.job.err = t.reach(link.Full)
		t.mu.Lock()
		t.preparing = false
		abandoned, wake := t.abandoned, t.wake
		t.mu.Unlock()
		if abandoned {
			t.letGo()
		} else if wake != nil {
			wake()
		}
	}()
}

// whilePreparing calls f, if that goroutine is still at work.
func (t *deviceCopy) whilePreparing(f func()) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.preparing {
		f()
	}
	return t.preparing
}

func (t *deviceCopy) abandon() bool { return t.whilePreparing(func() { t.abandoned = true }) }

func (t *deviceCopy) WakeAtEnd(wake func()) bool {
	if t.aside {
		return t.whilePreparing(func() { t.wake = wake })
	}
	return t.copier.queue.wakeAtEnd(wake)
}

func (t *deviceCopy) Poll() (link.Progress, error) {
	if t.aside = t.aside && t.whilePreparing(func() {}); t.aside {
		return link.Unsignalled, nil
	}
	progress, err := t.copier.queue.step(&t.job)
	if progress != link.Finished {
		return progress, nil
	}
	if errors.Is(err, errOutOfReach) {
		err = t.explainReach()
	}
	t.end()
	return link.Finished, err
}

// explainReach tells a lie from virtual memory that could not be mapped, or was taken back under a withdrawn message.
func (t *deviceCopy) explainReach() error {
	if t.layout == nil {
		return link.Violation("%v", errOutOfReach)
	}
	return cmp.Or(t.layout.failure, errNotMirrored)
}

var errNotMirrored = errors.New("cuda: some of the peer's virtual memory is not mapped here: the peer has freed it, " +
	"or this process had no descriptor to spare for it; raise ulimit -n")

func (t *deviceCopy) letGo() {
	if t.order != nil {
		t.releaseHolds()
		t.order.Return()
		t.order = nil
		t.job.reset()
	}
}

func (t *deviceCopy) end() {
	t.letGo()
	t.copier.spares.Put(t)
}

// remember keeps a failure from being tried for every message, unless it says more about the moment than about the memory.
func remember[K comparable](memo *refusal.Memo[K], what K, err error) {
	if err != nil && !errors.Is(err, cudrv.Capturing) && !errors.Is(err, cudrv.OutOfMemory) {
		memo.Remember(what, err, time.Second)
	}
}
