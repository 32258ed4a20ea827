package standin

import (
	"encoding/binary"
	"math/bits"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// The values of enum ibv_qp_state, ibv_wr_opcode, ibv_send_flags and ibv_wc_status.
const (
	stateInit, stateReceiving, stateSending, stateFailed = 1, 2, 3, 6

	opWrite, opSend, opRead = 0, 2, 4

	fence, signalled, solicited, inline = 1, 2, 4, 8

	success, localLength, localProtection, flushed              = 0, 1, 4, 5
	remoteInvalid, remoteAccess, retryExceeded, notReadyTooLong = 9, 10, 12, 13
)

type piece struct{ addr, length, key uint64 }

func (w *words) pieces() (all []piece, size int) {
	for range w.next() {
		all = append(all, piece{w.next(), w.next(), w.next()})
		size += int(all[len(all)-1].length)
	}
	return all, size
}

type receive struct {
	id     uint64
	pieces []piece
	size   int
}

type receiveQueue struct {
	size    int
	posted  []receive
	waiting []*queuePair // whose next send found none
}

func (q *receiveQueue) pinned() int { return ring(32 * q.size) }

func (s *session) createReceiveQueue(args words) (words, unix.Errno) {
	if !s.card.Profile.SharedReceives || args[0] > maxReceives {
		return nil, unix.EOPNOTSUPP
	}
	return words{s.add(&receiveQueue{size: int(args[0])})}, 0
}

func (s *session) postReceive(args words) (words, unix.Errno) {
	q, shared := s.objects[args[0]].(*receiveQueue)
	if !shared {
		q = s.objects[args[0]].(*queuePair).receives
	}
	for args = args[1:]; len(args) > 0; {
		r := receive{id: args.next()}
		r.pieces, r.size = args.pieces()
		if q.posted = append(q.posted, r); len(q.posted) > q.size {
			s.fault("a receive queue of %d entries overflows", q.size)
			return nil, unix.ENOMEM
		}
	}
	waiting := q.waiting
	q.waiting = nil
	for _, sender := range waiting {
		sender.deliver()
	}
	return nil, 0
}

type request struct {
	id, op, flags, remoteAddr, remoteKey uint64
	pieces                               []piece
	size                                 int
	data                                 []byte // of an inline one

	waited, done bool
	status       uint64
}

type queuePair struct {
	*session
	number, state uint64
	cq            *completionQueue
	receives      *receiveQueue
	ownsReceives  bool

	size, maxPieces, maxInline int
	pkey                       uint16
	peerMay                    uint64

	// Its route.
	peer, lid      uint64
	global         bool
	gid            [16]byte
	maxReads       int
	retriesForEver bool

	requests    []*request // that have not completed
	started     int        // of those
	arrived     []*request // at the peer, which has yet to act on them
	reads       int        // under way
	taken       int        // places in the send queue
	unsignalled int        // requests that have completed since the last that said so
}

func (q *queuePair) pinned() int {
	entry := q.card.Profile.EntryOverhead + max(16*q.maxPieces, (q.maxInline+4+15)&^15)
	return ring(q.size*((entry+63)&^63)) + q.receives.pinned()*int(bit(q.ownsReceives))
}

func (s *session) createQueuePair(args words) (words, unix.Errno) {
	q := &queuePair{session: s, cq: s.objects[args[0]].(*completionQueue), size: int(args[2]), maxPieces: int(args[4]), maxInline: int(args[5])}
	if q.receives, _ = s.objects[args[1]].(*receiveQueue); q.receives == nil {
		q.receives, q.ownsReceives = &receiveQueue{size: int(args[3])}, true
	}
	switch p := s.card.Profile; {
	case s.card.made+1 == s.card.RefusedQueuePair:
		return nil, unix.ENOMEM
	case q.maxPieces > p.MaxPieces:
		return nil, unix.EINVAL
	case p.BadInline == Rounds && q.maxInline > 0:
		q.maxInline = min(1<<bits.Len(uint(q.maxInline-1)), p.MaxInline)
	case q.maxInline > p.MaxInline && p.BadInline == LeavesErrno:
		return nil, leavesErrno
	case q.maxInline > p.MaxInline:
		return nil, unix.EINVAL
	}
	q.number = s.add(q)
	s.card.made++
	s.queuePairs[q.number] = q
	return words{q.number, uint64(q.maxInline)}, 0
}

// destroy takes the queue pair's completions along, as providers do. So it loses the shared buffers that those name.
func (q *queuePair) destroy() {
	before := len(q.cq.entries)
	q.cq.entries = slices.DeleteFunc(q.cq.entries, func(c completion) bool { return c.owner == q })
	q.unpolled -= before - len(q.cq.entries)
	q.state, q.requests, q.arrived = stateFailed, nil, nil
	delete(q.queuePairs, q.number)
	q.failWaiters()
}

// failWaiters lets a peer that waits for one of the queue pair's buffers find that it has gone.
func (q *queuePair) failWaiters() {
	if peer := q.queuePairs[q.peer]; peer != nil {
		q.at(q.now, peer.deliver)
	}
}

func (s *session) modifyQueuePair(args words) (words, unix.Errno) {
	q, state := s.objects[args[0]].(*queuePair), args[1]
	switch {
	case state == stateFailed:
		q.fail()
		return nil, 0
	case state != q.state+1:
		return nil, unix.EINVAL
	case state == stateInit:
		q.pkey, q.peerMay = s.card.PKeys[args[2]], args[3]
	case state == stateReceiving && args[5] == 0 && (s.card.LID == 0 || s.card.NeedsGRH):
		return nil, unix.EINVAL
	case state == stateReceiving && s.card.SlowNeighbours > 0:
		s.card.SlowNeighbours--
		return nil, unix.ETIMEDOUT
	case state == stateReceiving:
		q.peer, q.global, q.lid = args[4], args[5] != 0, args[8]
		binary.NativeEndian.PutUint64(q.gid[:], args[6])
		binary.NativeEndian.PutUint64(q.gid[8:], args[7])
	case int(args[9]) > s.card.Profile.MaxReads:
		return nil, unix.EINVAL
	default:
		q.maxReads, q.retriesForEver = int(args[9]), args[10] == 7
	}
	q.state = state
	return nil, 0
}

func (s *session) postSend(args words) (words, unix.Errno) {
	q, counts := s.objects[args.next()].(*queuePair), &s.card.counts
	s.used = true
	for counts.Doorbells++; len(args) > 0; counts.Requests++ {
		r := &request{id: args.next(), op: args.next(), flags: args.next(), remoteAddr: args.next(), remoteKey: args.next()}
		r.pieces, r.size = args.pieces()
		if q.taken++; q.taken > q.size || len(r.pieces) > q.maxPieces || r.flags&inline != 0 && r.size > q.maxInline || q.state < stateSending {
			s.fault("request %d of %d, with %d pieces, %d bytes and the flags %#x, in the state %d", q.taken, q.size, len(r.pieces), r.size, r.flags, q.state)
			return nil, unix.ENOMEM
		}
		if r.flags&inline != 0 {
			r.data = q.gather(r.pieces)
		}
		counts.Fences += int(r.flags & fence)
		counts.Reads, counts.Sends = counts.Reads+int(bit(r.op == opRead)), counts.Sends+int(bit(r.op == opSend))
		q.requests = append(q.requests, r)
	}
	if q.state == stateFailed {
		q.fail()
	}
	q.start()
	return nil, 0
}

// start begins the requests that may, in order.
func (q *queuePair) start() {
	for ; q.started < len(q.requests); q.started++ {
		r := q.requests[q.started]
		if r.op == opRead && q.reads == q.maxReads || r.flags&fence != 0 && q.reads > 0 {
			break
		}
		size := r.size
		if r.op == opRead {
			q.reads, size = q.reads+1, 0
		}
		q.at(q.transmit(q.card, size), func() {
			if q.state != stateFailed {
				q.arrived = append(q.arrived, r)
				q.deliver()
			}
		})
	}
	inFlight := 0
	for _, r := range q.requests[:q.started] {
		inFlight += r.size
	}
	q.card.counts.MostInFlight = max(q.card.counts.MostInFlight, inFlight)
}

// reaches reports whether q's packets get to another queue pair.
func (q *queuePair) reaches(to *queuePair) bool {
	if to == nil || to.peer != q.number || to.state != stateReceiving && to.state != stateSending {
		return false
	}
	from, dest := q.card, to.card
	switch {
	case from.down || dest.down || from.Network != dest.Network || q.global && q.gid != dest.gid:
		return false
	case from.LID == 0:
		return dest.LID == 0
	case q.pkey&0x7fff != to.pkey&0x7fff || (q.pkey|to.pkey)&0x8000 == 0:
		return false
	case from.Subnet == dest.Subnet:
		return q.lid == uint64(dest.LID) && (q.global || !dest.NeedsGRH)
	}
	floating := binary.BigEndian.Uint16(dest.gid[4:])
	return q.global && q.lid != 0 && (q.lid == uint64(from.RouterLID) || q.lid == uint64(floating))
}

// deliver has the peer act on the requests that have arrived, until one needs a receive buffer that is not there.
func (q *queuePair) deliver() {
	for len(q.arrived) > 0 {
		r, peer, answered := q.arrived[0], q.queuePairs[q.peer], q.now+oneWay
		switch {
		case r.flags&inline == 0 && !q.covers(r.pieces, localWrite*bit(r.op == opRead)):
			r.status = localProtection
		case !q.reaches(peer) || !peer.reaches(q):
			r.status = retryExceeded
		case r.op != opSend:
			r.status = q.access(r, peer)
		case len(peer.receives.posted) > 0:
			r.status = q.send(r, peer)
		case !q.retriesForEver:
			r.status = notReadyTooLong
		default:
			if q.card.counts.NotReady += int(bit(!r.waited)); !slices.Contains(peer.receives.waiting, q) {
				peer.receives.waiting = append(peer.receives.waiting, q)
			}
			r.waited = true
			return
		}
		if q.arrived = q.arrived[1:]; r.status != success {
			q.arrived = nil
		} else if r.op == opRead {
			answered = q.transmit(peer.card, r.size)
		}
		q.at(answered, func() { q.finish(r) })
	}
}

func (s *session) covers(pieces []piece, rights uint64) bool {
	return !slices.ContainsFunc(pieces, func(p piece) bool { return !s.allows(p.key, p.addr, p.length, rights) })
}

func (s *session) gather(pieces []piece) (data []byte) {
	for _, p := range pieces {
		data = append(data, make([]byte, p.length)...)
		reach(s.pid, p.addr, data[len(data)-int(p.length):], false)
	}
	return data
}

func (s *session) scatter(pieces []piece, data []byte) (alive bool) {
	alive = true
	for _, p := range pieces {
		n := min(len(data), int(p.length))
		alive, data = alive && reach(s.pid, p.addr, data[:n], true), data[n:]
	}
	return alive
}

func (q *queuePair) access(r *request, peer *queuePair) (status uint64) {
	right := uint64(remoteRead)
	if r.op == opWrite {
		right = remoteWrite
	}
	if peer.peerMay&right == 0 || !peer.allows(r.remoteKey, r.remoteAddr, uint64(r.size), right) {
		peer.fail()
		return remoteAccess
	}
	data := make([]byte, r.size)
	if r.op == opWrite {
		data = q.gather(r.pieces)
	}
	if !reach(peer.pid, r.remoteAddr, data, r.op == opWrite) {
		return retryExceeded
	}
	if r.op == opRead {
		q.scatter(r.pieces, data)
	}
	return success
}

func (q *queuePair) send(r *request, peer *queuePair) (status uint64) {
	into := peer.receives.posted[0]
	peer.receives.posted = peer.receives.posted[1:]
	if r.flags&inline == 0 {
		r.data = q.gather(r.pieces)
	}
	c := completion{id: into.id, length: uint64(r.size), owner: peer}
	switch {
	case r.size > into.size || !peer.covers(into.pieces, localWrite):
		c.status, status = localLength, remoteInvalid
		defer peer.fail()
	case !peer.scatter(into.pieces, r.data):
		status = retryExceeded
	}
	peer.complete(peer.cq, c, r.flags&solicited != 0)
	return status
}

// finish completes r, and the requests behind it that were waiting for that.
func (q *queuePair) finish(r *request) {
	if r.done = true; q.state == stateFailed {
		return
	}
	if r.op == opRead {
		q.reads--
		q.card.counts.ReceivedBytes += r.size
	}
	for len(q.requests) > 0 && q.requests[0].done {
		r := q.requests[0]
		q.requests, q.started = q.requests[1:], q.started-1
		if q.report(r); r.status != success {
			q.fail()
		}
	}
	q.start()
}

func (q *queuePair) report(r *request) {
	if q.unsignalled++; r.flags&signalled != 0 || r.status != success {
		q.complete(q.cq, completion{id: r.id, status: r.status, owner: q, frees: q.unsignalled}, false)
		q.unsignalled = 0
	}
}

// drain gives back a shared buffer, if the card is slow to, and says so.
func (q *queuePair) drain() {
	const lastReceiveReached = 16
	shared := q.receives
	if q.card.SlowFlush == 0 || len(shared.posted) == 0 {
		notify(q.async, lastReceiveReached, q.number)
		return
	}
	held := shared.posted[0]
	shared.posted = shared.posted[1:]
	time.AfterFunc(q.card.SlowFlush, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.queuePairs[q.number] == q {
			q.complete(q.cq, completion{id: held.id, status: flushed, owner: q}, false)
			notify(q.async, lastReceiveReached, q.number)
		}
	})
}

func (q *queuePair) fail() {
	if q.state != stateFailed && !q.ownsReceives {
		q.drain()
	}
	for _, r := range q.requests {
		r.status = flushed
		q.report(r)
	}
	q.state, q.requests, q.arrived, q.started = stateFailed, nil, nil, 0
	if q.failWaiters(); q.ownsReceives {
		for _, r := range q.receives.posted {
			q.complete(q.cq, completion{id: r.id, status: flushed, owner: q}, false)
		}
		q.receives.posted = nil
	}
}
