package engine_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// A ledger sets what a fuzzer's peer has sent against what its calls have got, and
// the other way round: the bytes, their order for each tag, and the credit.
type ledger struct {
	t        *testing.T
	theirs   engine.Limits
	messages []*message // the peer's, in order
	entries  []*entry   // the calls, in order
	granted  int64      // credit from the peer
}

type message struct {
	tag       transport.Tag
	length    int
	bytes     []byte // up to large
	offered   bool
	ticket    link.Ticket
	withdrawn bool
}

// An entry is one send, receive or probe.
type entry struct {
	tag                      transport.Tag
	buffer                   []byte
	sends, blocking, claimed bool
	kept                     bool // a claim that was neither received nor discarded

	done, hasMessage bool
	length           int
	bytes            []byte // the buffer at the end
	err              error
}

const offerCost = 428

func eagerCost(length int) int64 { return int64(length) + 256 }

func (m *message) cost() int64 {
	if m.offered {
		return offerCost
	}
	return eagerCost(m.length)
}

// batch is how much credit a receiver may hold back, and window how much a sender starts with.
func batch(l engine.Limits) int64 { return l.MaxUnexpectedBytes/4 + 1 }
func window(l engine.Limits) int64 {
	return l.MaxUnexpectedBytes + batch(l) + eagerCost(link.MinPayload)
}

func (l *ledger) add(e entry) *entry {
	l.entries = append(l.entries, &e)
	return &e
}

// offered returns the peer's last offer with a ticket, or nil.
func (l *ledger) offered(t link.Ticket) *message {
	for _, m := range slices.Backward(l.messages) {
		if m.offered && m.ticket == t {
			return m
		}
	}
	return nil
}

// note records a frame of the peer's.
func (l *ledger) note(f link.Frame) {
	switch m := l.offered(f.Ticket); {
	case f.Kind == tt.FrameEager:
		l.messages = append(l.messages, &message{tag: transport.Tag(f.Word), length: len(f.Payload), bytes: f.Payload})
	case f.Kind == tt.FrameBundle:
		for rest := f.Payload; len(rest) > 0 && int(rest[0]) < len(rest); rest = rest[1+int(rest[0]):] {
			l.note(tt.Frame(tt.FrameEager, 0, f.Word, rest[1:1+int(rest[0])]...))
		}
	case f.Kind == tt.FrameOffer && len(f.Payload) >= 8:
		length := int(binary.LittleEndian.Uint64(f.Payload))
		l.messages = append(l.messages, &message{transport.Tag(f.Word), length, tt.Pattern(large, 1), true, f.Ticket, false})
	case f.Kind == tt.FrameWithdraw && m != nil:
		m.withdrawn = true
	case f.Kind == tt.FrameCredit:
		l.granted += int64(min(f.Word, 1<<32))
	}
}

func returned(out []link.Frame) (credit int64) {
	for _, f := range out {
		if f.Kind == tt.FrameCredit {
			credit += int64(f.Word)
		}
	}
	return credit
}

// checkCreditReturned is for an open connection that has had time and room to send.
func (l *ledger) checkCreditReturned(out []link.Frame) {
	var received int64
	for _, e := range l.entries {
		if !e.sends && e.done && e.err == nil {
			received += min(offerCost, eagerCost(e.length))
		}
	}
	if received-returned(out) >= batch(fuzzLimits) {
		l.t.Errorf("messages that cost %d were received, and only %d was returned", received, returned(out))
	}
}

// balance checks a connection that has ended and was drained. allRead says that no frame was refused.
func (l *ledger) balance(out []link.Frame, allRead bool) {
	var accepted, refundable int64
	left := slices.Clone(l.messages)
	mayVanish := func(m *message) bool { // a blocking Recv that fails does not say what it had
		return m.offered && (m.withdrawn || slices.ContainsFunc(l.entries, func(e *entry) bool {
			return e.blocking && e.tag == m.tag && !e.hasMessage
		}))
	}
	for i, e := range l.entries {
		if e.sends || !e.hasMessage {
			continue
		}
		next := slices.IndexFunc(left, func(m *message) bool { return m.tag == e.tag && (m.length == e.length || !mayVanish(m)) })
		if next < 0 || left[next].length != e.length {
			l.t.Fatalf("call %d has a message of %d bytes, which is not the next with tag %d", i, e.length, e.tag)
		}
		m := left[next]
		if e.done && e.err == nil && !bytes.Equal(e.bytes[:e.length], m.bytes[:e.length]) {
			l.t.Errorf("call %d has the wrong bytes", i)
		}
		if accepted += m.cost(); !e.kept {
			refundable += m.cost()
		}
		left = slices.Delete(left, next, next+1)
	}
	for _, m := range left {
		if mayVanish(m) {
			refundable += m.cost()
		} else if allRead {
			l.t.Errorf("a message of %d bytes with tag %d is lost", m.length, m.tag)
		}
	}
	if credit := returned(out); credit > refundable && allRead || accepted > window(fuzzLimits)+credit {
		l.t.Errorf("messages that cost %d were accepted and %d let go of, and %d was returned", accepted, refundable, credit)
	}
	l.balanceSends(out)
}

// balanceSends checks the engine's own messages.
func (l *ledger) balanceSends(out []link.Frame) {
	var spent int64
	unsent := slices.DeleteFunc(slices.Clone(l.entries), func(e *entry) bool { return !e.sends })
	offers := map[link.Ticket]bool{}
	for _, f := range out {
		switch f.Kind {
		case tt.FrameEager, tt.FrameOffer:
			small := f.Kind == tt.FrameEager
			// A large send that has failed may or may not have been offered, so it cannot be told which one an offer is.
			next := slices.IndexFunc(unsent, func(e *entry) bool {
				if len(e.buffer) == large {
					return e.tag == transport.Tag(f.Word) && !small
				}
				return e.tag == transport.Tag(f.Word) && e.err == nil
			})
			if next < 0 || small != (len(unsent[next].buffer) < large) || small && !bytes.Equal(f.Payload, unsent[next].buffer) {
				l.t.Fatalf("the frame %+v is not the next message with its tag", f.Header)
			}
			if unsent = slices.Delete(unsent, next, next+1); small {
				spent += eagerCost(len(f.Payload))
			} else {
				spent, offers[f.Ticket] = spent+offerCost, true
			}
		case tt.FrameData:
			if !offers[f.Ticket] || !slices.ContainsFunc(l.entries, func(e *entry) bool {
				return e.sends && len(e.buffer) == large && bytes.HasPrefix(e.buffer[f.Word:], f.Payload)
			}) {
				l.t.Errorf("the frame %+v has bytes that were never sent", f.Header)
			}
		}
	}
	if slices.ContainsFunc(unsent, func(e *entry) bool { return e.err == nil && len(e.buffer) < large }) {
		l.t.Error("a send has succeeded without a frame")
	}
	if spent > window(l.theirs)+l.granted {
		l.t.Errorf("the engine has spent %d, of %d and %d more", spent, window(l.theirs), l.granted)
	}
}
