package verbs

import (
	"fmt"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/rcache"
)

// receiveID plus a slot's index is the id of its work request. Those of send queues are lower.
const receiveID = 1 << 63

// A receiveQueue is a device's shared one, or a queue pair.
type receiveQueue interface {
	Receive(baseID uint64, first ibv.Local, slots []uint16) error
}

// receiveSlots are the buffers of a receiveQueue. Whoever finds a frame in one copies it out and posts
// the slot again at once, so a connection whose program is slow keeps none from the others.
type receiveSlots struct {
	queue  receiveQueue
	memory rdma.Buffer
	count  int
}

func newReceiveSlots(pool *rdma.Pool, queue receiveQueue, count int) (*receiveSlots, error) {
	memory, err := pool.Alloc(count * slotSize)
	if err != nil {
		return nil, fmt.Errorf("verbs: allocating receive buffers: %w", err)
	}
	r, all := &receiveSlots{queue, memory, count}, make([]uint16, count)
	for i := range all {
		all[i] = uint16(i)
	}
	return r, r.post(all)
}

func (r *receiveSlots) slot(index uint16) []byte {
	return r.memory.Bytes()[int(index)*slotSize:][:slotSize]
}

func (r *receiveSlots) post(slots []uint16) error {
	return r.queue.Receive(receiveID, localOf(r.memory, r.slot(0)), slots)
}

// free follows the end of the queue. r may be nil.
func (r *receiveSlots) free() {
	if r != nil {
		r.memory.Free()
	}
}

// localOf names a part of a buffer in a work request.
func localOf(buffer rdma.Buffer, part []byte) ibv.Local {
	return ibv.Local{Addr: rcache.RangeOf(part).Addr, Len: uint32(len(part)), Key: buffer.MR().LKey()}
}

// An arrival is a frame, in memory that is not pinned.
type arrival struct {
	bytes []byte
	frame link.Frame // once it is parsed
}

var spareArrivals spare.Sized[arrival]

func newArrival(b []byte) *arrival {
	a := spareArrivals.For(len(b)).Take()
	a.bytes = append(a.bytes[:0], b...)
	return a
}

func (a *arrival) recycle() { spareArrivals.For(len(a.bytes)).Put(a) }
