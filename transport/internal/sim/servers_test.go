package sim

import (
	"context"
	"errors"
	"slices"

	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
)

// view reads a claimed message at some moment before Release, into the buffer of r.
func (a *side) view(ctx context.Context, c *claim, r *run) {
	r.buffer.sluggish = false // the library never sees it
	a.block(ctx, "View", r, func() (int, error) {
		v, err := c.View(ctx)
		if err != nil {
			c.Discard() // a context may have ended before the copy began
			return 0, err
		}
		a.sleep(a.delay())
		r.buffer.lent = true // also if Close has come in between
		copy(r.buffer.bytes, v.Bytes())
		a.sleep(a.delay() / 16)
		switch err = v.Release(); {
		case v.Bytes() != nil || !errors.Is(v.Release(), transport.ErrFreed):
			a.failf("a view outlasts its Release")
		case errors.Is(err, transport.ErrWithdrawn):
			a.reach(viewWithdrawn)
		case v.Borrowed():
			a.reach(borrowed)
		default:
			a.reach(viewCopied)
		}
		return c.Len(), err
	})
}

const borrowTag = 70

// borrow views a large message at once, whose send may be cancelled meanwhile.
func (a *side) borrow() {
	if a.ending() || a.setup.lane != shmLane {
		return
	}
	a.peer.goDo(func() { a.peer.sendWith(borrowTag, true) })
	if a.probeFor(a.context(), borrowTag) == nil {
		a.useClaimAt(len(a.claims) - 1)
	}
}

// abandon drops the first of two messages of a fresh tag, before or after it has come.
func (a *side) abandon() {
	b, tag := a.peer, transport.Tag(1000+a.tick())
	if a.ending() || a.watched || !a.setup.racesSends { // where nothing probes for any tag
		return
	}
	first := b.newSource(tag, a.oneIn(2), false)
	first.abandoned, first.sluggish, first.faulty = true, false, false
	b.goDo(func() {
		r := b.begin(tag, first.buffer, first)
		b.block(context.Background(), "Send", r, func() (int, error) { return 0, b.conn.Send(context.Background(), tag, first.bytes) })
		if r.err == nil {
			b.sendWith(tag, false)
		}
	})
	a.sleep(a.delay())
	a.call("Abandon", nil, func() { a.conn.Abandon(tag) })
	a.recvWith(tag)
}

// An addition is a run whose completion a queue has yet to report.
type addition struct {
	request *request
	run     *run
}

// serveQueue waits for some events of the latest requests, and perhaps of the connection.
func (a *side) serveQueue() {
	queue := (*transport.Queue)(engine.NewQueue(a.process))
	var added []addition // by key
	for _, q := range slices.Clone(a.requests[max(0, len(a.requests)-4):]) {
		if r := q.underWay(); r != nil && !q.freed {
			if err := queue.Add(q.Request, uint64(len(added))); err != nil {
				a.failf("Add of %v fails: %v", r, err)
			}
			added = append(added, addition{q, r})
		}
	}
	watching := !a.watched && !a.setup.racesSends && a.oneIn(2)
	if watching {
		a.watched = true
		defer func() { a.watched = false }()
		if err := queue.Watch(a.conn, 0); err != nil {
			a.failf("Watch fails: %v", err)
		}
	}
	defer queue.Close()
	for range 1 + a.IntN(6) {
		e, err := a.nextEvent(queue, added, watching)
		if err != nil {
			return
		}
		switch a.reach(byEvent[e.Kind]); e.Kind {
		case transport.EventCompleted:
			was := added[e.Key]
			if added[e.Key].run = nil; was.run == nil || e.Request != was.request.Request {
				a.failf("a queue reports a completion twice, or with another request")
			}
			was.request.observe(was.run, e.Status, e.Err)
		case transport.EventEnded:
			if watching = false; e.Err == nil || !errors.Is(a.conn.Err(), e.Err) || a.probeFor(context.Background(), anyTag) == nil {
				a.failf("a queue reports the end with %v, or ahead of a message", e.Err)
			}
		case transport.EventArrived:
		}
	}
}

// nextEvent counts as a probe for any tag while the queue watches the connection.
func (a *side) nextEvent(queue *transport.Queue, added []addition, watching bool) (_ transport.Event, err error) {
	ctx, cancel := context.WithCancel(a.context())
	defer cancel()
	if !watching { // nothing else would end it
		a.after(a.delay(), cancel)
	}
	var probe *run
	if watching {
		probe = a.begin(anyTag, nil, nil)
	}
	var events [1]transport.Event
	a.call("Queue.Wait", func() bool {
		return ctx.Err() == nil && !slices.ContainsFunc(added, func(was addition) bool { return was.run != nil && was.run.done })
	}, func() { _, err = queue.Wait(ctx, events[:]) })
	switch e := events[0]; {
	case err != nil && ctx.Err() == nil, e.Kind == transport.EventArrived && !watching:
		a.failf("Queue.Wait gives %+v and %v", e, err)
	case e.Kind == transport.EventArrived:
		probe.tag = e.Message.Tag()
		probe.end(transport.Status{Len: e.Message.Len()}, e.Err)
		a.keep(e.Message, probe)
	case watching:
		probe.done = true
	}
	return events[0], err
}
