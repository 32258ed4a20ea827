package shm

import (
	"io"
	"sync/atomic"

	"github.com/pinpool/pinpool/internal/cpu"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/lock"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// cursor counts the slots and data bytes of one direction. Both counts wrap.
type cursor struct{ slots, bytes uint32 }

// firstCursor is just below the wrap, so that every connection crosses it early
// and a mistake there cannot hide for a month.
var firstCursor = cursor{slots: 1<<32 - 2*slotCount, bytes: 1<<32 - 2*dataSize}

func (c cursor) word() uint64 { return uint64(c.slots)<<32 | uint64(c.bytes) }

func cursorOf(word uint64) cursor { return cursor{uint32(word >> 32), uint32(word)} }

func (c cursor) since(earlier cursor) cursor {
	return cursor{c.slots - earlier.slots, c.bytes - earlier.bytes}
}

// An area holds the payloads that do not fit their slots: region.data, or an annex.
// Writer and reader each work out the next offset from the lengths, so none has to be trusted.
type area struct {
	bytes  []byte
	offset uint32
}

type areaID uint32

const (
	inRegion areaID = iota
	annexed
)

// areaOf takes the low bits of a stamp.
func areaOf(length uint32) areaID { return areaID(length / inAnnex & 1) }

// place returns where the next payload of n bytes begins and its padding ends, and how
// much of the area it uses up. It never wraps.
func (a *area) place(n uint32) (start, end, used uint32) {
	padded := (n + lineSize - 1) &^ (lineSize - 1)
	if left := uint32(len(a.bytes)) - a.offset; padded > left {
		return 0, padded, left + padded
	}
	return a.offset, a.offset + padded, padded
}

// A stamp holds, from the top: the low 16 bits of the slot's number, the kind,
// the ticket, whether the payload is in the annex, and its length.
const (
	stampLengthBits = 24
	inAnnex         = 1 << (stampLengthBits - 1)
)

func stampOf(number uint32, h link.Header, length int) uint64 {
	return uint64(number)<<48 | uint64(h.Kind)<<40 | uint64(h.Ticket)<<stampLengthBits | uint64(length)
}

// ring is this side's view of both directions.
type ring struct {
	own, peer *region
	doorbell  func()

	written    cursor
	out        [2]area // the region's, and the annex while it is open
	annex      annex
	freed      cursor // of written, as last loaded from the peer
	readAtSend uint32 // read.slots at the last Send
	blocked    bool   // the last Send found no room

	read      cursor
	in        [2]area
	peerAnnex atomic.Pointer[[annexSize]byte] // stored by whoever reads the socket
	peeked    uint32                          // the low bits of the frame's stamp
	published cursor                          // of read
	frame     link.Frame
	caughtUp  bool // the last Catch found no frame at first

	arming  uint64 // own.armed
	rungFor uint64 // the peer's last arming that was rung for
	nudged  uint32 // written.slots at the last Nudge
	fence   atomic.Uint32
}

func (r *ring) init(own, peer *region, doorbell func(), passAnnex func(fd int) error) {
	r.own, r.peer, r.doorbell = own, peer, doorbell
	r.out[inRegion].bytes, r.in[inRegion].bytes, r.annex.peer, r.annex.pass = own.data[:], peer.data[:], peer, passAnnex
	r.written, r.freed, r.read, r.published = firstCursor, firstCursor, firstCursor, firstCursor
	r.readAtSend = firstCursor.slots
}

// MaxPayload implements link.Link.
func (r *ring) MaxPayload() int { return maxPayload }

// Send implements link.Link.
func (r *ring) Send(h link.Header, payload []byte) (sent bool, err error) {
	if len(payload) > inlineSize {
		return r.sendLong(h, payload)
	}
	if r.written.slots-r.freed.slots >= slotCount {
		if ok, err := r.findRoom(0, dataSize); !ok {
			return false, err
		}
	}
	defer safecopy.End(safecopy.Begin(), &err)
	s := &r.own.slots[r.written.slots%slotCount]
	copy(s.inline[:], payload)
	r.commit(s, h, len(payload))
	return true, nil
}

// sendLong keeps a conversation to the region, which is large enough for that and closer at hand.
func (r *ring) sendLong(h link.Header, payload []byte) (sent bool, err error) {
	if len(payload) < minAnnexed || r.conversing() {
		return r.sendThrough(inRegion, h, payload)
	}
	a := &r.annex
	a.mu.Lock()
	defer a.mu.Unlock()
	if r.out[annexed].bytes = a.usable(); r.out[annexed].bytes == nil {
		if sent, err = r.sendThrough(inRegion, h, payload); sent {
			a.missed(len(payload))
		}
	} else if sent, err = r.sendThrough(annexed, h, payload); sent {
		a.used, a.needed = true, r.written.slots
	}
	return sent, err
}

// conversing reports whether a frame has been read since the last was sent.
func (r *ring) conversing() bool { return r.read.slots != r.readAtSend }

func (r *ring) sendThrough(where areaID, h link.Header, payload []byte) (sent bool, err error) {
	a, conversing := &r.out[where], r.conversing()
	start, end, used := a.place(uint32(len(payload)))
	if !r.fits(used, len(a.bytes)) {
		if ok, err := r.findRoom(used, len(a.bytes)); !ok {
			return false, err
		}
	}
	defer safecopy.End(safecopy.Begin(), &err)
	cpu.CopyToShared(a.bytes[start:end], payload)
	a.offset, r.written.bytes = end, r.written.bytes+used
	r.commit(&r.own.slots[r.written.slots%slotCount], h, len(payload)|int(where)*inAnnex)
	r.prefetch(a, uint32(len(payload)), conversing)
	return true, nil
}

// bytesAhead is about what a stream writes while one line comes back from the reader.
const bytesAhead = 1024

// prefetch takes lines back from the reader for more payloads of n bytes. A conversation has idle time for
// all of the next. A stream has none, and it pays only for those that are too short to prefetch for themselves.
func (r *ring) prefetch(a *area, n uint32, conversing bool) {
	start, end, used := a.place(n)
	if !conversing {
		start, end, used = start+bytesAhead, end+bytesAhead, used+bytesAhead
	}
	if (conversing || n <= bytesAhead) && end <= uint32(len(a.bytes)) && r.fits(used, len(a.bytes)) {
		cpu.PrefetchForWrite(&a.bytes[start], int(end-start)/lineSize)
	}
}

// commit hands the next slot, s, to the peer.
func (r *ring) commit(s *slot, h link.Header, length int) {
	s.word = h.Word
	s.stamp.Store(stampOf(r.written.slots, h, length))
	r.written.slots++
	r.readAtSend = r.read.slots
	r.wake(wantsFrames)
	// The peer read this line a lap ago, so the next stores would wait for it.
	cpu.PrefetchForWrite(&r.own.slots[(r.written.slots+slotsAhead)%slotCount].inline[0], 1)
}

// slotsAhead is far enough that the peer is not polling the slot yet.
const slotsAhead = 4

// fits reports whether there is a slot, and room for some bytes in an area of a size. The
// cursor counts the bytes of both areas together, which errs on the safe side for each.
func (r *ring) fits(bytes uint32, size int) bool {
	used := r.written.since(r.freed)
	return used.slots < slotCount && (bytes == 0 || used.bytes+bytes <= uint32(size))
}

// findRoom looks how far the peer has come. While armed it asks for the
// doorbell first, since nobody will look again.
func (r *ring) findRoom(bytes uint32, size int) (bool, error) {
	r.blocked = true
	if r.arming&(wantsFrames|wantsRoom) == wantsFrames {
		r.Arm()
	}
	freed := cursorOf(r.peer.consumed.Load())
	if gain, out := freed.since(r.freed), r.written.since(r.freed); gain.slots > out.slots || gain.bytes > out.bytes {
		return false, link.Violation("it claims to have read frames that were never written")
	}
	r.freed = freed
	r.blocked = !r.fits(bytes, size)
	return !r.blocked, nil
}

// Peek implements link.Link.
func (r *ring) Peek() (*link.Frame, error) {
	s := &r.peer.slots[r.read.slots%slotCount]
	stamp := s.stamp.Load()
	if number := uint16(stamp >> 48); number != uint16(r.read.slots) {
		if stamp != 0 && number != uint16(r.read.slots-slotCount) {
			return nil, link.Violation("its ring holds garbage")
		}
		if r.peer.ended.Load() != 0 && s.stamp.Load() == stamp {
			return nil, io.EOF
		}
		return nil, nil
	}
	r.peeked = uint32(stamp) & (1<<stampLengthBits - 1)
	if r.peeked&inAnnex != 0 && r.in[annexed].bytes == nil {
		theirs := r.peerAnnex.Load()
		if theirs == nil {
			return nil, link.Violation("a frame in an annex that it never passed")
		}
		r.in[annexed].bytes = theirs[:]
	}
	if length := r.peeked &^ inAnnex; length > maxPayload {
		return nil, link.Violation("a frame of %d bytes", length)
	}
	r.frame.Header = link.Header{Kind: uint8(stamp >> 40), Ticket: link.Ticket(stamp >> stampLengthBits), Word: s.word}
	r.frame.Payload = r.payload(s, r.peeked)
	return &r.frame, nil
}

// streamPauses is how long a reader that has caught up with a stream stays away.
// On the writer's heels, it would take each slot's line from it just before the store.
const streamPauses = 32

// Catch implements link.Catcher.
func (r *ring) Catch(h link.Header, dst []byte, polls int, held *lock.Mutex) int {
	s := &r.peer.slots[r.read.slots%slotCount]
	if polls > 0 {
		r.poll(s, polls, held)
	}
	length := s.stamp.Load() ^ stampOf(r.read.slots, h, 0) // huge unless number, kind and ticket are as wanted
	if length&^inAnnex > uint64(min(len(dst), maxPayload)) || s.word != h.Word || length&inAnnex != 0 && r.in[annexed].bytes == nil {
		return -1
	}
	n := copy(dst, r.payload(s, uint32(length)))
	r.advance(uint32(length))
	return n
}

// poll waits a little for the next frame, in s.
func (r *ring) poll(s *slot, polls int, held *lock.Mutex) {
	if r.caughtUp && r.read.slots-r.readAtSend > 1 {
		for range streamPauses {
			cpu.Pause()
		}
	}
	empty := func() bool { return uint16(s.stamp.Load()>>48) != uint16(r.read.slots) }
	for r.caughtUp = empty(); polls > 0 && empty() && !held.Wanted(); polls-- {
		cpu.Pause()
	}
}

// payload is that of the frame in s. The length may have the bit inAnnex.
func (r *ring) payload(s *slot, length uint32) []byte {
	if length <= inlineSize {
		return s.inline[:length]
	}
	a, n := &r.in[areaOf(length)], length&^inAnnex
	start, _, _ := a.place(n)
	return a.bytes[start:][:n]
}

// Advance implements link.Link.
func (r *ring) Advance() { r.advance(r.peeked) }

// advance tells the peer in batches, which are small enough that a writer
// without room always has a batch outstanding.
func (r *ring) advance(length uint32) {
	if r.read.slots++; length > inlineSize {
		a := &r.in[areaOf(length)]
		_, end, used := a.place(length &^ inAnnex)
		a.offset, r.read.bytes = end, r.read.bytes+used
	}
	if r.read.slots-r.published.slots >= slotCount/4 || r.read.bytes-r.published.bytes >= maxPayload {
		r.publish()
	}
}

// publishBefore lets the peer see, ahead of a long copy of n bytes, that its
// frames were read, so that it does not nudge.
func (r *ring) publishBefore(n int) {
	if n > 4*maxPayload && r.published != r.read {
		r.publish()
	}
}

func (r *ring) publish() {
	r.published = r.read
	r.own.consumed.Store(r.published.word())
	r.wake(wantsRoom)
}

// SetWithdrawn implements link.Lane.
func (r *ring) SetWithdrawn(t link.Ticket, withdrawn bool) {
	if word, bit := &r.own.withdrawn[t/64], uint64(1)<<(t%64); withdrawn {
		word.Or(bit)
	} else {
		word.And(^bit)
	}
	r.fence.Add(1) // keeps the caller's next writes to its buffer behind the flag on arm64
}

// Withdrawn implements link.Lane.
func (r *ring) Withdrawn(t link.Ticket) bool {
	r.fence.Add(1) // keeps the copy's reads ahead of the flag's on arm64
	return r.peer.withdrawn[t/64].Load()>>(t%64)&1 != 0
}

// Shutdown implements link.Link. The peer's mapping keeps the frames alive.
func (r *ring) Shutdown() (bool, error) {
	r.own.ended.Store(1)
	r.wake(wantsFrames)
	return true, nil
}
