package verbs

import (
	"io"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// A data frame is sent only against a credit, which stands for a receive buffer
// that the peer has posted. Credits come back on data frames, or in a credit
// frame once half of them are owed.
//
// Credit frames cost no credit. Each returns at least half of the credits, and
// its buffer is posted again before they are spent, so at most two are ever
// unread. With the one end frame, that makes three more buffers.
const controlSlots = 3

const (
	// wantInline fits every control frame and offer, and small messages.
	wantInline = 224
	// receiveID plus a slot's index is the id of its work request. Those of the
	// send queue are lower.
	receiveID = 1 << 63
)

type inbox struct {
	slots []byte
	depth int

	// ready is a ring of the data frames that have arrived.
	ready       []arrival
	head, count int
	seen        bool // Peek has returned the first of them

	idle    []uint16 // slots to be posted
	owed    int      // credits for slots that have been posted again
	granted int      // credits that the peer has, as far as its frames tell
	ended   bool
}

type arrival struct {
	frame link.Frame
	slot  uint16
}

func newInbox(slots []byte, depth int) inbox {
	in := inbox{slots: slots, depth: depth, granted: depth, ready: make([]arrival, depth)}
	for slot := range depth + controlSlots {
		in.idle = append(in.idle, uint16(slot))
	}
	return in
}

type outbox struct {
	slots     []byte
	window    window // of the slots
	maxInline int
	inline    [wantInline]byte

	credits, peerDepth int
	nudged             bool   // since the last data frame
	endID              uint64 // of the end frame, once it is posted
}

func slotOf(slots []byte, index int) []byte { return slots[index*slotSize:][:slotSize] }

func (l *queueLink) MaxPayload() int { return maxPayload }

func (l *queueLink) Send(h link.Header, payload []byte) (bool, error) {
	if !l.maySend(len(payload)) {
		if l.progress(); !l.maySend(len(payload)) {
			return false, nil
		}
	}
	if err := l.post(frameHeader{Header: h, typ: dataFrame}, payload); err != nil {
		return false, err
	}
	l.out.credits--
	l.out.nudged = false
	return l.err == nil, nil
}

// Nudge leaves the peer to its timer if there is no credit.
func (l *queueLink) Nudge() {
	if out := &l.out; !out.nudged && out.credits < out.peerDepth && out.endID == 0 && l.maySend(0) {
		_ = l.post(frameHeader{typ: nudgeFrame}, nil)
		out.credits--
		out.nudged = true
	}
}

func (l *queueLink) maySend(payload int) bool { return l.out.credits > 0 && l.mayPost(payload) }

func (l *queueLink) mayPost(payload int) bool {
	if headerSize+payload <= l.out.maxInline {
		return l.err == nil && l.sq.hasRoom()
	}
	return l.err == nil && l.out.window.hasRoom(&l.sq)
}

// post sends a frame that mayPost has allowed, with the credits that are owed.
// It returns an error only if the payload cannot be read.
func (l *queueLink) post(h frameHeader, payload []byte) error {
	out, size := &l.out, headerSize+len(payload)
	inline := size <= out.maxInline
	frame := out.inline[:]
	if !inline {
		frame = slotOf(out.slots, out.window.turn)
	}
	// Even an inline payload is copied here, since a fault in C ends the process.
	if len(payload) > 0 {
		if err := safecopy.Copy(frame[headerSize:], payload); err != nil {
			return err
		}
	}
	h.credits = uint16(l.in.owed)
	h.put(frame)
	l.in.granted += l.in.owed
	l.in.owed = 0

	var flags ibv.SendFlags
	switch h.typ {
	case endFrame:
		flags = ibv.Signalled
	case nudgeFrame:
		flags = ibv.Solicited
	}
	if inline {
		flags |= ibv.Inline
	} else {
		flags |= out.window.take(&l.sq)
	}
	id, flags := l.sq.next(flags)
	l.check(l.queue.Send(id, l.local(frame[:size]), flags))
	return nil
}

// Shutdown is done when the peer's device has acknowledged the end frame: it
// and all before it are then in the peer's memory.
func (l *queueLink) Shutdown() (bool, error) {
	l.progress()
	if l.out.endID == 0 && l.mayPost(0) {
		_ = l.post(frameHeader{typ: endFrame}, nil)
		l.out.endID = l.sq.posted
	}
	return l.out.endID != 0 && l.sq.retired >= l.out.endID, nil
}

// arrived takes in the frame that the device put in a slot.
func (l *queueLink) arrived(slot uint16, size int) error {
	in := &l.in
	h, payload, err := parseFrame(slotOf(in.slots, int(slot))[:size])
	if err != nil {
		return err
	}
	if l.out.credits += int(h.credits); l.out.credits > l.out.peerDepth {
		return link.Violation("it returned more credits than were spent")
	}
	switch {
	case in.ended && h.typ != creditFrame:
		return link.Violation("a frame after its last")
	case h.typ == endFrame:
		in.ended = true
	case h.typ == creditFrame && int(h.credits) < l.out.peerDepth/2:
		return link.Violation("a credit frame with only %d credits", h.credits)
	case h.typ == creditFrame:
		l.check(l.queue.Receive(receiveID, l.local(slotOf(in.slots, 0)), []uint16{slot}))
	case in.granted == 0:
		return link.Violation("a frame without a credit")
	case h.typ == nudgeFrame:
		in.granted--
		in.idle = append(in.idle, slot)
	default:
		in.granted--
		in.ready[(in.head+in.count)%in.depth] = arrival{link.Frame{Header: h.Header, Payload: payload}, slot}
		in.count++
	}
	return nil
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
	l.repost() // now, while nobody waits for this side
	return nil, l.err
}

func (l *queueLink) Advance() {
	in := &l.in
	in.idle = append(in.idle, in.ready[in.head].slot)
	in.head, in.count, in.seen = (in.head+1)%in.depth, in.count-1, false
	l.returnCredits()
}

// repost gives the idle slots back to the device, in one call.
func (l *queueLink) repost() {
	if in := &l.in; len(in.idle) > 0 && l.err == nil {
		l.check(l.queue.Receive(receiveID, l.local(slotOf(in.slots, 0)), in.idle))
		in.owed += len(in.idle)
		in.idle = in.idle[:0]
	}
}

// returnCredits sends a credit frame if one is due and has room.
func (l *queueLink) returnCredits() {
	if in := &l.in; in.owed+len(in.idle) >= in.depth/2 && !in.ended {
		if l.repost(); l.mayPost(0) {
			_ = l.post(frameHeader{typ: creditFrame}, nil)
		}
	}
}
