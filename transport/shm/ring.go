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

// position is where the next frame goes. Writer and reader each work it out
// from the lengths, so no offset has to be trusted.
type position struct {
	cursor
	offset uint32 // in region.data
}

// after returns the position behind a frame with a payload of n bytes. One that
// is not inline ends at the new offset, less its padding; it never wraps.
func (p position) after(n uint32) (next position, start uint32) {
	p.slots++
	if n <= inlineSize {
		return p, 0
	}
	padded := (n + lineSize - 1) &^ (lineSize - 1)
	if p.offset+padded > dataSize {
		p.bytes += dataSize - p.offset
		p.offset = 0
	}
	start = p.offset
	p.bytes += padded
	p.offset += padded
	return p, start
}

// A stamp holds, from the top: the low 16 bits of the slot's number, the kind,
// the ticket and the payload's length.
const stampLengthBits = 24

func stampOf(number uint32, h link.Header, length int) uint64 {
	return uint64(number)<<48 | uint64(h.Kind)<<40 | uint64(h.Ticket)<<stampLengthBits | uint64(length)
}

// A word in region.armed is a count of the times it was armed, above these bits.
const (
	wantsFrames = 1 << iota
	wantsRoom
	nextArming
)

// ring is this side's view of both directions.
type ring struct {
	own, peer *region
	doorbell  func()

	written    position
	freed      cursor // of written, as last loaded from the peer
	readAtSend uint32 // read.slots at the last Send
	blocked    bool   // the last Send found no room

	read      position
	afterPeek position
	published cursor // of read
	frame     link.Frame
	caughtUp  bool // the last Catch found no frame at first

	arming  uint64 // own.armed
	rungFor uint64 // the peer's last arming that was rung for
	nudged  uint32 // written.slots at the last Nudge
	fence   atomic.Uint32
}

func (r *ring) init(own, peer *region, doorbell func()) {
	r.own, r.peer, r.doorbell = own, peer, doorbell
	r.written.cursor, r.freed, r.read.cursor, r.published = firstCursor, firstCursor, firstCursor, firstCursor
}

// MaxPayload implements link.Link.
func (r *ring) MaxPayload() int { return maxPayload }

// Send implements link.Link.
func (r *ring) Send(h link.Header, payload []byte) (sent bool, err error) {
	next, start := r.written.after(uint32(len(payload)))
	if !r.fits(next) {
		if ok, err := r.findRoom(next); !ok {
			return false, err
		}
	}
	defer safecopy.End(safecopy.Begin(), &err)
	s := &r.own.slots[r.written.slots%slotCount]
	if len(payload) <= inlineSize {
		copy(s.inline[:], payload)
	} else {
		copy(r.own.data[start:], payload)
	}
	s.word = h.Word
	s.stamp.Store(stampOf(r.written.slots, h, len(payload)))
	r.written = next
	r.wake(wantsFrames)

	// The peer read these lines a lap ago, so the next stores would wait for them.
	cpu.PrefetchForWrite(&r.own.slots[(next.slots+slotsAhead)%slotCount].inline[0], 1)
	// In a stream there is no idle time to hide this in, and it only competes with the reader.
	if len(payload) > inlineSize && r.read.slots != r.readAtSend {
		r.prefetchData(uint32(len(payload)))
	}
	r.readAtSend = r.read.slots
	return true, nil
}

// slotsAhead is far enough that the peer is not polling the slot yet.
const slotsAhead = 4

// prefetchData gets ready for another payload of n bytes, where the peer has finished reading.
func (r *ring) prefetchData(n uint32) {
	if next, start := r.written.after(n); r.fits(next) {
		cpu.PrefetchForWrite(&r.own.data[start], int(n+lineSize-1)/lineSize)
	}
}

func (r *ring) fits(next position) bool {
	used := next.since(r.freed)
	return used.slots <= slotCount && used.bytes <= dataSize
}

// findRoom looks how far the peer has come. While armed it asks for the
// doorbell first, since nobody will look again.
func (r *ring) findRoom(next position) (bool, error) {
	r.blocked = true
	if r.arming&(wantsFrames|wantsRoom) == wantsFrames {
		r.Arm()
	}
	freed := cursorOf(r.peer.consumed.Load())
	if gain, out := freed.since(r.freed), r.written.since(r.freed); gain.slots > out.slots || gain.bytes > out.bytes {
		return false, link.Violation("it claims to have read frames that were never written")
	}
	r.freed = freed
	r.blocked = !r.fits(next)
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
	length := uint32(stamp) & (1<<stampLengthBits - 1)
	if length > maxPayload {
		return nil, link.Violation("a frame of %d bytes", length)
	}
	var start uint32
	r.afterPeek, start = r.read.after(length)
	r.frame.Header = link.Header{Kind: uint8(stamp >> 40), Ticket: link.Ticket(stamp >> stampLengthBits), Word: s.word}
	r.frame.Payload = r.payload(s, start, length)
	return &r.frame, nil
}

// streamPauses is how long a reader that has caught up with a stream stays away.
// On the writer's heels, it would take each slot's line from it just before the store.
const streamPauses = 32

// Catch implements link.Catcher.
func (r *ring) Catch(h link.Header, dst []byte, polls int, held *lock.Mutex) int {
	s := &r.peer.slots[r.read.slots%slotCount]
	want, room := stampOf(r.read.slots, h, 0), uint64(min(len(dst), maxPayload))
	if polls > 0 && r.caughtUp && r.read.slots-r.readAtSend > 1 {
		for range streamPauses {
			cpu.Pause()
		}
	}
	stamp := s.stamp.Load()
	r.caughtUp = (stamp^want)>>48 != 0
	for ; (stamp^want)>>48 != 0 && polls > 0 && !held.Wanted(); polls-- {
		cpu.Pause()
		stamp = s.stamp.Load()
	}
	length := stamp ^ want // huge unless number, kind and ticket are as wanted
	if length > room || s.word != h.Word {
		return -1
	}
	next, start := r.read.after(uint32(length))
	copy(dst, r.payload(s, start, uint32(length)))
	r.advanceTo(next)
	return int(length)
}

func (r *ring) payload(s *slot, start, length uint32) []byte {
	if length <= inlineSize {
		return s.inline[:length]
	}
	return r.peer.data[start : start+length]
}

// Advance implements link.Link.
func (r *ring) Advance() { r.advanceTo(r.afterPeek) }

// advanceTo tells the peer in batches, which are small enough that a writer
// without room always has a batch outstanding.
func (r *ring) advanceTo(next position) {
	r.read = next
	if next.slots-r.published.slots >= slotCount/4 || next.bytes-r.published.bytes >= maxPayload {
		r.publish()
	}
}

// publishBefore lets the peer see, ahead of a long copy of n bytes, that its
// frames were read, so that it does not nudge.
func (r *ring) publishBefore(n int) {
	if n > 4*maxPayload && r.published != r.read.cursor {
		r.publish()
	}
}

func (r *ring) publish() {
	r.published = r.read.cursor
	r.own.consumed.Store(r.published.word())
	r.wake(wantsRoom)
}

// wake rings once for each arming of the peer that asks for the event.
func (r *ring) wake(event uint64) {
	if arming := r.peer.armed.Load(); arming&event != 0 && arming != r.rungFor {
		r.rungFor = arming
		r.doorbell()
	}
}

// Nudge implements link.Link.
func (r *ring) Nudge() {
	if r.nudged == r.written.slots {
		return
	}
	r.nudged = r.written.slots
	if cursorOf(r.peer.consumed.Load()).slots != r.written.slots && r.peer.armed.Load()&wantsFrames == 0 {
		r.doorbell()
	}
}

// Arm implements link.Link.
func (r *ring) Arm() {
	r.arming = r.arming&^(nextArming-1) + nextArming | wantsFrames
	if r.blocked {
		r.arming |= wantsRoom
	}
	r.own.armed.Store(r.arming)
}

// Disarm implements link.Link.
func (r *ring) Disarm() {
	r.arming &^= nextArming - 1
	r.own.armed.Store(r.arming)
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
