package cuda

import (
	"time"

	"github.com/pinpool/pinpool/internal/cudrv"
)

const (
	// The pause between two queries of an event is this share of the wait so far, within the two bounds.
	// So a wait is noticed under 1% late, and one of a whole second makes under 2,000 queries.
	pauseShare = 128
	minPause   = time.Microsecond
	maxPause   = time.Millisecond
)

var epoch = time.Now()

func now() time.Duration { return time.Since(epoch) }

// A poller watches an event for a caller that asks in a tight loop.
type poller struct {
	event       cudrv.Event
	since, next time.Duration
}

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

// hasEnded reports whether the work behind one of the package's own events has ended. If that is because the
// context is dead, it also returns the error. Any other error means that the work may still run.
func (d *Device) hasEnded(e cudrv.Event) (bool, error) {
	done, err := d.ctx.Query(e)
	if cudrv.Sticky(err) {
		return true, err
	}
	return done, nil
}

// A queue runs device copies in order, and learns of their end through one event for all that are in flight.
// It is not safe for concurrent use.
type queue struct {
	device *Device
	stream cudrv.Stream
	poller

	// Counts of bytes, from the queue's start: ended <= marked <= started.
	// A copy is known by the value that it gave to started.
	started uint64
	marked  uint64 // what the event stands for
	ended   uint64
	err     error // sticky: the context is dead
}

func newQueue(d *Device) (*queue, error) {
	s, err := d.takeStream()
	if err != nil {
		return nil, err
	}
	e, err := d.takeEvent()
	if err != nil {
		d.streams.Put(s)
		return nil, err
	}
	return &queue{device: d, stream: s, poller: poller{event: e}}, nil
}

// start begins a copy and returns its number.
func (q *queue) start(dst, src Ptr, size int) (uint64, error) {
	if q.err != nil {
		return 0, q.err
	}
	if err := q.device.ctx.Copy(q.stream, cudrv.Ptr(dst), cudrv.Ptr(src), size); err != nil {
		return 0, wrap("starting a device copy", err)
	}
	q.started += uint64(size)
	return q.started, nil
}

// poll reports whether a copy has ended, and whether it is worth going on spinning for it.
func (q *queue) poll(number uint64) (ended, soon bool, err error) {
	if number <= q.ended || q.err != nil {
		return true, false, q.errFor(number)
	}
	ctx := q.device.ctx
	if q.marked == q.ended {
		if err = ctx.Record(q.event, q.stream); err == nil {
			q.marked = q.started
		}
		q.restart()
	} else if q.due() {
		if ended, err = ctx.Query(q.event); ended {
			q.ended = q.marked
		}
		// A timer would add up to a millisecond to a large window, which keeps the GPU busy for only a few.
		const bytesPerNanosecond = 200
		soon = now()-q.since < time.Duration((q.marked-q.ended)/bytesPerNanosecond)
	}
	if err != nil {
		// The event tells nothing, but the stream may. If neither does, the copy still counts as running.
		q.note(ctx.Synchronize(q.stream))
	}
	return number <= q.ended || q.err != nil, soon || ended, q.errFor(number)
}

// note takes the result of a wait for the stream.
func (q *queue) note(err error) {
	if err == nil {
		q.marked, q.ended = q.started, q.started
	} else if cudrv.Sticky(err) {
		q.err = wrap("waiting for a device copy", err)
	}
}

func (q *queue) errFor(number uint64) error {
	if number <= q.ended {
		return nil
	}
	return q.err
}

// drain blocks until no copy runs.
func (q *queue) drain() {
	if q.ended < q.started && q.err == nil {
		q.note(q.device.drain(q.stream))
	}
}

func (q *queue) close() {
	q.drain()
	q.device.streams.Put(q.stream)
	q.device.events.Put(q.event)
}
