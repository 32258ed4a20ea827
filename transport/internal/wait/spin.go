package wait

import (
	"sync/atomic"
	"time"
)

const (
	// pollsPerLook is how often the link is polled between two looks at the clock
	// and the context, so that a prompt reply meets neither.
	pollsPerLook = 64

	// basePatience is above the time that a parked peer takes to wake. Were it
	// below, two processes that had once both parked would go on doing so.
	basePatience = 100 * time.Microsecond
	maxPatience  = 2 * time.Millisecond

	// nudgeAfter is how long a peer gets to come to a frame by itself.
	nudgeAfter = 20 * time.Microsecond

	// askEvery is how often the spinners of a process ask whether a goroutine could run.
	askEvery = 20 * time.Microsecond

	// turnTime is about what one spinner takes to look and give way to the next.
	turnTime = 400 * time.Nanosecond
	// yieldAfter is how long spinners keep a core that nobody else seemed to want.
	yieldAfter = 8 * time.Microsecond
	// A yield that takes longer than yieldUsed let another thread run, and one
	// that takes longer than yieldLost met a thread that does not yield back.
	yieldUsed = 2 * time.Microsecond
	yieldLost = time.Millisecond
	// noYieldFor is how long spinners park early instead of yielding after that.
	noYieldFor = 20 * time.Millisecond
)

// A Process is what the waiters of all connections share.
type Process struct {
	Scheduler
	poller poller

	// What its spinners know about each other, and about other threads on their
	// cores. It only steers their timing.
	spinners     atomic.Int32 // that have looked at least once; the poller is one
	asleep       atomic.Int32 // waiters that need the netpoller
	lastTurn     atomic.Int64 // when a spinner last found work or yielded its core
	sharesCore   atomic.Bool  // that yield let another thread run, which may be the peer
	noYieldUntil atomic.Int64
	lastAsked    atomic.Int64 // whether a goroutine could run
}

// ThisProcess runs on the Go runtime.
var ThisProcess = NewProcess(newSystem())

// NewProcess returns a process that runs on s.
func NewProcess(s Scheduler) *Process {
	p := &Process{Scheduler: s}
	p.poller.init(p)
	return p
}

// A spinner paces one stretch of polling.
type spinner struct {
	process    *Process
	worked     bool          // since the last look
	processors int32         // 0 before the first look
	lastWork   time.Duration // or the first look
	paused     bool          // at least once
	insists    bool          // on yielding its core, where others would park

	// What the last look saw.
	now, idle time.Duration
	spinners  int32
	mayYield  bool
}

// again reports whether to go on. Unless there was work, it looks around.
func (s *spinner) again(worked bool, patience time.Duration) bool {
	if s.worked = s.worked || worked; worked {
		return true
	}
	p := s.process
	s.now = p.Now()
	if s.processors == 0 {
		s.processors, s.worked = int32(p.Processors()), true
		p.spinners.Add(1)
	}
	if s.worked {
		s.worked, s.lastWork = false, s.now
		p.lastTurn.Store(int64(s.now))
	}
	s.idle, s.spinners, s.mayYield = s.now-s.lastWork, p.spinners.Load(), s.insists || int64(s.now) >= p.noYieldUntil.Load()
	// While every processor spins, the runtime does not poll the network.
	if !s.mayYield || s.spinners >= s.processors && p.asleep.Load() > 0 {
		patience = min(patience, yieldAfter+8*s.lap())
	}
	return s.idle <= patience
}

// lap is about how long it takes until all other spinners have had a turn.
func (s *spinner) lap() time.Duration { return time.Duration(s.spinners-1) * turnTime }

// outnumbered reports whether other spinners have all the processors.
func (s *spinner) outnumbered() bool { return s.spinners > s.processors }

// crowded is outnumbered, if the waiters that have left it to the poller count too.
func (s *spinner) crowded() bool { return s.spinners+s.process.poller.count.Load() > s.processors }

// contended reports whether others need the processor or the core.
func (s *spinner) contended() bool {
	return s.outnumbered() || s.mayYield && s.process.sharesCore.Load()
}

// mustYieldCore puts other goroutines first: the core goes only after all have found nothing.
func (s *spinner) mustYieldCore() bool {
	quiet := s.lap()
	if !s.process.sharesCore.Load() {
		quiet += yieldAfter
	}
	return s.mayYield && s.now-time.Duration(s.process.lastTurn.Load()) >= quiet
}

func (s *spinner) mustGiveWay() bool { return s.spinners >= s.processors || s.mustYieldCore() }

// takeTurnToAsk reports whether it is time to ask the runtime for runnable goroutines, and for this spinner to do it.
func (s *spinner) takeTurnToAsk() bool {
	last := s.process.lastAsked.Load()
	return s.now-time.Duration(last) >= askEvery && s.process.lastAsked.CompareAndSwap(last, int64(s.now))
}

// giveWay lets other threads and goroutines run, if they may need to.
func (s *spinner) giveWay() {
	p := s.process
	if s.mustYieldCore() {
		p.YieldCore()
		back := p.Now()
		p.lastTurn.Store(int64(back))
		p.sharesCore.Store(back-s.now > yieldUsed)
		if back-s.now > yieldLost {
			p.noYieldUntil.Store(int64(back + noYieldFor))
		}
	}
	if s.spinners >= s.processors {
		p.YieldLocally()
	}
}

func (s *spinner) stop() {
	if s.processors != 0 {
		s.process.spinners.Add(-1)
	}
}
