package wait

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// armCost is about what it costs both processes to arm a connection and wake it
	// again. The poller's patience grows by that for each connection that it has.
	armCost = 30 * time.Microsecond
	// maxStay is how long it keeps a silent connection while others are busy.
	maxStay = 20 * time.Millisecond

	// With more than a few connections it yields its core even to threads that do not yield
	// back. Those are likely to be its peers, whose work it waits for.
	fewConnections = 4
	// With many, one round of them takes as long as a nap can, so it naps to have goroutines stolen.
	manyConnections = 32
	napEvery        = 200 * time.Microsecond
)

// A poller looks at many connections in turn and wakes their waiters, so that
// neither a spin nor a system call is paid for each. It does none of their work,
// which a peer may be able to stall. Its goroutine runs while it has connections.
type poller struct {
	process *Process
	loop    func()       // a field, since making it for each start would allocate
	count   atomic.Int32 // of its connections

	mu      sync.Mutex
	added   []*Watch // guarded by mu
	running bool     // guarded by mu

	// These belong to the goroutine.
	watched []polled
	lastNap time.Duration
}

type polled struct {
	watch *Watch
	since time.Duration
}

func (p *poller) init(process *Process) { p.process, p.loop = process, p.run }

// add takes on a connection whose waiter is about to park. The caller holds its lock.
func (p *poller) add(w *Watch) {
	if w.polled.Swap(true) {
		return
	}
	p.count.Add(1)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.added = append(p.added, w)
	if !p.running {
		p.running = true
		p.process.Go(p.loop)
	}
}

// takeAdded reports whether there is anything to watch. If not, the goroutine must end.
func (p *poller) takeAdded(now time.Duration) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, w := range p.added {
		p.watched = append(p.watched, polled{w, now})
	}
	clear(p.added)
	p.added, p.running = p.added[:0], len(p.watched) > 0
	return p.running
}

func (p *poller) run() {
	s := spinner{process: p.process}
	defer s.stop()
	for now := p.process.Now(); p.takeAdded(now); now = p.process.Now() {
		n := len(p.watched)
		patience := min(basePatience+time.Duration(n)*armCost, maxStay)
		s.insists = n > fewConnections
		woke := p.drop(func(c polled) bool { return c.watch.visit(s.idle > patience/2 || now-c.since > firstTick) })
		s.worked = woke
		patient := s.again(false, patience)
		p.drop(func(c polled) bool {
			quiet := !patient || s.now-c.since > maxStay
			if quiet {
				c.watch.polled.Store(false)
				c.watch.timer.Reset(0) // which arms the link
			}
			return quiet
		})
		if woke {
			p.process.YieldLocally()
		} else {
			s.giveWay()
		}
		if n > manyConnections {
			p.nap(now)
		}
	}
}

// drop reports whether it has found a connection to be finished with.
func (p *poller) drop(finished func(polled) bool) bool {
	before := len(p.watched)
	if p.watched = slices.DeleteFunc(p.watched, finished); len(p.watched) == before {
		return false
	}
	p.count.Add(int32(len(p.watched) - before))
	return true
}

// nap lets this processor take goroutines from one whose thread has lost its core. The
// runtime looks for those only when nothing else can run, and a goroutine that yields can.
func (p *poller) nap(now time.Duration) {
	if now-p.lastNap < napEvery {
		return
	}
	if p.lastNap = now; p.process.Runnable() {
		p.process.Nap()
	}
}

// visit wakes the oldest sleeper if a frame has come, and reports whether the
// poller has finished with w. If none has, and it is late, it nudges the peer.
func (w *Watch) visit(late bool) (finished bool) {
	if !w.mu.TryLock() {
		return false
	}
	defer w.mu.Unlock()
	if s := w.sleepers.First(); s != nil && !w.driving && w.link != nil {
		if frame, err := w.link.Peek(); frame == nil && err == nil {
			if late {
				w.nudge(s.waiter)
			}
			return false
		}
		s.wake()
	}
	w.polled.Store(false)
	return true
}
