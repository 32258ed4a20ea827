package verbs

import "github.com/pinpool/pinpool/internal/ibv"

// A link has two queue pairs. Frames can be held up while the peer's process is stopped and its
// buffers are full, and transfers must never wait for that; nor should frames wait behind a long read.
type queueKind uint8

const (
	forFrames queueKind = iota
	forTransfers
	queueKinds
)

// The id of a request on a send queue is its link's serial in the group, the queue's kind, and the low bits of its number.
const serialMask = 1<<30 - 1

func parseSendID(id uint64) (serial uint32, kind queueKind, number uint32) {
	return uint32(id >> 33), queueKind(id >> 32 & 1), uint32(id)
}

// sendQueue accounts for the work requests on a queue pair. They are numbered from 1 and
// complete in order, so one completion retires all before it, and most need none.
type sendQueue struct {
	*ibv.QueuePair
	prefix uint64 // of its ids
	size   int

	posted, signalled, retired uint64 // the number of the last request that was
}

func (q *sendQueue) init(qp *ibv.QueuePair, serial uint32, kind queueKind, size int) {
	q.QueuePair, q.prefix, q.size = qp, uint64(serial)<<33|uint64(kind)<<32, size
}

func (q *sendQueue) room() int { return q.size - int(q.posted-q.retired) }

// number gives w its id. It has enough requests signalled that a full queue is always due a completion.
func (q *sendQueue) number(w *ibv.Work) {
	q.posted++
	if w.ID = q.prefix | uint64(uint32(q.posted)); w.Flags&ibv.Signalled != 0 || int(q.posted-q.signalled) >= q.size/4 {
		q.signalled = q.posted
		w.Flags |= ibv.Signalled
	}
}

// retire takes the low bits of the number of the last request that has completed.
func (q *sendQueue) retire(low uint32) { q.retired = q.posted - uint64(uint32(q.posted)-low) }
