package engine

import (
	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/transport/internal/list"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// receiver is what the receives of a connection share.
type receiver struct {
	conn    *Conn
	forbid  link.Path // by either side
	account account
	match   matcher
	gated   list.List[receive]
	offers  []*message // the peer's, by ticket, until the answer has left
	spares  spare.Stack[*request]

	senderAway bool // a relay has stalled, and no data frame has come since
}

// answering stands in receiver.offers while an answer waits for room.
var answering = new(message)

func (in *receiver) init(c *Conn, forbid link.Path) {
	in.conn, in.forbid = c, forbid
	in.account = newAccount(c.cfg.MaxUnexpectedBytes, c.maxPayload)
	in.match.reset()
}

func (in *receiver) newReceive(tag Tag, b []byte) *receive {
	if in.spares.Len() == 0 {
		r := &receive{state: receiveIdle}
		r.queue.Owner = r
		r.init(in.conn, r, access.LocalWrite, &in.spares)
	}
	r, _ := in.spares.Take()
	r.tag, r.payload.Host = tag, b
	return r.machine.(*receive)
}

func (in *receiver) busy() bool { return !in.gated.Empty() || in.account.due() }

// openGates lets the receives go on whose streams have caught up.
func (in *receiver) openGates() (worked bool) {
	for r := range in.gated.All {
		if ready, err := in.conn.streamReady(&r.request); err != nil {
			r.end(refused, err)
		} else if ready {
			r.queue.Unlink()
			r.resume(resumes)
		} else {
			continue
		}
		worked = true
	}
	return worked
}

func (in *receiver) onEager(tag Tag, data []byte) error {
	if limit := in.conn.cfg.MaxMessageBytes; int64(len(data)) > limit {
		return link.Violation("a message of %d bytes, where the limit is %d", len(data), limit)
	}
	if err := in.account.charge(cost(len(data))); err != nil {
		return err
	}
	in.conn.tally.received[0].add(1, len(data))
	// Whatever keeps the bytes from going straight into the buffer is met again, and reported.
	if r := in.match.receiveFor(tag); r != nil && r.takesFrames() && len(data) <= len(r.payload.Host) && safecopy.Copy(r.payload.Host, data) == nil {
		r.takeEager(len(data))
		in.account.refund(cost(len(data)))
	} else {
		in.arrive(newMessage(tag, data))
	}
	return nil
}

// settle follows an eager message that was taken as it came, and is known to be covered.
func (in *receiver) settle(length int) {
	in.account.settle(cost(length))
	in.conn.tally.received[0].add(1, length)
}

// takesFrames reports whether an eager message can be copied straight into r's buffer.
func (r *receive) takesFrames() bool { return r.wants == wantsBytes && r.payload.plain() }

func (in *receiver) onOffer(f *link.Frame) (err error) {
	m := newMessage(Tag(f.Word), f.Payload)
	if m.offer, m.flags, err = parseOffer(m.data, in.conn.cfg.MaxMessageBytes); err != nil {
		return err
	}
	if int(f.Ticket) >= in.conn.cfg.MaxLargeMessages || int(f.Ticket) < len(in.offers) && in.offers[f.Ticket] != nil {
		return link.Violation("an offer with ticket %d, which is in use or out of range", f.Ticket)
	}
	if err := in.account.charge(offerCost); err != nil {
		return err
	}
	if m.flags&listed != 0 {
		if m.description, err = in.conn.descriptions.attach(&m.offer); err != nil {
			return err
		}
	}
	for len(in.offers) <= int(f.Ticket) {
		in.offers = append(in.offers, nil)
	}
	m.ticket, m.relaying, in.offers[f.Ticket] = f.Ticket, m.flags&withRelay != 0, m
	in.arrive(m)
	return nil
}

// arrive hands a new message to its receive, or keeps it.
func (in *receiver) arrive(m *message) {
	if r := in.match.receiveFor(m.tag); r != nil {
		in.match.remove(r)
		r.take(m)
	} else if in.match.takeAbandonment(m.tag) {
		in.dispose(m, answer{outcome: dropped})
	} else {
		in.match.addMessage(m)
		in.conn.tellWatcher()
	}
}

// unanswered returns the offer with a ticket, if there is one.
func (in *receiver) unanswered(t link.Ticket) *message {
	if int(t) >= len(in.offers) || in.offers[t] == answering {
		return nil
	}
	return in.offers[t]
}

// onFollowUp handles what the sender says after an offer.
func (in *receiver) onFollowUp(f *link.Frame) error {
	if f.Kind == kindData {
		in.senderAway = false
	}
	m := in.unanswered(f.Ticket)
	switch {
	case m == nil && f.Kind != kindPushed:
		return nil // it has crossed our answer
	case f.Kind == kindData && m.flags&withRelay != 0 && (m.receive == nil || !m.receive.takesData()):
		in.halt(m)
		return nil
	case m == nil || m.receive == nil && f.Kind != kindWithdraw:
		return unasked(f)
	case m.receive == nil:
		in.match.removeMessage(m)
		in.dispose(m, answer{outcome: withdrawn})
		return nil
	case f.Kind == kindWithdraw:
		if m.withdrawn = true; m.receive.state == receiveClaimed {
			in.answer(m, answer{outcome: withdrawn}) // the program may keep its claim for long
		}
	}
	return m.receive.onFollowUp(f)
}

func unasked(f *link.Frame) error {
	return link.Violation("a frame of kind %d for ticket %d, which was not asked for", f.Kind, f.Ticket)
}

// answer ends the exchange about an offer, once.
func (in *receiver) answer(m *message, a answer) {
	if m.large() && in.unanswered(m.ticket) == m {
		in.offers[m.ticket] = answering
		in.conn.emit(link.Header{Kind: kindAnswer, Ticket: m.ticket, Word: a.word()})
	}
}

// dispose ends a message that is in no queue, and owes the peer its credit.
func (in *receiver) dispose(m *message, a answer) {
	in.answer(m, a)
	in.account.refund(m.cost())
	in.conn.descriptions.release(m.description)
	m.recycle()
}

func (in *receiver) sendAnswer(h link.Header) (sent bool) {
	if sent = in.conn.sendFrame(h, nil); sent {
		in.offers[h.Ticket] = nil
	}
	return sent
}

func (in *receiver) sendInvitation(h link.Header) (done bool) {
	m := in.unanswered(h.Ticket)
	withdrawnMeanwhile := m == nil || !m.receive.senderMayWrite()
	return withdrawnMeanwhile || in.conn.sendFrame(h, m.receive.target)
}

// forgetOffers follows the connection's end. Those of a peer that has closed are
// gone: its Close has cancelled their sends, and told their callers.
func (in *receiver) forgetOffers(peerClosed bool) {
	in.offers = nil
	for m := range in.match.unexpected.All {
		if peerClosed && m.large() {
			in.match.removeMessage(m)
			in.dispose(m, answer{})
		}
	}
}
