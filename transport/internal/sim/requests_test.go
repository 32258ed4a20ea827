package sim

import (
	"context"
	"errors"
	"slices"

	"github.com/pinpool/pinpool/transport"
)

// A request is a transport.Request that all goroutines of its side share.
type request struct {
	transport.Request
	*side
	tag    transport.Tag
	buffer *buffer
	source *source // of a send

	run      *run // the last, if any
	starting bool
	freed    bool
}

type maker func(transport.Tag, transport.Buf) (transport.Request, error)

func (a *side) newRequest(q *request, persistent, started maker) *request {
	if a.oneIn(2) {
		q.startWith(func() (transport.Request, error) { return started(q.tag, q.buffer.buf()) })
		q.freed = q.freed || q.Request == transport.Request{}
		return q
	}
	var err error
	if a.call("New", nil, func() { q.Request, err = persistent(q.tag, q.buffer.buf()) }); err != nil {
		a.begin(q.tag, q.buffer, q.source).end(transport.Status{}, err)
		q.freed = true
		return q
	}
	if _, done, err := q.Test(); !done || !errors.Is(err, transport.ErrInactive) {
		a.failf("a request that was never started is done: %t, with %v", done, err)
	}
	a.requests = append(a.requests, q)
	q.start()
	return q
}

func (q *request) startWith(start func() (transport.Request, error)) {
	q.startRun(q.begin(q.tag, q.buffer, q.source), start)
}

func (q *request) startRun(r *run, start func() (transport.Request, error)) {
	q.run, q.starting = r, true
	var handle transport.Request
	var err error
	q.call("Start", nil, func() { handle, err = start() })
	if q.starting = false; err != nil {
		r.end(transport.Status{}, err)
		return
	}
	if r.place(); q.buffer.unmapped {
		q.failf("%v starts with a buffer that is known to be gone", r)
	}
	if q.Request != handle {
		q.Request, q.requests = handle, append(q.requests, q)
	}
}

// underWay returns the run that a call on q is sure to concern, or nil.
func (q *request) underWay() *run {
	if q.starting || q.run == nil || q.run.done {
		return nil
	}
	return q.run
}

// useRequest prefers recent requests, whose messages are on their way.
func (a *side) useRequest() {
	if n := len(a.requests); n > 0 {
		q := a.requests[n-1-a.IntN(n)>>a.IntN(3)]
		pick(&a.scheduler, q.start, q.start, q.start, q.wait, q.wait, q.wait, q.test, q.cancel, q.cancel, q.free)()
	}
}

func (q *request) start() {
	if q.test(); q.starting || q.freed || q.buffer.unmapped || q.underWay() != nil {
		return
	}
	// A binding that has served the last message is still the request's.
	if b := q.buffer; q.oneIn(3) {
		b.version++
	} else if q.oneIn(8) && b.binding != nil && q.run != nil && q.run.err == nil {
		b.unmapped = true
	}
	start := pick(&q.scheduler, q.Start, func() error { return transport.StartAll([]transport.Request{q.Request}) })
	q.startWith(func() (transport.Request, error) { return q.Request, start() })
}

// observe takes a result for r, unless another goroutine has been first.
func (q *request) observe(r *run, status transport.Status, err error) {
	if r == nil || r != q.underWay() || q.freed && errors.Is(err, transport.ErrFreed) {
		return
	}
	if status.Tag != q.tag {
		q.failf("%v reports the tag %d", r, status.Tag)
	}
	r.end(status, err)
}

func (q *request) test() {
	r := q.underWay()
	if status, done, err := q.Test(); done {
		q.observe(r, status, err)
	}
}

func (q *request) wait() {
	r, ctx := q.underWay(), q.context()
	q.call("Wait", func() bool { return ctx.Err() == nil && q.underWay() != nil }, func() {
		if status, err := q.Wait(ctx); !errors.Is(err, context.Canceled) {
			q.observe(r, status, err)
		} else if q.reach(onlyWaitingEnded); ctx.Err() == nil {
			q.failf("Wait fails with the error of a context that has not ended")
		}
	})
}

// takeBack calls Cancel or Free, and returns the run that this has ended, or nil.
func (q *request) takeBack(name string, f func()) *run {
	r := q.underWay()
	if b := q.buffer.binding; q.run != nil && !q.run.done {
		q.run.cancelled, q.run.wasFetching = true, q.source == nil && b != nil && b.running > 0
	}
	q.call(name, func() bool { return q.run != nil && q.run.mayResistCancelling() }, f)
	if r != q.underWay() {
		return nil
	}
	return r
}

func (q *request) cancel() {
	if r := q.takeBack("Cancel", q.Cancel); r != nil {
		if q.test(); !r.done && !q.freed {
			q.failf("%v is active after Cancel", r)
		}
	}
}

func (q *request) free() {
	if !q.oneIn(q.setup.rashFreeEvery) {
		if q.cancel(); q.starting || q.underWay() != nil {
			return
		}
	}
	q.freed = true
	q.requests = slices.DeleteFunc(q.requests, func(other *request) bool { return other == q })
	q.takeBack("Free", q.Free)
	if q.until(func() bool { return !q.starting }); q.underWay() != nil {
		q.run.end(transport.Status{}, errUnseen)
	}
	// The request behind the handle may have a new owner by now.
	_, err := q.Wait(context.Background())
	if q.Cancel(); !errors.Is(err, transport.ErrFreed) || !errors.Is(q.Start(), transport.ErrFreed) {
		q.failf("a freed request can still be used: %v", err)
	}
	q.Free()
	q.reach(freed)
}

func (a *side) freeAll() {
	for len(a.requests) > 0 {
		a.requests[len(a.requests)-1].free()
	}
}

// raceStarts has several goroutines start, cancel and free one request, which nothing matches.
func (a *side) raceStarts() {
	tag, onDevice, create := transport.Tag(97), a.oneIn(a.setup.deviceEvery), a.conn.NewRecv
	b := a.newSink(onDevice).mayScatter()
	if a.setup.racesSends {
		tag, create = tag+1, a.conn.NewSend
		b = a.newSource(tag, true, onDevice).mayScatter()
		b.lent, a.out.blurred = true, true
	}
	var q transport.Request
	var err error
	if a.call("New", nil, func() { q, err = create(tag, b.buf()) }); err != nil {
		return
	}
	start := func() {
		if !b.lent {
			b.version++
		}
		switch err := q.Start(); {
		case errors.Is(err, transport.ErrActive):
			a.reach(stillActive)
		case err != nil && !errors.Is(err, transport.ErrFreed) && !a.ending():
			a.failf("a contested Start gives %v", err)
		}
	}
	for _, last := range []func(){q.Cancel, start, q.Free} {
		a.goDo(func() {
			a.call("Start", nil, start)
			a.suspend()
			a.call("Start, Cancel or Free", nil, last)
		})
	}
}
