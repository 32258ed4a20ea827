package engine

import (
	"math/bits"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/transport/internal/list"
)

// A message is an offer from the peer, or an eager message that had to wait.
type message struct {
	byTag, byArrival list.Node[message] // while it is unexpected

	tag     Tag
	data    []byte   // a private copy of the frame's payload
	receive *receive // the receive or probe that has taken it

	offer       link.Offer   // zero for an eager message
	description *description // of a list, unless it was dropped
	ticket      link.Ticket
	flags       offerFlags
	relaying    bool // it was offered with a relay, which has not been halted
	// withdrawn is set when the sender's withdrawal could not end it at once.
	withdrawn bool
}

func (m *message) large() bool { return m.offer.Len > 0 }

func (m *message) length() int {
	if m.large() {
		return m.offer.Len
	}
	return len(m.data)
}

// cost is the credit that the sender has paid for m.
func (m *message) cost() int64 {
	if m.large() {
		return offerCost
	}
	return cost(len(m.data))
}

// spareMessages holds records by the power of two of their data's capacity.
// They are shared by all connections, so that an idle one keeps none.
var spareMessages [32]spare.Pool[message]

func sizeClass(n int) int { return bits.Len(uint(max(n, 64) - 1)) }

func newMessage(tag Tag, payload []byte) *message {
	class := sizeClass(len(payload))
	m := spareMessages[class].Take()
	if m.data == nil {
		m.data = make([]byte, 0, 1<<class)
	}
	m.byTag.Owner, m.byArrival.Owner = m, m
	m.tag, m.data = tag, append(m.data, payload...)
	return m
}

func (m *message) recycle() {
	*m = message{data: m.data[:0]}
	spareMessages[sizeClass(cap(m.data))].Put(m)
}
