package wait

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Group is many connections that one goroutine waits for. It polls those that have had work of
// late, as the process's poller does, and leaves the others to their armed links, which cost nothing.
type Group struct {
	process      *Process
	news, parked atomic.Bool
	token        chan struct{}

	mu      sync.Mutex // comes after a connection's lock
	stirred []*Member  // guarded by mu
	hasNew  atomic.Bool

	polled  []*Member // belongs to the goroutine in Await
	rounds  uint
	lastNap time.Duration
}

// A Member is a connection in a Group. The connection's lock guards it, and is held by the callers of its methods.
type Member struct {
	group    *Group
	watch    *Watch
	expected int // events
	state    memberState
	lastWork time.Duration // belongs to the goroutine in Await
}

type memberState uint8

const (
	ignored memberState = iota
	polling             // between two calls of Await, the connection's timer looks after it
	resting             // the connection arms its link whenever nobody drives it
)

// Init prepares g.
func (g *Group) Init(p *Process) { g.process, g.token = p, make(chan struct{}, 1) }

// Ready reports whether Init was called.
func (g *Group) Ready() bool { return g.process != nil }

// Join prepares m.
func (m *Member) Join(g *Group, w *Watch) { m.group, m.watch = g, w }

// Leave is for a group that will not wait again.
func (m *Member) Leave() { m.become(ignored) }

// Expect changes the number of events that the group waits for, and stirs.
func (m *Member) Expect(more int) {
	m.expected += more
	m.Stir()
}

// Stir has the group poll the connection.
func (m *Member) Stir() {
	if m.state == polling {
		return
	}
	m.become(polling)
	g := m.group
	g.mu.Lock()
	g.stirred = append(g.stirred, m)
	g.hasNew.Store(true)
	g.mu.Unlock()
	g.wake()
}

func (m *Member) become(state memberState) {
	if m.state == resting {
		m.watch.resting--
	}
	if m.state = state; state == resting {
		m.watch.resting++
	}
}

// Signal makes Await return. Any goroutine may call it.
func (g *Group) Signal() {
	if !g.news.Load() {
		g.news.Store(true)
		g.wake()
	}
}

func (g *Group) wake() {
	if g.parked.Load() {
		select {
		case g.token <- struct{}{}:
		default:
		}
	}
}

// Await returns when there has been a Signal since it last did, or with the error of ctx. It takes the connections' locks.
func (g *Group) Await(ctx context.Context) error {
	s := spinner{process: g.process}
	defer func() { s.stop() }()
	for first := true; ; first = false {
		worked := g.round(s.idle > nudgeAfter)
		if g.news.Swap(false) {
			return nil
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		patience := min(basePatience+time.Duration(len(g.polled))*armCost, maxStay)
		switch {
		case len(g.polled) == 0 || !s.again(worked, patience):
			s.stop()
			s = spinner{process: g.process}
			g.rest(func(*Member) bool { return true })
			g.park(ctx)
		case worked:
		case s.spinners >= s.processors && min(s.idle, s.now-g.lastNap) > napEvery:
			g.process.Nap() // nobody else would poll the network for the members that rest
			g.lastNap = g.process.Now()
		case first || s.takeTurnToAsk():
			if g.process.Runnable() { // above all a goroutine that the caller has handed an event to
				g.process.YieldProcessor()
			}
		default:
			s.giveWay()
		}
	}
}

// roundsPerLook is how often the connections are polled between two looks for those that have fallen silent.
const roundsPerLook = 64

// round polls each connection that is not in use. If it is late, it nudges the peers.
func (g *Group) round(late bool) (worked bool) {
	if g.hasNew.Load() {
		g.mu.Lock()
		g.polled = append(g.polled, g.stirred...)
		clear(g.stirred)
		g.stirred = g.stirred[:0]
		g.hasNew.Store(false)
		g.mu.Unlock()
	}
	for _, m := range g.polled {
		if m.watch.poll(late) {
			worked, m.lastWork = true, 0
		}
	}
	if g.rounds++; g.rounds%roundsPerLook == 0 {
		now := g.process.Now()
		g.rest(func(m *Member) bool {
			if m.lastWork == 0 {
				m.lastWork = now
			}
			return now-m.lastWork > maxStay
		})
	}
	return worked
}

// rest stops polling the connections that are silent.
func (g *Group) rest(silent func(*Member) bool) {
	g.polled = slices.DeleteFunc(g.polled, func(m *Member) bool {
		if !silent(m) {
			return false
		}
		w := m.watch
		w.mu.Lock()
		defer w.mu.Unlock()
		if m.lastWork, m.state = 0, ignored; m.expected > 0 {
			m.become(resting)
			w.settle()
		}
		return true
	})
}

func (g *Group) park(ctx context.Context) {
	g.parked.Store(true)
	if !g.news.Load() && !g.hasNew.Load() {
		g.process.asleep.Add(1)
		g.process.Park(g.token, ctx.Done())
		g.process.asleep.Add(-1)
	}
	g.parked.Store(false)
}

// poll takes a step for a group, unless somebody is at work.
func (w *Watch) poll(late bool) (worked bool) {
	if !w.mu.TryLock() {
		return false
	}
	defer w.mu.Unlock()
	if w.process.StepAside(w.mu); w.driving || !w.sleepers.Empty() && w.armed {
		return false
	}
	w.Disarm()
	if worked = w.Step(nil); late && w.link != nil && w.worker.AwaitsPeer() {
		w.link.Nudge()
	}
	w.Leave()
	return worked
}
