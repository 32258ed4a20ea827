package tcp

import (
	"encoding/binary"
	"errors"
	"io"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// On the wire a frame is its type, kind, ticket, the length of its payload, its word, and the payload.
const (
	headerSize = 16
	// maxLong bounds how long other frames wait behind one.
	maxLong = 1 << 20
	// maxQueued is how many bytes may wait for room in the socket, beside one more frame.
	maxQueued = 32 << 10
)

type frameType uint8

const (
	ordinary frameType = iota + 1
	long               // its payload is passed on in pieces
	last
)

var wire = binary.LittleEndian

func appendHeader(b []byte, h link.Header, t frameType, length int) []byte {
	return wire.AppendUint64(wire.AppendUint32(wire.AppendUint16(append(b, byte(t), h.Kind), uint16(h.Ticket)), uint32(length)), h.Word)
}

// A writer sends, in this order: the rest of a long frame's header, of its payload or the zeros in its place, and the queue.
type writer struct {
	stream stream
	room   [headerSize]byte
	head   []byte // in room
	open   int    // bytes that SendLong has yet to give
	zeros  int
	queue  []byte

	full  bool // the socket has not taken all that it was given
	ended bool
	err   error
}

var zeros [64 << 10]byte

func (w *writer) idle() bool { return w.open == 0 && w.zeros == 0 && len(w.queue) == 0 }

// write keeps an error of the link's.
func (w *writer) write(first, second []byte) (int, error) {
	n, err := w.stream.write(first, second)
	if w.full = err == nil && n < len(first)+len(second); link.Fatal(err) {
		w.err = err
	}
	return n, err
}

// flush reports whether it has written anything.
func (w *writer) flush() (written bool) {
	for w.open == 0 && !w.idle() && w.err == nil {
		next := w.queue
		if w.zeros > 0 {
			next = zeros[:min(w.zeros, len(zeros))]
		}
		n, _ := w.write(w.head, next)
		written = written || n > 0
		if n = w.passHead(n); w.zeros > 0 {
			w.zeros -= n
		} else {
			w.queue = w.queue[:copy(w.queue, w.queue[n:])]
		}
		if w.full {
			break
		}
	}
	return written
}

// passHead returns how many of some bytes that were written lie beyond the head.
func (w *writer) passHead(n int) int {
	passed := min(n, len(w.head))
	w.head = w.head[passed:]
	return n - passed
}

// send copies the payload first, since a fault in the middle of a frame would spoil the stream.
func (w *writer) send(h link.Header, t frameType, payload []byte) (bool, error) {
	if len(w.queue) > maxQueued {
		w.flush()
	}
	if w.err != nil || len(w.queue) > maxQueued {
		return false, w.err
	}
	queue, err := safecopy.Append(appendHeader(w.queue, h, t, len(payload)), payload)
	if err != nil {
		return false, err
	}
	w.queue = queue
	w.flush()
	return w.err == nil, w.err
}

func (w *writer) sendLong(h link.Header, rest []byte) (taken int, err error) {
	if w.open == 0 {
		if w.flush(); w.err != nil || !w.idle() {
			return 0, w.err
		}
		w.open = min(len(rest), maxLong)
		w.head = appendHeader(w.room[:0], h, long, w.open)
	}
	taken, err = w.write(w.head, rest[:w.open])
	taken = w.passHead(taken)
	if w.open -= taken; w.open == 0 {
		w.flush()
	}
	return taken, err
}

func (w *writer) cutLong() {
	w.zeros, w.open = w.open, 0
	w.flush()
}

// A reader decodes frames.
type reader struct {
	stream stream
	place  func(link.Header) []byte
	total  uint64 // bytes that were read

	buffer     []byte
	start, end int // of what is not decoded yet

	frame link.Frame
	ready bool // frame has been decoded, and not dropped
	long  int  // bytes of a long frame that are still to come; frame has their header
	ended bool
}

func (r *reader) peek() (*link.Frame, error) {
	for !r.ready {
		if r.ended {
			return nil, io.EOF
		}
		if progress, err := r.step(); !progress {
			return nil, err
		}
	}
	return &r.frame, nil
}

func (r *reader) advance() {
	r.frame.Word += uint64(len(r.frame.Payload)) // for the next piece of a long one
	r.ready, r.frame.Payload = false, nil
}

// step decodes or reads something, if it can.
func (r *reader) step() (progress bool, err error) {
	have := r.buffer[r.start:r.end]
	switch {
	case r.long > 0 && len(have) > 0:
		r.setPiece(have[:min(len(have), r.long, link.MaxPayload)])
		r.start += len(r.frame.Payload)
		return true, nil
	case r.long > 0:
		return r.readLong()
	case len(have) < headerSize:
		return r.fill(headerSize)
	}
	t, length := frameType(have[0]), int(wire.Uint32(have[4:]))
	r.frame.Header = link.Header{Kind: have[1], Ticket: link.Ticket(wire.Uint16(have[2:])), Word: wire.Uint64(have[8:])}
	switch {
	case t == long && length > 0 && length <= maxLong:
		r.long, r.start = length, r.start+headerSize
	case t == last && length == 0:
		r.ended = true
	case t != ordinary || length > link.MaxPayload:
		return false, link.Violation("a frame of type %d with %d bytes", t, length)
	case len(have) < headerSize+length:
		return r.fill(headerSize + length)
	default:
		r.frame.Payload, r.ready, r.start = have[headerSize:][:length], true, r.start+headerSize+length
	}
	return true, nil
}

func (r *reader) setPiece(piece []byte) {
	r.frame.Payload, r.ready, r.long = piece, true, r.long-len(piece)
}

// readLong leaves a buffer that faults to the engine, which meets that again when it copies.
func (r *reader) readLong() (progress bool, err error) {
	if place := r.place(r.frame.Header); len(place) > 0 {
		n, err := r.stream.read(place[:min(len(place), r.long)])
		if n > 0 {
			r.total += uint64(n)
			r.setPiece(place[:n])
		}
		if !errors.Is(err, safecopy.ErrFault) {
			return n > 0, err
		}
	}
	return r.fill(link.MaxPayload)
}

// readAhead is how much more is read than is needed. It spares small frames a call each, and is
// all that a long frame can have copied.
const readAhead = 2 << 10

// fill reads towards having need bytes.
func (r *reader) fill(need int) (progress bool, err error) {
	have := r.buffer[r.start:r.end]
	if len(r.buffer) < need+readAhead {
		r.buffer = make([]byte, min(2*need, headerSize+link.MaxPayload)+readAhead)
	}
	r.start, r.end = 0, copy(r.buffer, have)
	n, err := r.stream.read(r.buffer[r.end : need+readAhead])
	r.end, r.total = r.end+n, r.total+uint64(n)
	return n > 0, err
}
