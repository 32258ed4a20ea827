package cuda

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/link"
)

// forgetPatience is how long a free waits for one peer.
const forgetPatience = time.Second

// A lane implements link.DeviceLane: it moves one connection's messages by device copies through IPC mappings.
//
// The receiver copies, unless it invites the sender to. A GPU takes far longer to switch between two processes
// than to copy a megabyte, so where pushing is allowed, the same end makes the copies of both directions.
type lane struct {
	peer      link.DevicePeer
	invites   bool
	unwatch   func()
	stopped   chan struct{}
	lastError refusal

	// mu guards the rest against Notice and freeing, which run without the connection's lock.
	mu        sync.Mutex
	gpus      map[*Device]*laneGPU
	announced map[AllocationID]struct{}      // what the peer may have open
	awaited   map[AllocationID]chan struct{} // closed by the peer's answer
	ended     []AllocationID                 // the peer's latest frees
	overdue   bool                           // the peer let a free wait in vain, and has not answered since
}

// laneGPU is what a lane needs in order to copy on one GPU.
type laneGPU struct {
	*queue
	importer *Importer
}

// NewLane implements link.Backend.
func (backend) NewLane(peer link.DevicePeer) link.DeviceLane {
	l := &lane{
		peer:      peer,
		invites:   peer.AllowPush && !peer.SameProcess && (!peer.PeerAllowsPush || !peer.Leader),
		stopped:   make(chan struct{}),
		gpus:      make(map[*Device]*laneGPU),
		announced: make(map[AllocationID]struct{}),
		awaited:   make(map[AllocationID]chan struct{}),
	}
	l.unwatch = OnFree(l.freeing)
	return l
}

// gpu makes a GPU's queue and importer when they are first needed.
func (l *lane) gpu(d *Device) (*laneGPU, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if g := l.gpus[d]; g != nil {
		return g, nil
	}
	importer, err := NewImporter(d, ImportConfig{})
	if err != nil {
		return nil, err
	}
	importer.closeAside, importer.hasEnded = true, l.hasEnded
	q, err := newQueue(d)
	if err != nil {
		return nil, err
	}
	l.gpus[d] = &laneGPU{q, importer}
	return l.gpus[d], nil
}

func (l *lane) allGPUs() []*laneGPU {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Values(l.gpus))
}

// export makes a handle for the peer, which from now on is told when the allocation ends.
func (l *lane) export(m Memory) (Handle, error) {
	h, err := m.owner.handle(m.ptr, m.size)
	if err == nil && !l.peer.SameProcess {
		l.mu.Lock()
		l.announced[h.Allocation] = struct{}{}
		l.mu.Unlock()
	}
	return h, err
}

// freeing tells the peer of an allocation's end, and waits until it has let go, so that the free that follows
// really gives the memory back.
func (l *lane) freeing(id AllocationID) {
	l.mu.Lock()
	if _, ok := l.announced[id]; !ok {
		l.mu.Unlock()
		return
	}
	delete(l.announced, id)
	answered, wait := make(chan struct{}), !l.overdue
	if wait {
		l.awaited[id] = answered
	}
	l.mu.Unlock()

	l.peer.Notify(id.append(nil))
	if !wait {
		return
	}
	select {
	case <-answered:
	case <-l.stopped:
	case <-time.After(forgetPatience):
		l.mu.Lock()
		defer l.mu.Unlock()
		_, l.overdue = l.awaited[id]
		delete(l.awaited, id)
	}
}

// Notice takes the id of an allocation that is about to be freed. It goes from the exporter to the importer,
// which closes its mapping, or will when its copy ends, and sends it back.
func (l *lane) Notice(notice []byte) error {
	if len(notice) != idSize {
		return link.Violation("a device notice of %d bytes", len(notice))
	}
	id := decodeID(notice)
	if id.Process != thisProcess {
		l.forget(id)
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.overdue = false
	if answered := l.awaited[id]; answered != nil {
		close(answered)
		delete(l.awaited, id)
	}
	return nil
}

// forget answers the peer once the mapping is closed. That waits for this process's kernels, which may be waiting
// for the connection, so it has a goroutine of its own.
func (l *lane) forget(id AllocationID) {
	l.noteEnd(id)
	var idle []*mapping
	for _, g := range l.allGPUs() {
		idle = append(idle, g.importer.forget(id)...)
	}
	finish := func() {
		closeAll(idle)
		l.peer.Notify(id.append(nil))
	}
	if len(idle) > 0 {
		go finish()
	} else {
		finish()
	}
}

// noteEnd remembers a free, since its notice can overtake a withdrawn offer of the allocation. There are at most
// as many of those as tickets.
func (l *lane) noteEnd(id AllocationID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ended = append(l.ended[max(len(l.ended)+1-link.Tickets, 0):], id)
}

func (l *lane) hasEnded(id AllocationID) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Contains(l.ended, id)
}

// Stop also closes the mappings, since requests may outlive the connection by long, and a dead peer's memory
// stays on the GPU for as long as it is mapped.
func (l *lane) Stop() {
	select {
	case <-l.stopped:
		return
	default:
	}
	close(l.stopped)
	l.unwatch()
	for _, g := range l.allGPUs() {
		g.drain()
		go g.importer.Close() // nothing can be done about a mapping that will not close
	}
}

func (l *lane) Close() {
	l.Stop()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, g := range l.gpus {
		g.close()
	}
	clear(l.gpus)
}

// A refusal keeps a handle that would not open from being tried for every message.
type refusal struct {
	key   importKey
	err   error
	until time.Duration
}

const refusalLife = time.Second

// passing reports whether err says more about the moment than about the handle.
func passing(err error) bool {
	return errors.Is(err, cudrv.Capturing) || errors.Is(err, cudrv.OutOfMemory)
}

// hold is Importer.hold for a handle from the peer.
func (l *lane) hold(g *laneGPU, h *Handle, last *mapping) (*mapping, Ptr, error) {
	if h.Allocation.Process == thisProcess && !l.peer.SameProcess {
		return nil, 0, link.Violation("it passes off this process's device memory as its own")
	}
	if r := &l.lastError; r.err != nil && r.key == h.key() && now() < r.until {
		return nil, 0, r.err
	}
	m, p, err := g.importer.hold(h, last)
	if err != nil && !passing(err) {
		l.lastError = refusal{h.key(), err, now() + refusalLife}
	}
	return m, p, err
}
