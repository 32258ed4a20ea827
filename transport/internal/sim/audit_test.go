package sim

import (
	"errors"
	"io"
	"slices"

	"github.com/pinpool/pinpool/transport"
)

// audit checks a quiet world. Whatever has not happened by now never will.
func (w *world) audit() {
	w.log("all is quiet")
	for _, a := range w.sides {
		if !a.frozen {
			a.auditWaiting()
		}
	}
	if w.sides[0].frozen || w.sides[1].frozen {
		return
	}
	for _, a := range w.sides {
		if !a.ending() && !a.out.blurred {
			a.auditProgress()
		}
		if !w.stalling {
			a.auditResults()
		}
	}
	if !w.stalling {
		w.epoch++
	}
}

// auditWaiting looks for lost wake-ups, and collects the results that nobody has asked for.
func (a *side) auditWaiting() {
	if l := a.link; !l.stopped && (len(l.inbox) > 0 || len(l.transfers) > 0 || l.peerGone() || l.peer.link.shut || a.broken) {
		a.failf("%s has not noticed %d frames, %d transfers, or the end", a.name, len(l.inbox), len(l.transfers))
	}
	if ended := isClosed(a.done); ended != a.link.stopped {
		a.failf("the Done of %s is closed: %t, and its link is stopped: %t", a.name, ended, a.link.stopped)
	}
	calls, over := slices.Clone(a.calls), false
	a.goDo(func() {
		before := a.activities
		for _, q := range a.requests {
			q.test()
		}
		if over = true; a.activities != before {
			a.failf("Test finds work that %s had left undone", a.name)
		}
	})
	a.until(func() bool { return over })
	for _, c := range calls {
		if !c.task.inBind && (c.mayBlock == nil || !c.mayBlock()) {
			a.failf("%s of %s.%s%d does not return", c.name, a.name, c.task.name, c.task.id)
		}
	}
	for _, r := range a.runs {
		if r.side == a && !r.done && a.link.stopped && (r.buffer == nil || !r.buffer.stalled()) {
			a.failf("%v outlasts the connection", r)
		}
	}
}

// auditProgress checks that each of a's messages is waiting for a reason.
func (a *side) auditProgress() {
	small, claimed := 0, 0
	for _, s := range a.out.ordered {
		if claimed += s.claimed * s.cost(); !s.large() {
			small += (s.sent - s.taken) * s.cost()
		}
	}
	limit := int(a.peer.cfg.Limits().MaxUnexpectedBytes)
	if most := limit + limit/4 + 1 + eagerLimit + 256; small > most {
		a.failf("%d bytes are unreceived, with a limit of %d", small, limit)
	}
	large, wanted, stalled := a.out.census()
	isWanted := func(tag transport.Tag) bool { return (wanted[tag] || wanted[anyTag]) && !stalled[tag] }
	for _, s := range a.out.ordered {
		if s.sent > s.taken && isWanted(s.tag) {
			a.failf("a message of %d bytes with tag %d was sent, and its receive still waits", len(s.bytes), s.tag)
		}
	}
	for _, r := range a.out.runs {
		switch {
		case r.source == nil:
		case r.done:
			if len(stalled) > 0 && r.err == nil && r.beganEpoch == a.epoch {
				a.reach(passedStall)
			}
		case stalled[r.tag], r.source.large() && !r.source.abandoned && (r.source.claimed > 0 || !isWanted(r.tag)):
		case small+claimed+large*largeCost >= limit:
			a.reach(waitsForCredit)
		case large > a.mostLarge():
			a.reach(waitsForTicket)
		default:
			a.failf("%v waits for no reason", r)
		}
	}
}

// census looks at the runs under way: how many may hold a large message, the tags
// that receives wait for, and those that a stream or binding may hold up.
func (f *flow) census() (large int, wanted, stalled map[transport.Tag]bool) {
	wanted, stalled = map[transport.Tag]bool{}, map[transport.Tag]bool{}
	for _, r := range f.runs {
		switch {
		case r.done:
		case r.buffer != nil && r.buffer.stalled():
			stalled[r.tag] = true
			large++
		case r.source == nil:
			wanted[r.tag] = true
		case r.source.large():
			large++
		}
	}
	return large, wanted, stalled
}

// auditResults compares the two ends' results for a's messages, since the last audit.
func (a *side) auditResults() {
	f := &a.out
	for _, r := range f.runs {
		switch {
		case !r.done || r.endedEpoch != a.epoch:
		case r.source == nil && r.partner != nil:
			a.auditPair(r.partner, r)
			a.auditOrder(r.partner, r)
		case !f.blurred:
			a.auditBlame(r)
		}
	}
	for _, s := range f.ordered {
		if !f.blurred && (s.large() && s.sent > s.taken || !s.large() && s.taken > s.sent) {
			a.failf("the message of %d bytes was sent %d times, and taken %d times", len(s.bytes), s.sent, s.taken)
		}
	}
}

func (a *side) auditPair(send, receive *run) {
	switch err := send.err; {
	case !send.done:
		a.failf("%v has arrived, and does not complete", send)
	case err == nil, errors.Is(err, errUnseen):
	case send.source.large() && send.givenUp():
		a.reach(arrivedAnyway)
	// Close sends the answers that it owes, if the peer is awake to make room.
	case errors.Is(err, transport.ErrPeerClosed) && receive.endedBeforeClose && !a.peer.closeWasLate,
		!send.source.large(), !a.ending():
		a.failf("%v has arrived, and fails: %v", send, err)
	}
	got := receive.status
	if got.Path == 0 {
		return
	}
	onDevice := send.buffer.onDevice || receive.buffer.onDevice
	if got.Path&a.forbid() != 0 || (got.Path == transport.PathEager) == send.source.large() ||
		got.Path == transport.PathStaged && got.Fallback == nil ||
		got.Path&framed != 0 && (got.Pushed || onDevice != (got.Path == transport.PathStaged)) {
		a.failf("%v reaches %v with %+v, where %v is forbidden", send, receive, got, a.forbid())
	}
	if sent := send.status; send.err == nil && sent.Path != 0 && (sent.Path != got.Path || sent.Pushed != got.Pushed || sent.Len != got.Len) {
		a.failf("%v reports %+v, and its receive %+v", send, sent, got)
	}
	if got.Path == transport.PathPipelined && got.Fallback == nil {
		if a.reach(relayed); a.setup.lane != shmLane || send.err == nil && send.status.Fallback != nil {
			a.failf("%v is pipelined without a reason, and its send reports %+v", receive, send.status)
		}
		if receive.buffer.fetched {
			a.reach(relayHalted)
		}
	}
	if a.reach(byPath[got.Path.String()]); got.Pushed {
		a.reach(pushed)
	}
}

func (a *side) auditOrder(send, receive *run) {
	for _, other := range a.out.runs {
		switch {
		case other.source == nil || other.tag != send.tag || other.source.abandoned:
		case other.partner != nil:
			if other.before(send) && receive.before(other.partner) || send.before(other) && other.partner.before(receive) {
				a.failf("%v and %v have changed places", send, other)
			}
		case other.before(send) && other.done && other.err == nil && other.source.unseen == 0 && !a.out.blurred:
			a.failf("%v has overtaken %v", send, other)
		}
	}
}

// auditBlame checks an error that says something about the other end.
func (a *side) auditBlame(r *run) {
	switch {
	case errors.Is(r.err, transport.ErrWithdrawn), errors.Is(r.err, transport.ErrRefused):
		if !slices.ContainsFunc(a.out.runs, r.mayBlame) {
			a.failf("%v blames the peer, where nothing has failed: %v", r, r.err)
		}
	case r.source == nil && errors.Is(r.err, io.EOF):
		a.auditAllTaken(r.tag)
	}
}

// mayBlame reports whether other may have been r's other end, and has failed for a reason of its own.
func (r *run) mayBlame(other *run) bool {
	switch {
	case other.side == r.side || other.tag != r.tag || other.err == nil || other.endedEpoch < r.beganEpoch:
		return false
	case errors.Is(other.err, transport.ErrWithdrawn) || errors.Is(other.err, transport.ErrRefused):
		return false
	case r.source != nil: // a blocking Recv that fails does not say what it had
		return other.status.Len == len(r.buffer.bytes) || other.ctx != nil && other.buffer != nil
	}
	return other.source.large() && (r.status.Len == 0 || r.status.Len == len(other.buffer.bytes))
}

func (a *side) auditAllTaken(tag transport.Tag) {
	for _, s := range a.out.ordered {
		if (s.tag == tag || tag == anyTag) && s.sent > s.taken && !a.out.blurred {
			a.failf("a message of %d bytes with tag %d was sent, and is lost", len(s.bytes), s.tag)
		}
	}
}

// auditEnd checks that nothing is left. The scheduler sees to the goroutines.
func (w *world) auditEnd() {
	for _, a := range w.sides {
		if !a.link.closed || a.link.loans != 0 {
			w.failf("the link of %s was never closed, or has %d loans", a.name, a.link.loans)
		}
		if a.peer.drained {
			a.auditAllTaken(anyTag)
		}
	}
	for _, b := range w.allBuffers {
		if b.checkPoison(); b.stagings != 0 {
			w.failf("a buffer of %d bytes is left with %d stagings", len(b.bytes), b.stagings)
		}
	}
}
