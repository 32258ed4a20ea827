package wait

import (
	"math"
	"runtime"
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
	// NewTimer returns a stopped timer that runs f on a goroutine of its own.
	NewTimer(f func()) Timer
	// Go runs f on a goroutine of its own.
	Go(f func())
	// Park takes a token from wake, or returns when done is closed.
	Park(wake, done <-chan struct{})
	// StepAside lets through the goroutines that wait for a lock that the caller holds.
	StepAside(held *lock.Mutex)
	// YieldProcessor lets other goroutines run.
	YieldProcessor()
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
type system struct{ epoch time.Time }

func (s *system) Now() time.Duration       { return time.Since(s.epoch) }
func (*system) NewTimer(f func()) Timer    { return time.AfterFunc(math.MaxInt64, f) }
func (*system) Go(f func())                { go f() }
func (*system) StepAside(held *lock.Mutex) { held.StepAside() }
func (*system) YieldProcessor()            { runtime.Gosched() }
func (*system) YieldCore()                 { cpu.Yield() }
func (*system) Processors() int            { return runtime.GOMAXPROCS(0) }

func (*system) Park(wake, done <-chan struct{}) {
	select {
	case <-wake:
	case <-done:
	}
}
