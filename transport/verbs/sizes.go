package verbs

import (
	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/mpool/rdma"
)

// sizes are those of a connection's queues, which follow from how much its port carries in a round trip.
type sizes struct {
	depth  int // frames that the peer may send before it waits
	sends  int // frames on their way
	inline int // bytes
	window int // bytes of reads and writes on their way
}

const (
	// roundTrip, in nanoseconds, is that of a cluster with a few switches.
	roundTrip = 5000
	// transferSends is twice the reads that most cards run at once.
	transferSends = ibv.MaxChain
	// maxInline fits every control frame and offer, and small messages.
	maxInline = 224
)

func sizesFor(port rdma.Port) sizes {
	carried := int(min(port.Gbps(), 1600) * roundTrip / 8)
	s := sizes{depth: 16, sends: 16, inline: maxInline, window: max(8*carried, 512<<10)}
	if frames := carried / maxPayload; frames > s.sends {
		// Credits come back in halves. A send queue is pinned memory, and its entries grow with inline data.
		s.depth, s.sends, s.inline = 2*(frames+2), 32, 60
	}
	return s
}
