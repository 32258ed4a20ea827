package standin

import (
	"encoding/binary"
	"math/bits"
	"net"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// A session is an open device. It has one protection domain.
type session struct {
	*fabric
	socket  *net.UnixConn
	pid     int
	card    *card
	async   *net.UnixConn
	dead    bool // since a reset
	objects map[uint64]object
	regions map[uint64]*region // by key
}

// An object is what a handle names.
type object interface {
	// pinned is how many bytes of the process's memory it holds.
	pinned() int
}

// words are a verb's arguments or results.
type words []uint64

func (w *words) next() (word uint64) {
	word, *w = (*w)[0], (*w)[1:]
	return word
}

// leavesErrno is a failure that libibverbs.c does not put into errno.
const leavesErrno = ^unix.Errno(0)

// verbs is in the order of the enum in libibverbs.c.
var verbs = [...]func(*session, words) (words, unix.Errno){
	(*session).listen, (*session).list, (*session).open, (*session).queryDevice, (*session).queryPort,
	(*session).allocDomain, (*session).register, (*session).createCompletionQueue, (*session).createReceiveQueue,
	(*session).createQueuePair, (*session).modifyQueuePair, (*session).destroy,
	(*session).postSend, (*session).postReceive, (*session).poll, (*session).arm,
}

func (f *fabric) serve(socket *net.UnixConn) {
	s := &session{fabric: f, socket: socket, objects: map[uint64]object{}, regions: map[uint64]*region{}}
	defer s.close()
	raw, _ := socket.SyscallConn() // it has just been accepted
	_ = raw.Control(func(fd uintptr) {
		if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			s.pid = int(peer.Pid)
		}
	})
	for b := make([]byte, 16<<10); ; {
		n, err := socket.Read(b)
		if err != nil {
			return
		}
		request := make(words, n/8)
		for i := range request {
			request[i] = binary.NativeEndian.Uint64(b[8*i:])
		}
		notify(socket, s.answer(request)...)
	}
}

func (s *session) answer(request words) words {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.dead {
		return words{uint64(unix.EIO)}
	}
	results, errno := verbs[request[0]](s, request[1:])
	s.catchUp()
	return append(words{uint64(errno)}, results...)
}

func notify(to *net.UnixConn, message ...uint64) {
	b, _ := binary.Append(nil, binary.NativeEndian, message)
	_, _ = to.Write(b) // its process may have gone
}

func (s *session) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.destroyAll(); s.card != nil {
		delete(s.card.sessions, s)
	}
	_ = s.socket.Close()
	s.catchUp()
}

func (s *session) destroyAll() {
	for _, o := range s.objects {
		if q, ok := o.(*queuePair); ok {
			q.destroy()
		}
	}
	for _, o := range s.objects {
		if cq, ok := o.(*completionQueue); ok {
			s.unpolled -= len(cq.entries)
		}
	}
	clear(s.objects)
	clear(s.regions)
}

func (s *session) add(o object) uint64 {
	handle := s.newHandle()
	s.objects[handle] = o
	return handle
}

func (s *session) listen(words) (words, unix.Errno) {
	handle := s.newHandle()
	s.listeners[handle] = s.socket
	return words{handle}, 0
}

func (s *session) list(words) (words, unix.Errno) {
	results := words{uint64(len(s.cards))}
	for _, c := range s.cards {
		var name [16]byte
		copy(name[:15], c.Name)
		results = append(results, binary.NativeEndian.Uint64(name[:]), binary.NativeEndian.Uint64(name[8:]))
	}
	return results, 0
}

const (
	vectors        = 8
	maxCompletions = 1 << 20
	maxReceives    = 1 << 14
)

func (s *session) open(args words) (words, unix.Errno) {
	s.card, s.async = s.cards[args[0]], s.listeners[args[1]]
	s.card.sessions[s] = true
	return words{vectors}, 0
}

func (s *session) queryDevice(words) (words, unix.Errno) {
	p := s.card.Profile
	return words{1 << 40, uint64(p.MaxPieces), uint64(p.MaxReads), maxReceives * bit(p.SharedReceives), maxCompletions}, 0
}

func (s *session) queryPort(words) (words, unix.Errno) {
	return words{uint64(s.card.LID), bit(s.card.NeedsGRH)}, 0
}

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

type domain struct{}

func (domain) pinned() int { return 0 }

func (s *session) allocDomain(words) (words, unix.Errno) { return words{s.add(domain{})}, 0 }

// The bits of enum ibv_access_flags.
const localWrite, remoteWrite, remoteRead, relaxed = 1, 2, 4, 1 << 20

type region struct{ addr, length, access, key uint64 }

func (r *region) pinned() int { return pages(int(r.addr)%os.Getpagesize() + int(r.length)) }

func pages(size int) int { return (size + os.Getpagesize() - 1) &^ (os.Getpagesize() - 1) }

// ring is the memory of a queue, whose size drivers round up to a power of two.
func ring(size int) int {
	if size == 0 {
		return 0
	}
	return pages(1 << bits.Len(uint(size-1)))
}

func (s *session) register(args words) (words, unix.Errno) {
	r, c := &region{args[0], args[1], args[2], s.newHandle() << 8}, s.card
	switch {
	case args[3] != 0 && !c.DMABuf:
		return nil, unix.EOPNOTSUPP
	case r.access&remoteWrite != 0 && r.access&localWrite == 0:
		return nil, unix.EINVAL
	case c.Profile.ReusesKeys && len(c.freeKeys) > 0:
		r.key, c.freeKeys = c.freeKeys[len(c.freeKeys)-1], c.freeKeys[:len(c.freeKeys)-1]
	}
	s.regions[r.key] = r
	return words{s.add(r), r.key}, 0
}

// allows reports whether a key reaches some bytes with some rights.
func (s *session) allows(key, addr, length, rights uint64) bool {
	r := s.regions[key]
	return r != nil && r.access&rights == rights && addr >= r.addr && length <= r.length && addr-r.addr <= r.length-length
}

func (s *session) destroy(args words) (words, unix.Errno) {
	inUse := func(uses func(*queuePair) bool) bool {
		for _, o := range s.objects {
			if q, ok := o.(*queuePair); ok && uses(q) {
				return true
			}
		}
		return false
	}
	switch o := s.objects[args[0]].(type) {
	case domain:
		for _, other := range s.objects {
			if _, isCQ := other.(*completionQueue); !isCQ && other != o {
				return nil, unix.EBUSY
			}
		}
	case *region:
		delete(s.regions, o.key)
		s.card.freeKeys = append(s.card.freeKeys, o.key)
	case *completionQueue:
		if inUse(func(q *queuePair) bool { return q.cq == o }) {
			return nil, unix.EBUSY
		}
		s.unpolled -= len(o.entries)
	case *receiveQueue:
		if inUse(func(q *queuePair) bool { return q.receives == o }) {
			return nil, unix.EBUSY
		}
	case *queuePair:
		o.destroy()
	}
	delete(s.objects, args[0])
	return nil, 0
}

type completion struct {
	id, status, length uint64
	owner              *queuePair
	frees              int // places in its owner's send queue, once it is polled
}

type completionQueue struct {
	size    int
	vector  uint64
	channel *net.UnixConn
	entries []completion

	onAny, onSolicited bool
}

func (q *completionQueue) pinned() int { return ring(64 * (q.size + 1)) }

func (s *session) createCompletionQueue(args words) (words, unix.Errno) {
	if args[0] > maxCompletions || args[2] >= vectors {
		return nil, unix.EINVAL
	}
	return words{s.add(&completionQueue{size: int(args[0]), channel: s.listeners[args[1]], vector: args[2]})}, 0
}

func (s *session) complete(q *completionQueue, c completion, solicited bool) {
	if q.entries = append(q.entries, c); len(q.entries) > q.size {
		s.fault("a completion queue of %d entries overflows", q.size)
	}
	s.unpolled++
	s.card.counts.Completions++
	if q.onAny || q.onSolicited && (solicited || c.status != success) {
		q.onAny, q.onSolicited = false, false
		notify(q.channel, 0, 0)
	}
}

func (s *session) poll(args words) (words, unix.Errno) {
	q := s.objects[args[0]].(*completionQueue)
	n := min(len(q.entries), int(args[1]))
	results := words{uint64(n)}
	for _, c := range q.entries[:n] {
		c.owner.taken -= c.frees
		results = append(results, c.id, c.status, c.length, c.owner.number)
	}
	q.entries, s.unpolled, s.used = slices.Delete(q.entries, 0, n), s.unpolled-n, s.used || n > 0
	return results, 0
}

func (s *session) arm(args words) (words, unix.Errno) {
	q := s.objects[args[0]].(*completionQueue)
	q.onAny, q.onSolicited = q.onAny || args[1] == 0, true
	return nil, 0
}
