package wait

import (
	"slices"
	"sync"
	"time"
)

// A poller looks at many connections in turn and wakes their waiters, so that
// neither a spin nor a system call is paid for each. It does none of their work,
// which a peer may be able to stall. Its goroutine runs while it has connections.
type poller struct {
	process *Process
	loop    func() // a field, since making it for each start would allocate

	mu      sync.Mutex
	added   []*Watch // guarded by mu
	running bool     // guarded by mu

	watched []polled // belongs to the goroutine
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
	p.mu.Lock()
	defer p.mu.Unlock()
	p.added = append(p.added, w)
	if !p.running {
		p.running = true
		p.process.Go(p.loop)
	}
}

// takeAdded reports whether there is anything to watch. If not, the goroutine must end.
func (p *poller) takeAdded() bool {
	now := p.process.Now()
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
	for p.takeAdded() {
		before := len(p.watched)
		p.watched = slices.DeleteFunc(p.watched, func(c polled) bool { return c.watch.visit() })
		s.worked = len(p.watched) < before
		woke, patient := s.worked, s.again(false, basePatience)
		p.watched = slices.DeleteFunc(p.watched, func(c polled) bool {
			quiet := !patient || s.now-c.since > maxPatience
			if quiet {
				c.watch.polled.Store(false)
				c.watch.timer.Reset(0) // which arms the link
			}
			return quiet
		})
		if woke {
			p.process.YieldProcessor()
		} else {
			s.giveWay()
		}
	}
}

// visit wakes the oldest sleeper if a frame has come, and reports whether the
// poller has finished with w.
func (w *Watch) visit() (finished bool) {
	if !w.mu.TryLock() {
		return false
	}
	defer w.mu.Unlock()
	if s := w.sleepers.First(); s != nil && !w.driving && w.link != nil {
		if frame, err := w.link.Peek(); frame == nil && err == nil {
			return false
		}
		s.wake()
	}
	w.polled.Store(false)
	return true
}
