package verbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/rcache"
)

// adapter is what the connections on one device share.
type adapter struct {
	adapterKey
	users int // guarded by adapters

	device       *rdma.Device
	domain       ibv.Domain
	limits       ibv.DeviceLimits
	monitor      *ibv.Monitor
	tellsDrained atomic.Bool     // the monitor has heard that of some queue pair
	life         context.Context // ends, with the cause, when the device fails
	die          context.CancelCauseFunc

	frames   *rdma.Pool // buffers for receives, and for sends until they complete
	flags    *rdma.Pool // which peers can read
	slots    int        // for receives
	shared   *ibv.SharedReceives
	receives *receiveSlots // of shared; both are nil if the device has no such queues

	mu        sync.Mutex           // comes before a group's
	groups    []*group             // guarded by mu
	vector    int                  // of the next group; guarded by mu
	gpuCaches map[gpuKey]*gpuCache // guarded by mu
}

type adapterKey struct {
	name  string
	given *rdma.Device // nil if the device is ours to open and close
}

var adapters = struct {
	sync.Mutex
	open map[adapterKey]*adapter
}{open: map[adapterKey]*adapter{}}

// useAdapter returns the adapter for key, which the caller must release.
func useAdapter(key adapterKey) (*adapter, error) {
	adapters.Lock()
	defer adapters.Unlock()
	a := adapters.open[key]
	if a == nil || a.life.Err() != nil {
		a = &adapter{adapterKey: key, device: key.given, gpuCaches: map[gpuKey]*gpuCache{}}
		a.life, a.die = context.WithCancelCause(context.Background())
		if err := a.open(); err != nil {
			if key.given != nil && errors.Is(err, syscall.EIO) {
				err = fmt.Errorf("%w; if the card was reset, close Config.Device and open it again", err)
			}
			return nil, errors.Join(err, a.close())
		}
		adapters.open[key] = a
		go a.watch()
	}
	a.users++
	return a, nil
}

func (a *adapter) open() (err error) {
	if a.given == nil {
		// Nothing here looks at memory before its completion.
		if a.device, err = rdma.Open(a.name, rdma.Config{RelaxedOrdering: true}); err != nil {
			return err
		}
	}
	if a.domain = (ibv.Domain{Pointer: a.device.PD(), Relaxed: a.device.Config().RelaxedOrdering}); a.domain.Pointer == nil {
		return fmt.Errorf("verbs: Config.Device: %w", rdma.ErrClosed)
	}
	if a.limits, err = a.domain.Limits(); err != nil {
		return fmt.Errorf("verbs: %s: %w", a.name, err)
	}
	if a.limits.MaxReads < 1 {
		return fmt.Errorf("verbs: %s has no RDMA reads; choose another with Config.DeviceName: %w", a.name, errors.ErrUnsupported)
	}
	if a.given == nil {
		a.monitor, err = a.domain.Monitor()
	} else {
		a.monitor, err = ibv.NewMonitor(a.name) // the events of its context are the program's
	}
	if err != nil {
		return fmt.Errorf("verbs: watching %s: %w", a.name, err)
	}
	// Four connections at full speed fill the shared buffers. Beyond that, senders' cards retry.
	fastest := slices.MaxFunc(a.device.Info().Ports, func(p, q rdma.Port) int { return cmp.Compare(p.Gbps(), q.Gbps()) })
	a.slots = 4 * (sizesFor(fastest).depth + controlSlots)
	// Chunks are small, since the usual memlock limit is 8 MiB. The limits that bind are those of the device's cache.
	const room, sendSlots = 1 << 40, 32
	chunk := ((a.slots+sendSlots)*slotSize/os.Getpagesize() + 1) * os.Getpagesize()
	if a.frames, err = rdma.NewPool(a.device, rdma.PoolConfig{Config: mpool.Config{ChunkSize: chunk, MaxBytes: room}}); err != nil {
		return err
	}
	a.flags, err = rdma.NewPool(a.device, rdma.PoolConfig{Config: mpool.Config{ChunkSize: 256 << 10, MaxBytes: room}, Remote: access.RemoteRead})
	return err
}

// sharedReceives makes them for the first connection. It returns nil if the device has none. mu is held.
func (a *adapter) sharedReceives() (_ *receiveSlots, err error) {
	slots := min(a.slots, a.limits.MaxSharedReceives, int(a.device.MaxRegionBytes()/slotSize))
	if a.receives != nil || slots == 0 {
		return a.receives, nil
	}
	err = a.makeRoomFor("a shared receive queue", func() (err error) {
		a.shared, err = a.domain.NewSharedReceives(slots)
		return err
	})
	if err == nil {
		a.receives, err = newReceiveSlots(a.frames, a.shared, slots)
	}
	if err != nil {
		return nil, errors.Join(err, a.dropShared())
	}
	return a.receives, nil
}

// dropShared follows the last connection. The next gets a full queue, whatever the card may have lost of this one.
func (a *adapter) dropShared() error {
	if a.shared == nil {
		return nil
	}
	err := a.shared.Close()
	if err == nil { // otherwise the device may still write to the buffers
		a.receives.free()
	}
	a.shared, a.receives = nil, nil
	return err
}

// makeRoomFor trims the cache if it must: a card's queues are pinned memory too, and
// the cache may have taken all that the memlock limit allows.
func (a *adapter) makeRoomFor(what string, create func() error) error {
	err := create()
	if errors.Is(err, syscall.ENOMEM) {
		a.device.Cache().Trim()
		err = create()
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.ENOMEM) && rcache.MemlockBudget() > 0:
		return fmt.Errorf("%w for %s; raise it with `ulimit -l`: %w", rdma.ErrMemlock, what, err)
	default:
		return fmt.Errorf("verbs: making %s on %s: %w", what, a.name, err)
	}
}

// watch ends the connections of a port that goes down, and of a device that fails.
func (a *adapter) watch() {
	for e, err := a.monitor.Next(); err == nil; e, err = a.monitor.Next() {
		switch e.Kind {
		case ibv.PortDown:
			a.failLinks(int(e.Subject), a.portDown(int(e.Subject)))
		case ibv.Drained:
			a.tellsDrained.Store(true)
			a.eachGroup(func(g *group) { g.drained(e.Subject) })
		case ibv.DeviceFatal:
			a.die(deviceGone(a.name))
			a.failLinks(anyPort, context.Cause(a.life))
			a.device.Cache().Trim()
			return
		}
	}
}

func deviceGone(name string) error {
	return fmt.Errorf("%w: %w: %s has failed or was reset; see the kernel's log, and connect again", link.ErrPeerLost, rdma.ErrNoDevice, name)
}

func (a *adapter) portDown(port int) error {
	return fmt.Errorf("%w: %w: port %d of %s has gone down; connect again when it is back", link.ErrPeerLost, rdma.ErrPortDown, port, a.name)
}

// causeOf looks behind the loss of a peer, which can show before the event that explains it.
func (a *adapter) causeOf(symptom error, port int) error {
	if !errors.Is(symptom, link.ErrPeerLost) {
		return symptom
	}
	if _, err := rdma.ActivePorts(a.name, port); errors.Is(err, rdma.ErrPortDown) {
		symptom = a.portDown(port)
	}
	return cmp.Or(context.Cause(a.life), symptom)
}

const anyPort = 0

func (a *adapter) failLinks(port int, cause error) {
	a.eachGroup(func(g *group) {
		g.poll() // frames that have arrived are still delivered
		g.tellAll(port, cause)
	})
}

// eachGroup calls f under the group's lock.
func (a *adapter) eachGroup(f func(*group)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, g := range a.groups {
		g.mu.Lock()
		f(g)
		g.mu.Unlock()
	}
}

func (a *adapter) release() error {
	adapters.Lock()
	defer adapters.Unlock()
	if a.users--; a.users > 0 {
		_, err := a.frames.Trim()
		_, flagsErr := a.flags.Trim()
		return errors.Join(err, flagsErr)
	}
	if adapters.open[a.adapterKey] == a {
		delete(adapters.open, a.adapterKey)
	}
	return a.close()
}

func (a *adapter) close() (err error) {
	if a.monitor != nil {
		err = a.monitor.Close()
	}
	err = errors.Join(err, a.dropShared())
	for _, c := range a.gpuCaches {
		err = errors.Join(err, c.cache.Close())
	}
	for _, pool := range []*rdma.Pool{a.frames, a.flags} {
		if pool != nil {
			err = errors.Join(err, pool.Close())
		}
	}
	if a.device != a.given {
		err = errors.Join(err, a.device.Close())
	} else if a.given != nil && a.life.Err() != nil {
		a.given.Cache().Trim() // what connections still held when it failed
	}
	return err
}
