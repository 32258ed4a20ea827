package sim

import (
	"fmt"
	"iter"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"time"

	"github.com/pinpool/pinpool/internal/lock"
	"github.com/pinpool/pinpool/transport/internal/wait"
)

const (
	// quietAfter is several of the engine's longest ticks.
	quietAfter = 20 * time.Millisecond
	maxSteps   = 5_000_000
)

// scheduler is a wait.Scheduler that runs one task at a time. Each resumption is a step.
type scheduler struct {
	*rand.Rand
	pace    pace
	domains []*domain

	now, lastActivity time.Duration
	steps, activities int
	tasks             []*task
	current           *task
	spawned           int
	events            []event // soonest first
	quiet             bool

	failure string
	tracing bool
	trace   []string
}

// pace is how a seed interleaves the tasks.
type pace struct {
	processors    int
	stepTime      time.Duration // at most
	handOverEvery int           // chances inside the link
	sharedCores   bool
}

// A domain is the tasks that take one connection's lock. The lock is real, so
// while a suspended task holds it, the others must not run.
type domain struct {
	name   string
	mu     *lock.Mutex
	holder *task
	frozen bool // as by SIGSTOP
}

func (d *domain) locked() bool {
	if d.mu == nil || !d.mu.TryLock() {
		return true
	}
	d.mu.Unlock()
	return false
}

// A task stands for a goroutine.
type task struct {
	name      string
	id        int
	domain    *domain // nil for hardware, and for the director
	resume    func() (struct{}, bool)
	yield     func(struct{}) bool
	ready     func() bool // nil if it waits for nothing
	holdsLock bool
	triesLock bool // a timer that has not begun never waits for the lock
	inBind    bool
	hasBound  bool
}

func (t *task) runnable() bool {
	if d := t.domain; d != nil && (d.frozen || d.holder != nil && !t.holdsLock && !t.triesLock) {
		return false
	}
	return t.ready == nil || t.ready()
}

type event struct {
	at    time.Duration
	do    func()
	timer *timer // if it is one of the engine's
}

func (s *scheduler) oneIn(n int) bool { return n > 0 && s.IntN(n) == 0 }

func pick[T any](s *scheduler, choices ...T) T { return choices[s.IntN(len(choices))] }

// delay is anything from nothing to longer than a waiter spins.
func (s *scheduler) delay() time.Duration { return time.Duration(s.Int64N(1000 << s.IntN(13))) }

func (s *scheduler) log(format string, args ...any) {
	if s.tracing {
		who := fmt.Sprint(s.current.name, s.current.id)
		if d := s.current.domain; d != nil {
			who = d.name + "." + who
		}
		s.trace = append(s.trace, fmt.Sprintf("%12v %-12s %s", s.now, who, fmt.Sprintf(format, args...)))
	}
}

// failf ends the run. It does not return, and does not unwind through the engine either.
func (s *scheduler) failf(format string, args ...any) {
	s.failure = fmt.Sprintf(format, args...)
	s.suspend()
}

// active records that something has moved, so the world is not quiet.
func (s *scheduler) active() { s.lastActivity, s.activities = s.now, s.activities+1 }

func (s *scheduler) spawn(name string, d *domain, f func()) *task {
	s.spawned++
	t := &task{name: name, id: s.spawned, domain: d}
	t.resume, _ = iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			if cause := recover(); cause != nil {
				s.failure = fmt.Sprintf("%v\n%s", cause, debug.Stack())
			}
		}()
		t.yield = yield
		f()
	})
	s.tasks = append(s.tasks, t)
	return t
}

// run returns when all tasks have ended, or after a failure.
func (s *scheduler) run() {
	for len(s.tasks) > 0 && s.failure == "" {
		for len(s.events) > 0 && s.events[0].at <= s.now {
			e := s.events[0]
			s.events = slices.Delete(s.events, 0, 1)
			e.do()
		}
		switch t := s.next(); {
		case s.steps > maxSteps:
			s.failure = "the run never becomes quiet"
		case t != nil:
			s.step(t)
		case !s.quiet && s.onlyTicks():
			s.quiet = true
		case len(s.events) > 0:
			s.now = s.events[0].at
		default:
			s.failure = fmt.Sprintf("the task %s%d never ends", s.tasks[0].name, s.tasks[0].id)
		}
	}
}

func (s *scheduler) next() *task {
	first := s.IntN(len(s.tasks))
	for i := range s.tasks {
		if t := s.tasks[(first+i)%len(s.tasks)]; t.runnable() {
			return t
		}
	}
	return nil
}

// onlyTicks reports whether all that is to come are timers that have long found nothing.
func (s *scheduler) onlyTicks() bool {
	return !slices.ContainsFunc(s.events, func(e event) bool { return e.timer == nil || e.at < s.lastActivity+quietAfter })
}

func (s *scheduler) step(t *task) {
	s.steps++
	s.now += time.Duration(s.Int64N(int64(s.pace.stepTime)))
	s.current, t.ready, t.triesLock, t.holdsLock = t, nil, false, false
	if _, alive := t.resume(); !alive {
		s.tasks = slices.DeleteFunc(s.tasks, func(other *task) bool { return other == t })
	}
	for _, d := range s.domains {
		if d.holder == nil || d.holder == t {
			if d.holder = nil; d.locked() {
				d.holder, t.holdsLock = t, true
			}
		}
	}
}

func (s *scheduler) suspend() { s.current.yield(struct{}{}) }

func (s *scheduler) until(ready func() bool) {
	s.current.ready = ready
	s.suspend()
}

func (s *scheduler) schedule(e event) {
	later, _ := slices.BinarySearchFunc(s.events, e.at+1, func(e event, at time.Duration) int { return int(e.at - at) })
	s.events = slices.Insert(s.events, later, e)
}

func (s *scheduler) after(d time.Duration, do func()) {
	s.schedule(event{at: s.now + d, do: func() { s.lastActivity = s.now; do() }})
}

func (s *scheduler) sleep(d time.Duration) {
	over := false
	s.after(d, func() { over = true })
	s.until(func() bool { return over })
}

// handOver may let others run, now and then for long, as when a thread is preempted.
func (s *scheduler) handOver() {
	switch {
	case !s.oneIn(s.pace.handOverEvery):
	case s.oneIn(200):
		s.sleep(s.delay())
	default:
		s.suspend()
	}
}

// settle returns when the world is quiet.
func (s *scheduler) settle() {
	s.quiet = false
	s.active()
	s.until(func() bool { return s.quiet })
}

func (s *scheduler) Now() time.Duration { return s.now }
func (s *scheduler) Go(f func())        { s.spawn("engine", s.current.domain, f) }
func (s *scheduler) YieldProcessor()    { s.suspend() }
func (s *scheduler) Runnable() bool     { return s.oneIn(3) }
func (s *scheduler) Nap()               { s.suspend() }
func (s *scheduler) YieldLocally()      { s.suspend() }
func (s *scheduler) Processors() int    { return s.pace.processors }

func (s *scheduler) YieldCore() {
	if s.pace.sharedCores {
		s.suspend()
	}
}

func (s *scheduler) StepAside(held *lock.Mutex) {
	if s.oneIn(2) {
		held.Unlock()
		defer held.Lock()
	}
	s.suspend()
}

func (s *scheduler) Park(wake, done <-chan struct{}) {
	s.until(func() bool { return len(wake) > 0 || isClosed(done) })
	if len(wake) > 0 && (!isClosed(done) || s.oneIn(2)) {
		<-wake
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

type timer struct {
	s    *scheduler
	fire func()
}

func (s *scheduler) NewTimer(f func()) wait.Timer {
	d := s.current.domain
	return &timer{s, func() { s.spawn("timer", d, f).triesLock = true }}
}

func (t *timer) Stop() bool {
	before := len(t.s.events)
	t.s.events = slices.DeleteFunc(t.s.events, func(e event) bool { return e.timer == t })
	return len(t.s.events) < before
}

func (t *timer) Reset(d time.Duration) bool {
	pending := t.Stop()
	t.s.schedule(event{t.s.now + d, t.fire, t})
	return pending
}
