package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"syscall"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/lock"
)

const (
	// groupEntries is the size of a group's completion queue. Cards round one more than that up to a power of two.
	groupEntries = 4095
	// Up to a group for each processor, another is made once all have this many links.
	fewLinks = 4
	// pollBatch is how many completions one call takes from the device.
	pollBatch = 32
)

// A group is some links that share a completion queue. Whichever of them polls it sorts what it finds
// into the mailboxes of all. The group's goroutine does that for those that sleep.
type group struct {
	device string
	cq     *ibv.Completions
	shared *receiveSlots // or nil
	// room is the entries that no link could fill, even if all its requests were flushed. The adapter's lock guards these.
	room, links int

	mu       lock.Mutex // guards the rest, and the mailboxes
	bySerial map[uint32]*mailbox
	byQPN    map[uint32]*mailbox
	serial   uint32
	armed    int  // mailboxes
	onAny    bool // every completion wakes the goroutine
	closed   bool
	batch    [pollBatch]ibv.Completion
	idle     []uint16 // shared slots to be posted
}

// A mailbox is a link's place in a group.
type mailbox struct {
	group   *group
	serial  uint32
	port    int
	entries int           // that it has taken of the group's room
	most    int           // frames that the peer can send before the link looks
	wake    chan struct{} // has room for one

	qpn   uint32        // of the queue pair for frames
	own   *receiveSlots // unless they are shared
	armed bool
	news  news
}

// news is what has happened to a link.
type news struct {
	completed [queueKinds]uint32 // the low bits of the number of the last request that has
	frames    []*arrival
	err       error // follows the frames
	drained   bool  // the queue pair for frames has given back all shared buffers
}

// join gives m a place in the least crowded group that has room, or in a new one.
func (a *adapter) join(m *mailbox, ownSlots int) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	shared, err := a.sharedReceives()
	if err != nil {
		return err
	}
	if shared == nil {
		m.entries += ownSlots
	}
	var g *group
	for _, other := range a.groups {
		if other.room >= m.entries && (g == nil || other.links < g.links) {
			g = other
		}
	}
	if g == nil || g.links >= fewLinks && len(a.groups) < min(runtime.GOMAXPROCS(0), a.limits.Vectors) {
		if fresh, err := a.newGroup(shared, m.entries); err == nil {
			g = fresh
		} else if g == nil {
			return err
		}
	}
	g.room, g.links = g.room-m.entries, g.links+1
	g.mu.Lock()
	defer g.mu.Unlock()
	g.serial++
	m.group, m.serial = g, g.serial&serialMask
	g.bySerial[m.serial] = m
	return nil
}

func (a *adapter) newGroup(shared *receiveSlots, need int) (*group, error) {
	entries := min(groupEntries, a.limits.MaxCompletions)
	g := &group{device: a.name, shared: shared, room: entries, bySerial: map[uint32]*mailbox{}, byQPN: map[uint32]*mailbox{}}
	g.idle = make([]uint16, 0, pollBatch)
	if shared != nil {
		g.room -= shared.count
	}
	if g.room < need {
		return nil, fmt.Errorf("verbs: the completion queues of %s hold only %d entries; lower Config.QueueDepth", a.name, entries)
	}
	err := a.makeRoomFor("a completion queue", func() (err error) {
		g.cq, err = a.domain.NewCompletions(entries, a.vector%a.limits.Vectors)
		return err
	})
	if err != nil {
		return nil, err
	}
	a.groups, a.vector = append(a.groups, g), a.vector+1
	go g.run()
	return g, nil
}

// leave follows the destruction of m's queue pairs. The last to leave a group closes it.
func (a *adapter) leave(m *mailbox) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	g := m.group
	g.room, g.links = g.room+m.entries, g.links-1
	g.mu.Lock()
	g.poll() // some providers leave a destroyed queue pair's completions, which its room was for
	delete(g.bySerial, m.serial)
	m.setArmed(false)
	g.closed = g.links == 0
	g.mu.Unlock()
	if g.links > 0 {
		return nil
	}
	a.groups = slices.DeleteFunc(a.groups, func(other *group) bool { return other == g })
	if len(a.groups) == 0 {
		return errors.Join(g.cq.Close(), a.dropShared())
	}
	return g.cq.Close()
}

// run always asks for nudges and failures, and for every completion while a link is armed.
func (g *group) run() {
	for ok := true; ok; ok = g.cq.Sleep() == nil {
		g.mu.Lock()
		if !g.closed {
			g.poll()
			g.ask()
			g.poll()
		}
		g.mu.Unlock()
	}
}

func (g *group) ask() {
	on := ibv.OnSolicited
	if g.onAny = g.armed > 0; g.onAny {
		on = ibv.OnAny
	}
	g.check(g.cq.Arm(on))
}

// poll takes a bounded number of completions, but at least all that had come before it.
func (g *group) poll() {
	for range groupEntries/pollBatch + 1 {
		done, err := g.cq.Poll(g.batch[:])
		g.check(err)
		for i := range done {
			g.sort(&done[i])
		}
		if len(g.idle) > 0 {
			g.check(g.shared.post(g.idle))
			g.idle = g.idle[:0]
		}
		if len(done) < pollBatch {
			return
		}
	}
}

func (g *group) sort(c *ibv.Completion) {
	if c.ID >= receiveID {
		g.received(g.byQPN[c.QPN], c)
		return
	}
	serial, kind, number := parseSendID(c.ID)
	if m := g.bySerial[serial]; m != nil {
		m.news.completed[kind] = number
		m.tell(errorOf(c.Status), false)
	}
}

// received takes a nil m for a link that has gone.
func (g *group) received(m *mailbox, c *ibv.Completion) {
	slot, slots := uint16(c.ID-receiveID), g.shared
	if slots != nil {
		g.idle = append(g.idle, slot)
	}
	switch {
	case m == nil || m.news.err != nil:
	case c.Status != ibv.Success:
		m.tell(errorOf(c.Status), false)
	case len(m.news.frames) == m.most:
		m.tell(link.Violation("a frame without a credit"), false)
	default:
		frame := newArrival(cmp.Or(slots, m.own).slot(slot)[:c.Len])
		m.news.frames = append(m.news.frames, frame)
		var err error
		if slots == nil {
			err = deviceError(g.device, m.own.post(append(g.idle, slot)))
		}
		m.tell(err, c.Len > 0 && frameType(frame.bytes[0]) == nudgeFrame)
	}
}

var errNoAnswer = errors.New("its RDMA device does not answer")

func errorOf(s ibv.Status) error {
	switch s {
	case ibv.Success:
		return nil
	case ibv.RetryExceeded:
		return fmt.Errorf("%w: %w", link.ErrPeerLost, errNoAnswer)
	case ibv.Flushed:
		return fmt.Errorf("%w: the device ended the queue pair, after a fault, the loss of its link or a request that it refused", link.ErrPeerLost)
	case ibv.LocalFault, ibv.RemoteFault: // of a device, so the peer is not to blame
		return fmt.Errorf("%w: the device reports: %v; check the link and the kernel's log", link.ErrPeerLost, s)
	case ibv.RemoteAccess:
		// The kernel can end a dying process's keys before its queue pair and its
		// socket, so a crash and a lie look the same.
		return fmt.Errorf("%w, or %w", link.ErrPeerLost, link.Violation("its key does not work: %v", s))
	}
	return link.Violation("the device reports: %v", s)
}

func deviceError(device string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.EIO): // what calls give after a reset, which may be before its event
		return fmt.Errorf("%w: %w", deviceGone(device), err)
	}
	return fmt.Errorf("%w: %s failed: %w", link.ErrPeerLost, device, err)
}

func (g *group) check(err error) {
	if err != nil {
		g.tellAll(anyPort, deviceError(g.device, err))
	}
}

func (g *group) tellAll(port int, cause error) {
	for _, m := range g.bySerial {
		if port == anyPort || port == m.port {
			m.tell(cause, false)
		}
	}
}

func (g *group) drained(qpn uint32) {
	if m := g.byQPN[qpn]; m != nil {
		g.poll()
		m.news.drained = true
	}
}

// tell follows news for m, and may add an error to it.
func (m *mailbox) tell(err error, nudged bool) {
	if m.news.err == nil && err != nil {
		m.news.err, nudged = err, true
	}
	if m.armed || nudged {
		m.setArmed(false)
		m.ring()
	}
}

// ring needs no lock.
func (m *mailbox) ring() {
	select {
	case m.wake <- struct{}{}:
	default:
	}
}

func (m *mailbox) setArmed(armed bool) {
	if armed && !m.armed {
		m.group.armed++
	} else if m.armed && !armed {
		m.group.armed--
	}
	m.armed = armed
}

// The methods from here on take the lock.

// arm asks for a ring at the next news, or no longer. The link collects afterwards.
func (m *mailbox) arm(armed bool) {
	g := m.group
	g.mu.Lock()
	defer g.mu.Unlock()
	if m.setArmed(armed); armed && !g.onAny {
		g.ask()
	}
}

// collect polls, and moves the news into a record whose frames have been dealt with.
func (m *mailbox) collect(into *news) {
	m.group.mu.Lock()
	m.group.poll()
	spare := into.frames[:0]
	*into, m.news.frames = m.news, spare
	m.group.mu.Unlock()
}

// receiveFrom has the frames of a queue pair delivered to m.
func (m *mailbox) receiveFrom(qpn uint32, own *receiveSlots) {
	m.group.mu.Lock()
	defer m.group.mu.Unlock()
	m.qpn, m.own, m.group.byQPN[qpn] = qpn, own, m
}

// receiveNoMore comes before that queue pair is destroyed, and its number can be reused.
func (m *mailbox) receiveNoMore() {
	m.group.mu.Lock()
	defer m.group.mu.Unlock()
	if m.group.byQPN[m.qpn] == m {
		delete(m.group.byQPN, m.qpn)
	}
}
