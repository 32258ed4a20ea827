package stream

import (
	"context"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// A deadline is the context of one direction's calls. Moving it only moves a timer, so it
// reaches a call that is waiting, and a new context is needed only after it has passed.
type deadline struct {
	current atomic.Pointer[context.Context] // stored under mu

	mu     sync.Mutex // guards the rest
	cancel context.CancelCauseFunc
	at     time.Time // zero if there is none
	timer  *time.Timer
	ended  bool
}

// context returns one whose cause, once it has ended, is the error for the caller.
func (d *deadline) context() context.Context { return *d.current.Load() }

func (d *deadline) renew() {
	ctx, cancel := context.WithCancelCause(context.Background())
	d.cancel = cancel
	d.current.Store(&ctx)
}

func (d *deadline) set(at time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.ended {
		d.at = at
		d.update()
	}
}

// update brings the context and the timer in line with d.at. mu is held.
func (d *deadline) update() {
	if d.at.IsZero() {
		d.revive()
		d.stopTimer()
		return
	}
	left := time.Until(d.at)
	if left <= 0 {
		d.cancel(os.ErrDeadlineExceeded)
		d.stopTimer()
		return
	}
	if d.revive(); d.timer == nil {
		d.timer = time.AfterFunc(left, d.tick)
	} else {
		d.timer.Reset(left)
	}
}

func (d *deadline) revive() {
	if d.context().Err() != nil {
		d.renew()
	}
}

func (d *deadline) stopTimer() {
	if d.timer != nil {
		d.timer.Stop()
	}
}

// tick looks at the time again, since the deadline may have moved while the timer fired.
func (d *deadline) tick() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.ended {
		d.update()
	}
}

// end fails the calls that wait, and all later ones, with cause.
func (d *deadline) end(cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ended = true
	d.stopTimer()
	d.revive() // to replace an earlier cause
	d.cancel(cause)
}
