package sim

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/pinpool/pinpool/transport"
)

// The model knows docs/transport.md and what the programs have seen, and nothing of frames.

// anyTag stands for the tag of a ProbeAny that has no message yet.
const anyTag = ^transport.Tag(0)

// A flow is one direction of the connection.
type flow struct {
	runs    []*run          // its sends and its receives
	sources map[int]*source // by length
	ordered []*source
	// blurred says that a request was freed without a look at its result, so the counts may be off.
	blurred bool
}

// A source is a buffer that is sent, once or again and again. Each has a length of
// its own, which names it where the receiver learns no more than that.
type source struct {
	*buffer
	tag transport.Tag
	// Its sends that have succeeded; the receives and probes that have had its
	// message; those of them that did not show which; and the claims that are still held.
	sent, taken, unseen, claimed int
	abandoned                    bool
}

func (s *source) large() bool { return s.onDevice || len(s.bytes) > eagerLimit }

// cost is what a message counts against MaxUnexpectedBytes.
func (s *source) cost() int {
	if s.large() {
		return largeCost
	}
	return len(s.bytes) + 256
}

const largeCost = 428

// A run is one send, receive or probe.
type run struct {
	id     int
	side   *side
	tag    transport.Tag
	buffer *buffer // nil for a probe
	source *source // of a send
	claim  *claim  // that a receive was made from

	// It took its place in its tag's order between these moments. placed is 0 until that is sure.
	began, placed          int
	after                  *run // the one before it in a StartAll
	beganEpoch, endedEpoch int
	ctx                    context.Context // of a blocking call
	cancelled              bool
	wasFetching            bool // when it was cancelled

	endedBeforeClose bool

	done    bool
	status  transport.Status // without a Path after a blocking call
	err     error
	partner *run // once a receive has shown a send's bytes
}

func (r *run) String() string {
	switch {
	case r.source != nil:
		return fmt.Sprintf("send %d (tag %d, %d bytes, device %t)", r.id, r.tag, len(r.buffer.bytes), r.buffer.onDevice)
	case r.buffer != nil:
		return fmt.Sprintf("receive %d (tag %d, %d bytes, device %t)", r.id, r.tag, len(r.buffer.bytes), r.buffer.onDevice)
	}
	return fmt.Sprintf("probe %d (tag %d)", r.id, int64(r.tag))
}

func (r *run) before(other *run) bool {
	return r.placed != 0 && r.placed < other.began || other.after != nil && (r == other.after || r.before(other.after))
}

func (r *run) givenUp() bool { return r.cancelled || r.ctx != nil && r.ctx.Err() != nil }

func (r *run) flow() *flow {
	if r.source != nil {
		return &r.side.out
	}
	return &r.side.peer.out
}

func (w *world) tick() int {
	w.moment++
	return w.moment
}

func (a *side) forbid() transport.Path { return a.cfg.Forbid | a.peer.cfg.Forbid }

// ending reports whether anything has happened that ends the connection.
func (a *side) ending() bool {
	return a.closing || a.peer.closing || a.broken || a.lost()
}

// lost reports whether a may find that its peer has gone.
func (a *side) lost() bool { return a.cut || a.peer.broken || a.cutsOff || a.peer.cutsOff }

func (a *side) mostLarge() int { return int(a.peer.cfg.Limits().MaxLargeMessages) }

func (a *side) tooLarge(b *buffer) bool {
	return int64(len(b.bytes)) > a.peer.cfg.Limits().MaxMessageBytes
}

// begin lends a buffer to the library: that of a send if there is a source.
func (a *side) begin(tag transport.Tag, b *buffer, from *source) *run {
	r := &run{id: len(a.runs), side: a, tag: tag, buffer: b, source: from, began: a.tick(), beganEpoch: a.epoch}
	a.runs, r.flow().runs = append(a.runs, r), append(r.flow().runs, r)
	if b != nil {
		b.lend()
	}
	if from != nil {
		b.fill(r.id)
	}
	a.log("begins %v", r)
	return r
}

// place notes that r is under way.
func (r *run) place() {
	if r.placed == 0 {
		r.placed = r.side.tick()
	}
}

// errUnseen is the result of a run whose request was freed.
var errUnseen = errors.New("nobody has seen the result")

// end judges the result of r, and takes its buffer back.
func (r *run) end(status transport.Status, err error) {
	a := r.side
	a.log("%v ends: %+v, %v", r, status, err)
	r.place()
	r.done, r.status, r.err, r.endedEpoch = true, status, err, a.epoch
	r.endedBeforeClose = !a.closing
	switch {
	case errors.Is(err, errUnseen):
		r.flow().blurred = true
	case err != nil:
		o, allowed := r.explain()
		if !allowed {
			a.failf("%v has no reason to end with %+v and: %v", r, status, err)
		}
		a.reach(o)
	case r.source == nil:
		r.received()
	case a.tooLarge(r.buffer):
		a.failf("%v is over the peer's limit, and succeeds", r)
	case r.source.abandoned:
		a.reach(abandoned)
	default:
		r.source.sent++
	}
	if r.claim != nil {
		r.claim.release()
	} else if r.source == nil && status.Len > 0 {
		from := r.sourceOf(status.Len)
		if from.taken++; r.partner == nil {
			from.unseen++
		}
	}
	if r.buffer != nil {
		r.buffer.takeBack()
	}
}

func (r *run) sourceOf(length int) *source {
	from := r.flow().sources[length]
	if from == nil || from.tag != r.tag {
		r.side.failf("%v has a message of %d bytes, which nobody sent with that tag", r, length)
	}
	if from.abandoned {
		r.side.failf("%v has a message that was abandoned", r)
	}
	return from
}

// received checks the message of a receive or probe that has succeeded.
func (r *run) received() {
	a, from := r.side, r.sourceOf(r.status.Len)
	if r.buffer == nil {
		return
	}
	id, whole := identify(r.buffer.read()[:r.status.Len])
	if !whole || id >= len(a.runs) || a.runs[id].source != from {
		a.failf("%v succeeds with %d bytes that were never sent", r, r.status.Len)
	}
	if a.runs[id].partner != nil {
		a.failf("%v is received twice", a.runs[id])
	}
	if r.partner, a.runs[id].partner = a.runs[id], r; r.wasFetching {
		a.reach(cancelledFetch)
	}
	if r.buffer.pieces != nil && from.pieces != nil && r.buffer.fetched {
		a.reach(listFetched)
	}
	if a.link.stopped && r.buffer.onDevice {
		a.reach(deviceOutlived)
	} else if a.link.stopped {
		a.reach(outlivedEnd)
	}
}

// explain names the error of r, and says whether the docs allow it now. Those that
// take something that the peer's program did are judged again by auditBlame.
func (r *run) explain() (o outcome, allowed bool) {
	a, sending := r.side, r.source != nil
	is := func(target error) bool { return errors.Is(r.err, target) }
	lost := a.lost()
	var long *transport.TooLongError
	if !sending && r.status.Len > 0 && !r.sourceOf(r.status.Len).large() && !is(io.ErrShortBuffer) && !is(errDevice) {
		return closedHere, is(transport.ErrClosed) && a.closing // nothing else takes a small message away
	}
	switch {
	case is(transport.ErrCanceled), is(context.Canceled):
		if is(transport.ErrLimit) {
			a.reach(limitNamed)
		}
		o, allowed = r.explainCancellation()
		return o, allowed && r.givenUp()
	case is(transport.ErrClosed):
		return closedHere, a.closing
	case is(transport.ErrPeerClosed):
		return peerClosed, sending && a.peer.link.shut
	case is(io.EOF):
		return endOfMessages, !sending && a.peer.link.shut
	case is(transport.ErrPeerLost) && sending:
		return sendLost, lost
	case is(transport.ErrPeerLost):
		return receiveLost, lost
	case is(transport.ErrProtocol):
		return protocolBroken, a.broken
	case is(transport.ErrTooLarge):
		return tooLarge, sending && a.tooLarge(r.buffer)
	case is(transport.ErrForbidden):
		return forbidden, a.forbid()&framed != 0 && (!sending || r.source.large())
	case is(transport.ErrWithdrawn):
		return withdrawn, !sending
	case is(transport.ErrRefused):
		return refused, sending && r.source.large()
	case is(transport.ErrFault), is(errDevice):
		return badMemory, r.buffer.faulty
	case is(transport.ErrStale):
		return stale, r.buffer.unmapped
	case is(transport.ErrFreed):
		return freed, r.cancelled
	case errors.As(r.err, &long):
		return tooLong, !sending && long.BufferLen == len(r.buffer.bytes) && long.Len > long.BufferLen && long.Len == r.status.Len
	}
	return 0, false
}

const framed = transport.PathPipelined | transport.PathStaged

func (r *run) explainCancellation() (o outcome, allowed bool) {
	switch {
	case r.source != nil && r.source.large():
		return cancelledLarge, true
	case r.source != nil:
		return cancelledQueued, true
	case r.status.Len == 0:
		return cancelledPosted, true
	}
	return cancelledFramed, r.status.Path&framed != 0
}

// mayResistCancelling reports whether the docs let a cancelled run go on while all is quiet.
func (r *run) mayResistCancelling() bool {
	a, b := r.side, r.buffer
	switch {
	case r.source != nil || b == nil:
		return false
	case b.stalled():
		a.reach(waitsForStream)
		return true
	case b.binding != nil && b.binding.invited && a.peer.frozen && !a.cut:
		a.reach(waitsForPusher)
		return true
	}
	return false
}
