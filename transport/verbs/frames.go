package verbs

import (
	"fmt"
	"io"
	"time"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// A data frame is sent only against a credit, which stands for room in the peer's inbox.
// Credits come back on data frames, or in a credit frame once half of them are owed.
//
// Credit frames cost no credit. Each returns at least half of the credits, so at most
// two are ever unread. With the one end frame, that makes three more frames.
const controlSlots = 3

type inbox struct {
	depth int

	// ready is a ring of the data frames that have arrived.
	ready       []*arrival
	head, count int
	seen        bool // Peek has returned the first of them

	owed    int // credits for frames that have been read
	granted int // credits that the peer has, as far as its frames tell
	ended   bool
}

func newInbox(depth int) inbox {
	return inbox{depth: depth, granted: depth, ready: make([]*arrival, depth)}
}

type outbox struct {
	sendQueue
	maxInline int
	inline    [maxInline]byte
	work      [1]ibv.Work

	// A frame that is not inline borrows a buffer of the device's until it completes.
	buffers []rdma.Buffer // by the number of the request
	freed   uint64        // the number up to which they are given back
	// There has been none to borrow since starved, and up to asked.
	starved, asked time.Time

	credits, peerDepth int
	nudged             bool   // since the last data frame
	endID              uint64 // of the end frame, once it is posted
}

func (out *outbox) freeBuffers(upTo uint64) {
	for ; out.freed < upTo; out.freed++ {
		b := &out.buffers[(out.freed+1)%uint64(out.size)]
		b.Free()
		*b = rdma.Buffer{}
	}
}

func (l *queueLink) MaxPayload() int { return maxPayload }

func (l *queueLink) Send(h link.Header, payload []byte) (bool, error) {
	if !l.maySend() {
		if l.progress(); !l.maySend() {
			return false, nil
		}
	}
	sent, err := l.post(frameHeader{Header: h, typ: dataFrame}, payload)
	if sent {
		l.out.credits--
		l.out.nudged = false
	}
	return sent, err
}

// Nudge leaves the peer to its timer if there is no credit.
func (l *queueLink) Nudge() {
	if out := &l.out; !out.nudged && out.credits < out.peerDepth && out.endID == 0 && l.maySend() && l.postControl(nudgeFrame) {
		out.credits--
		out.nudged = true
	}
}

func (l *queueLink) maySend() bool { return l.out.credits > 0 && l.mayPost() }

// mayPost keeps a place for the request by which Close drains the queue.
func (l *queueLink) mayPost() bool { return l.err == nil && l.out.room() > 1 }

func (l *queueLink) postControl(t frameType) (sent bool) {
	sent, _ = l.post(frameHeader{typ: t}, nil) // there is no payload to fault
	return sent
}

// post sends a frame that mayPost has allowed, with the credits that are owed.
// It returns an error only if the payload cannot be read.
func (l *queueLink) post(h frameHeader, payload []byte) (sent bool, err error) {
	out, size := &l.out, headerSize+len(payload)
	frame, w := out.inline[:], &out.work[0]
	var buffer rdma.Buffer
	if w.Op, w.Count, w.Flags = ibv.Send, 1, ibv.Inline; size > out.maxInline {
		if buffer = l.borrowBuffer(); buffer.Len() == 0 {
			return false, nil
		}
		frame, w.Flags = buffer.Bytes(), ibv.Signalled // so that an idle link keeps none
	}
	// Even an inline payload is copied here, since a fault in C ends the process.
	if len(payload) > 0 {
		if err := safecopy.Copy(frame[headerSize:], payload); err != nil {
			buffer.Free()
			return false, err
		}
	}
	h.credits = uint16(l.in.owed)
	h.put(frame)
	l.in.granted += l.in.owed
	l.in.owed = 0

	switch h.typ {
	case endFrame:
		w.Flags |= ibv.Signalled
	case nudgeFrame:
		w.Flags |= ibv.Solicited
	}
	w.Local[0] = ibv.Local{Addr: rcache.RangeOf(frame).Addr, Len: uint32(size), Key: buffer.MR().LKey()}
	out.number(w)
	out.buffers[out.posted%uint64(out.size)] = buffer
	l.check(out.Post(out.work[:]))
	return l.err == nil, nil
}

// maxStarved is how long a link goes on asking for a buffer, when no more memory can be pinned and other links have all there is.
const maxStarved = 5 * time.Second

// borrowBuffer returns the zero Buffer if there is none now. The link is then woken to try again.
func (l *queueLink) borrowBuffer() rdma.Buffer {
	buffer, err := l.adapter.frames.Alloc(slotSize)
	switch out := &l.out; {
	case err == nil:
		out.asked = time.Time{}
	case out.retired < out.signalled:
	case time.Since(out.asked) > maxStarved/10:
		out.starved = time.Now()
		fallthrough
	case time.Since(out.starved) < maxStarved:
		out.asked = time.Now()
		l.retry.Reset(time.Millisecond)
	default:
		l.fail(fmt.Errorf("%w: there has been no buffer for a frame for %v: %w", link.ErrPeerLost, maxStarved, err))
	}
	return buffer
}

// Shutdown is done when the peer's device has acknowledged the end frame: it
// and all before it are then in the peer's memory.
func (l *queueLink) Shutdown() (bool, error) {
	l.progress()
	if l.out.endID == 0 && l.mayPost() && l.postControl(endFrame) {
		l.out.endID = l.out.posted
	}
	return l.out.endID != 0 && l.err == nil && l.out.retired >= l.out.endID, nil
}

// arrived takes in a frame, and reports whether it keeps it.
func (l *queueLink) arrived(a *arrival) (kept bool, err error) {
	in := &l.in
	h, payload, err := parseFrame(a.bytes)
	if err != nil {
		return false, err
	}
	if l.out.credits += int(h.credits); l.out.credits > l.out.peerDepth {
		return false, link.Violation("it returned more credits than were spent")
	}
	switch {
	case in.ended && h.typ != creditFrame:
		return false, link.Violation("a frame after its last")
	case h.typ == endFrame:
		in.ended = true
	case h.typ == creditFrame && int(h.credits) < l.out.peerDepth/2:
		return false, link.Violation("a credit frame with only %d credits", h.credits)
	case h.typ == creditFrame:
	case in.granted == 0:
		return false, link.Violation("a frame without a credit")
	case h.typ == nudgeFrame:
		in.granted, in.owed = in.granted-1, in.owed+1
	default:
		in.granted--
		a.frame = link.Frame{Header: h.Header, Payload: payload}
		in.ready[(in.head+in.count)%in.depth] = a
		in.count++
		return true, nil
	}
	return false, nil
}

func (l *queueLink) Peek() (*link.Frame, error) {
	in := &l.in
	if in.count == 0 || in.seen {
		l.progress()
	}
	switch {
	case in.count > 0:
		in.seen = true
		return &in.ready[in.head].frame, nil
	case in.ended:
		return nil, io.EOF
	}
	return nil, l.err
}

func (l *queueLink) Advance() {
	in := &l.in
	in.ready[in.head].recycle()
	in.ready[in.head] = nil
	in.head, in.count, in.seen, in.owed = (in.head+1)%in.depth, in.count-1, false, in.owed+1
	l.returnCredits()
}

// returnCredits sends a credit frame if one is due and has room.
func (l *queueLink) returnCredits() {
	if in := &l.in; in.owed >= in.depth/2 && !in.ended && l.mayPost() {
		l.postControl(creditFrame)
	}
}
