package engine

import (
	"time"

	"github.com/pinpool/pinpool/internal/link"
)

// A direct copy by the processor keeps one core busy while the sender's waits. So a
// sender may relay: it offers the message as ever, and for as long as one of its
// goroutines is waiting anyway, also sends it as data frames, which the receiver copies
// out meanwhile. Nothing depends on those frames. When they stop, or come too early, the
// receiver halts the relay and fetches what it lacks.

// relayable are the paths on which the receiver's processor copies.
const relayable = link.Mapped | link.CrossMemory

// relayFramesPerStep bounds what is copied in vain before a halt is read.
const relayFramesPerStep = 4

// mayRelay reports whether there is a relay to go on with, and a goroutine with time for it.
func (out *sender) mayRelay() bool {
	return !out.relays.Empty() && out.queue.Empty() && out.conn.watch.HasWaiters()
}

// A relay is a receive as a link.Transfer. It stands in line with the others, and
// finishes when the sender's frames are no longer worth waiting for.
type relay receive

const (
	// A receiver waits for the next frame for relayGrace, and for about a
	// sixteenth of the time that fetching the rest would take.
	relayGrace              = 4 * time.Microsecond
	bytesPerGraceNanosecond = 64
)

func (r *relay) Poll() (link.Progress, error) {
	c, in := r.conn, &r.conn.receiver
	if in.senderAway || r.cancelled != nil || r.message.withdrawn || c.watch.Contended() {
		return link.Finished, nil
	}
	if in.relayed {
		in.relayed, r.quietSince = false, 0
		return link.Working, nil
	}
	now := c.process.Now()
	if r.quietSince == 0 {
		r.quietSince = now
	}
	if now-r.quietSince < relayGrace+time.Duration((r.status.Len-r.payload.offset)/bytesPerGraceNanosecond) {
		return link.Working, nil
	}
	in.senderAway = true
	return link.Finished, nil
}

func (r *receive) awaitRelay() {
	r.move(relays)
	r.transfer, r.quietSince = (*relay)(r), 0
	r.conn.transfers.Push(&r.copying)
}

// halt tells the sender, once, to stop relaying m.
func (in *receiver) halt(m *message) {
	if m.relaying && !m.withdrawn {
		in.conn.emit(link.Header{Kind: kindHalt, Ticket: m.ticket})
	}
	m.relaying = false
}
