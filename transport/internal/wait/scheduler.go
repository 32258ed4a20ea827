package wait

import (
	"math"
	"runtime"
	"runtime/metrics"
	"sync"
	"time"

	"github.com/pinpool/pinpool/internal/cpu"
	"github.com/pinpool/pinpool/internal/lock"
)

// Scheduler is the only way in which time and other goroutines reach the engine,
// so that a simulator can stand in for both. The methods that let others run are
// called without a connection's lock, except StepAside.
type Scheduler interface {
	// Now is the time since some moment in the past.
	Now() time.Duration
	// NewTimer returns a timer that, once it is Reset, runs f on a goroutine of its own.
	NewTimer(f func()) Timer
	// Go runs f on a goroutine of its own.
	Go(f func())
	// Park takes a token from wake, or returns when done is closed.
	Park(wake, done <-chan struct{})
	// StepAside lets through the goroutines that wait for a lock that the caller holds.
	StepAside(held *lock.Mutex)
	// Runnable reports whether some goroutine waits for a processor. It takes as long as a small message.
	Runnable() bool
	// YieldProcessor lets other goroutines run. The caller may go on on any processor.
	YieldProcessor()
	// YieldLocally is the same for those that wait for this processor, with which the caller stays.
	YieldLocally()
	// Nap parks for as short a time as there is.
	Nap()
	// YieldCore lets other threads run.
	YieldCore()
	// Processors is how many goroutines can run at once.
	Processors() int
}

// Timer is the part of time.Timer that the engine uses.
type Timer interface {
	Reset(d time.Duration) bool
	Stop() bool
}

// system is the Go runtime.
type system struct {
	epoch time.Time

	mu       sync.Mutex
	runnable [1]metrics.Sample // guarded by mu
}

func newSystem() *system {
	s := &system{epoch: time.Now()}
	s.runnable[0].Name = "/sched/goroutines/runnable:goroutines"
	s.Runnable() // the first read builds the runtime's tables, which no wait should pay for
	return s
}

func (s *system) Runnable() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	metrics.Read(s.runnable[:])
	return s.runnable[0].Value.Uint64() > 0
}

func (s *system) Now() time.Duration       { return time.Since(s.epoch) }
func (*system) NewTimer(f func()) Timer    { return time.AfterFunc(math.MaxInt64, f) }
func (*system) Go(f func())                { go f() }
func (*system) StepAside(held *lock.Mutex) { held.StepAside() }
func (*system) YieldProcessor()            { runtime.Gosched() }
func (*system) YieldLocally()              { cpu.YieldLocally() }
func (*system) Nap()                       { time.Sleep(time.Microsecond) }
func (*system) YieldCore()                 { cpu.Yield() }
func (*system) Processors() int            { return runtime.GOMAXPROCS(0) }

func (*system) Park(wake, done <-chan struct{}) {
	select {
	case <-wake:
	case <-done:
	}
}
