package sim

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/pinpool/pinpool/transport"
)

// A call is one of the public API that has not returned.
type call struct {
	name string
	task *task
	// mayBlock says whether it is right to be waiting in a quiet world. nil means never.
	mayBlock func() bool
}

func (a *side) call(name string, mayBlock func() bool, f func()) {
	c := &call{name, a.current, mayBlock}
	a.calls = append(a.calls, c)
	a.log("calls %s", name)
	f()
	a.calls = slices.DeleteFunc(a.calls, func(other *call) bool { return other == c })
}

var actions = []func(*side){
	(*side).send, (*side).send, (*side).startSend, (*side).startSend, (*side).startSend,
	(*side).recv, (*side).recv, (*side).startRecv, (*side).startRecv, (*side).probe,
	(*side).useClaim, (*side).useClaim, (*side).raceStarts, (*side).exchange, (*side).exchange, (*side).retry, (*side).batch,
	(*side).serveQueue, (*side).abandon, (*side).borrow,
	(*side).useRequest, (*side).useRequest, (*side).useRequest, (*side).useRequest,
	(*side).useRequest, (*side).useRequest, (*side).useRequest, (*side).useRequest,
}

// program is one goroutine of the user's.
func (a *side) program() {
	for range 1 + a.IntN(16) {
		if a.oneIn(a.setup.windowEvery) {
			pick(&a.scheduler, (*side).lease, (*side).lease, (*side).expose, (*side).revoke, (*side).useWindow, (*side).useWindow)(a)
		} else {
			pick(&a.scheduler, actions...)(a)
		}
		if a.active(); a.oneIn(4) {
			a.sleep(a.delay())
		} else {
			a.suspend()
		}
	}
}

// context has ended, ends soon, or never does.
func (a *side) context() context.Context {
	if a.oneIn(3) {
		return context.Background()
	}
	ctx, cancel := context.WithCancel(context.Background())
	if a.oneIn(6) {
		cancel()
	} else {
		a.after(a.delay(), cancel)
	}
	return ctx
}

func (a *side) tag() transport.Tag { return transport.Tag(a.IntN(a.setup.tags)) }

func (a *side) newSource(tag transport.Tag, large, onDevice bool) *source {
	size := minLen + a.IntN(eagerLimit>>a.IntN(4))
	if large {
		size = eagerLimit + a.IntN(maxLen-eagerLimit)>>a.IntN(12)
	}
	return a.newSourceOf(tag, size, onDevice)
}

func (a *side) newSourceOf(tag transport.Tag, size int, onDevice bool) *source {
	for a.out.sources[size] != nil {
		size++
	}
	s := &source{buffer: a.newBuffer(size, onDevice), tag: tag}
	a.out.sources[size], a.out.ordered = s, append(a.out.ordered, s)
	return s
}

func (a *side) newSink(onDevice bool) *buffer {
	return a.newBuffer(pick(&a.scheduler, maxLen+64, maxLen+64, maxLen+64, eagerLimit, minLen+a.IntN(maxLen)), onDevice)
}

// block makes a blocking call, which returns the length of the message that it has taken.
func (a *side) block(ctx context.Context, name string, r *run, f func() (int, error)) {
	r.ctx = ctx
	a.call(name, func() bool { return ctx.Err() == nil || r.mayResistCancelling() }, func() {
		n, err := f()
		if long := (*transport.TooLongError)(nil); errors.As(err, &long) {
			n = long.Len
		}
		r.end(transport.Status{Len: n}, err)
	})
}

func (a *side) send() { a.sendWith(a.tag(), a.oneIn(a.setup.largeEvery)) }

func (a *side) sendWith(tag transport.Tag, large bool) {
	s, ctx := a.newSource(tag, large, false), a.context()
	a.block(ctx, "Send", a.begin(s.tag, s.buffer, s), func() (int, error) { return 0, a.conn.Send(ctx, s.tag, s.bytes) })
}

func (a *side) recv() { a.recvWith(a.tag()) }

func (a *side) recvWith(tag transport.Tag) {
	r, ctx := a.begin(tag, a.newSink(false), nil), a.context()
	a.block(ctx, "Recv", r, func() (int, error) { return a.conn.Recv(ctx, r.tag, r.buffer.bytes) })
}

func (a *side) startSend() { a.newSend(a.tag(), a.oneIn(a.setup.largeEvery)) }

func (a *side) newSend(tag transport.Tag, large bool) *request {
	s := a.newSource(tag, large, a.oneIn(a.setup.deviceEvery))
	return a.newRequest(&request{side: a, tag: tag, buffer: s.mayScatter(), source: s}, a.conn.NewSend, a.conn.StartSend)
}

func (a *side) startRecv() { a.newRecv(a.tag()) }

func (a *side) newRecv(tag transport.Tag) *request {
	return a.newRequest(&request{side: a, tag: tag, buffer: a.newSink(a.oneIn(a.setup.deviceEvery)).mayScatter()}, a.conn.NewRecv, a.conn.StartRecv)
}

// exchange is what most programs do: one side sends again and again, and the other receives.
func (a *side) exchange() {
	tag, large, count := a.tag()+transport.Tag(a.IntN(3)), a.oneIn(a.setup.largeEvery), 2+a.IntN(6)
	repeat := func(blocking func(), create func() *request) {
		if a.oneIn(2) {
			q := create()
			blocking = func() { q.wait(); q.start() }
		}
		for range count {
			blocking()
		}
	}
	if b := a.peer; !a.ending() {
		b.goDo(func() { repeat(func() { b.recvWith(tag) }, func() *request { return b.newRecv(tag) }) })
		repeat(func() { a.sendWith(tag, large) }, func() *request { return a.newSend(tag, large) })
	}
}

// batch starts several small sends at once, which the peer may or may not have posted receives for.
func (a *side) batch() {
	var all []*request
	var handles []transport.Request
	for tag := a.tag(); len(all) < 2 || !a.oneIn(4); {
		if a.oneIn(6) {
			tag = a.tag()
		}
		s := a.newSourceOf(tag, minLen+a.IntN(pick(&a.scheduler, 60, 60, 60, 60, maxLen-200)), false)
		q := &request{side: a, tag: tag, buffer: s.mayScatter(), source: s}
		var err error
		if a.call("New", nil, func() { q.Request, err = a.conn.NewSend(tag, s.buf()) }); err != nil {
			break
		}
		if all, handles = append(all, q), append(handles, q.Request); a.oneIn(2) {
			a.peer.goDo(func() { a.peer.newRecv(tag) })
		}
	}
	for _, q := range all {
		q.run = q.begin(q.tag, q.buffer, q.source)
	}
	var refusal error
	a.call("StartAll", nil, func() { refusal = transport.StartAll(handles) })
	for _, q := range all {
		if _, _, err := q.Test(); errors.Is(err, transport.ErrInactive) {
			q.run.end(transport.Status{}, refusal)
		}
	}
	for i, q := range all {
		if q.run.place(); i > 0 {
			q.run.after = all[i-1].run
		}
	}
	a.requests = append(a.requests, all...)
}

// retry cancels a large send and starts it again at once, while the peer cancels
// some of its receives, so that withdrawals and answers cross.
func (a *side) retry() {
	if a.ending() {
		return
	}
	tag := a.tag() + 10
	a.peer.goDo(func() {
		for range 4 {
			if q := a.peer.newRecv(tag); a.oneIn(2) {
				a.untilOrLate(func() bool { return len(a.link.inbox) > 0 || len(a.peer.link.transfers) > 0 })
				q.cancel()
			}
		}
	})
	q := a.newSend(tag, true)
	for range 3 {
		a.sleep(a.delay() / 16)
		a.newSend(tag+10, false)
		q.cancel()
		q.start()
	}
}

// flood uses up the tickets with a tag that only ProbeAny takes.
func (a *side) flood() {
	for range a.mostLarge() + 20 {
		s := a.newSource(99, true, false)
		s.sluggish = false
		q := &request{side: a, tag: s.tag, buffer: s.buffer, source: s}
		q.startWith(func() (transport.Request, error) { return a.conn.StartSend(s.tag, s.buf()) })
	}
}

// A claim is a message that a probe has returned.
type claim struct {
	transport.Message
	probe *run
	from  *source
}

func (c *claim) release() { c.from.claimed-- }

func (a *side) probe() {
	tag := a.tag()
	if a.oneIn(2) && !a.setup.racesSends {
		tag = anyTag
	}
	_ = a.probeFor(a.context(), tag)
}

func (a *side) probeFor(ctx context.Context, tag transport.Tag) error {
	r := a.begin(tag, nil, nil)
	var m transport.Message
	a.block(ctx, "Probe", r, func() (_ int, err error) {
		if tag != anyTag {
			m, err = a.conn.Probe(ctx, tag)
		} else if m, err = a.conn.ProbeAny(ctx); err == nil {
			r.tag = m.Tag()
		}
		return m.Len(), err
	})
	if r.err == nil {
		a.keep(m, r)
	}
	return r.err
}

func (a *side) keep(m transport.Message, probe *run) {
	c := &claim{Message: m, probe: probe, from: probe.sourceOf(m.Len())}
	c.from.claimed++
	a.claims = append(a.claims, c)
}

func (a *side) useClaim() {
	if len(a.claims) > 0 {
		a.useClaimAt(a.IntN(len(a.claims)))
	}
}

func (a *side) useClaimAt(i int) {
	c := a.claims[i]
	a.claims = slices.Delete(a.claims, i, i+1)
	if a.oneIn(4) {
		_, err := c.Recv(context.Background(), make([]byte, c.Len()-1))
		if long := new(transport.TooLongError); !errors.As(err, &long) && !a.closing {
			a.failf("a claimed message fits a buffer that is too short: %v", err)
		}
		a.reach(staysClaimed)
	}
	begin := func(b *buffer) *run {
		r := a.begin(c.Tag(), b, nil)
		r.claim, r.began, r.placed, r.beganEpoch = c, c.probe.began, c.probe.placed, c.probe.beganEpoch
		return r
	}
	switch ctx := a.context(); {
	case a.oneIn(3) || ctx.Err() != nil:
		a.call("Discard", nil, c.Discard)
		a.reach(discarded)
		c.release()
	case (a.oneIn(2) || c.Tag() == borrowTag) && !c.from.onDevice:
		a.view(ctx, c, begin(a.newBuffer(c.Len(), false)))
	case a.oneIn(2):
		r := begin(a.newBuffer(c.Len(), false))
		a.block(ctx, "Message.Recv", r, func() (int, error) { return c.Recv(ctx, r.buffer.bytes) })
	default:
		q := &request{side: a, tag: c.Tag(), buffer: a.newBuffer(max(maxLen, c.Len()), a.oneIn(a.setup.deviceEvery)).mayScatter()}
		q.startRun(begin(q.buffer), func() (transport.Request, error) { return c.StartRecv(q.buffer.buf()) })
	}
	if _, err := c.StartRecv(transport.Buf{}); !errors.Is(err, transport.ErrFreed) && !a.closing {
		a.failf("a message can be used twice: %v", err)
	}
}

// drain takes what has arrived on a connection that has ended.
func (a *side) drain() {
	var err error
	for err == nil {
		err = a.probeFor(context.Background(), anyTag)
	}
	a.drained = !a.closing && !a.broken && !a.cutsOff
}

func (a *side) close() {
	first, began := !a.closing, a.now
	if first {
		a.closing, a.closeBegan = true, began
	}
	mayBlock := func() bool {
		late := a.now-a.closeBegan > closeTimeout+quietAfter/2
		if late && a.link.invitations > 0 {
			a.reach(closeWaitedPush)
		}
		return a.peer.frozen && !a.cut && (!late || a.link.invitations > 0)
	}
	a.call("Close", mayBlock, func() {
		err := a.conn.Close()
		a.log("Close returns %v", err)
		a.closeWasLate = a.closeWasLate || a.now-began >= closeTimeout
		if err != nil {
			if a.reach(closeTimedOut); !first || !a.closeWasLate || !errors.Is(err, os.ErrDeadlineExceeded) {
				a.failf("Close fails: %v", err)
			}
		}
	})
	a.endWindows()
	for _, r := range a.runs {
		switch {
		case r.side != a || r.done || r.buffer == nil:
		case r.source != nil:
			r.buffer.takeBack()
		default:
			r.buffer.lent = false // its result is still to be checked
		}
	}
}
