package cuda

import (
	"sync/atomic"
	"time"

	"github.com/pinpool/pinpool/internal/cudrv"
)

const (
	// The pause between two queries of an event is this share of the wait so far, within the two bounds.
	// So a wait is noticed 0.2% late at most, and one of a whole second makes under 6,000 queries.
	pauseShare = 512
	minPause   = 250 * time.Nanosecond
	maxPause   = time.Millisecond
)

var epoch = time.Now()

func now() time.Duration { return time.Since(epoch) }

// A poller paces the queries of a caller that asks in a tight loop.
type poller struct{ since, next time.Duration }

func (p *poller) restart() {
	p.since = now()
	p.next = p.since
}

// due reports whether it is time for another query.
func (p *poller) due() bool {
	t := now()
	if t < p.next {
		return false
	}
	p.next = t + min(max((t-p.since)/pauseShare, minPause), maxPause)
	return true
}

// A mark stands for the work that a stream had at one moment. One goroutine at a time uses it.
type mark struct {
	device *Device
	event  cudrv.Event
	kind   markKind
	poller

	holders atomic.Int32 // its user, and its alarm's goroutine
	alarmed bool
	rung    atomic.Bool
}

type markKind uint8

const (
	polled markKind = iota
	waking          // it can have an alarm, and is a little slower
	markKinds
)

func (d *Device) newMark(s cudrv.Stream, kind markKind) (*mark, error) {
	m, ok := d.marks[kind].Take()
	if !ok {
		newEvent := d.ctx.NewEvent
		if kind == waking {
			newEvent = d.ctx.NewWakingEvent
		}
		e, err := newEvent()
		if err != nil {
			return nil, wrap("making an event", err)
		}
		m = &mark{device: d, event: e, kind: kind}
	}
	if err := d.ctx.Record(m.event, s); err != nil {
		d.marks[kind].Put(m)
		return nil, recordError(err)
	}
	m.holders.Store(1)
	m.restart()
	return m, nil
}

// release may be called on nil.
func (m *mark) release() {
	if m != nil && m.holders.Add(-1) == 0 {
		m.alarmed = false
		m.rung.Store(false)
		m.device.marks[m.kind].Put(m)
	}
}

// poll reports whether the work has ended, unless it is too early to ask again. After an error that
// is not cudrv.Sticky, it may still be running.
func (m *mark) poll() (ended bool, err error) {
	if !m.rung.Load() && !m.due() {
		return false, nil
	}
	return m.device.ctx.Query(m.event)
}

// hasRung may be called on nil.
func (m *mark) hasRung() bool { return m != nil && m.rung.Load() }

// Done implements alloc.Fence.
func (m *mark) Done() bool {
	ended, err := m.device.ctx.Query(m.event)
	if ended = ended || cudrv.Sticky(err); ended { // a dead context uses no memory either
		m.release()
	}
	return ended
}

// maxAlarms bounds the threads that sleep in the driver. Further waits are left to a timer.
const maxAlarms = 64

var alarms atomic.Int32

// wakeAtEnd is link.Alarm.WakeAtEnd for a waking mark. A callback of the driver's would need no thread, but
// waits behind the program's own callbacks, and is never called once the context is dead.
func (m *mark) wakeAtEnd(wake func()) bool {
	if !m.alarmed && alarms.Load() < maxAlarms {
		m.alarmed = true
		m.holders.Add(1)
		alarms.Add(1)
		go func() {
			_ = m.device.ctx.Await(m.event) // the next poll meets it again
			alarms.Add(-1)
			m.rung.Store(true)
			m.release()
			wake()
		}()
	}
	return m.alarmed && !m.rung.Load()
}

// drain blocks until one of the package's own streams has no work. It fails only if the context is dead, and then
// nothing runs either. Any other error is outwaited, since the memory of a running copy must not change hands.
func (d *Device) drain(s cudrv.Stream) error {
	for {
		if err := d.ctx.Synchronize(s); err == nil || cudrv.Sticky(err) {
			return err
		}
		time.Sleep(maxPause)
	}
}
