package sim

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/transport"
)

const (
	minLen, maxLen = 8, 4 * eagerLimit
	roomForAll     = 2 * maxLen
)

// A message is its run's id and then noise. A buffer that is the program's holds poison.
var (
	poison = bytes.Repeat([]byte{0xdd}, roomForAll)
	noise  = func() []byte {
		b := make([]byte, 2*roomForAll)
		_, _ = rand.NewChaCha8([32]byte{}).Read(b)
		return b
	}()
)

func (b *buffer) fill(id int) {
	b.write(0, binary.LittleEndian.AppendUint32(nil, uint32(id)))
	b.write(4, noise[id%roomForAll:])
}

// identify returns the id of the message in b, if it is whole.
func identify(b []byte) (id int, whole bool) {
	id = int(binary.LittleEndian.Uint32(b))
	return id, bytes.HasPrefix(noise[id%roomForAll:], b[4:])
}

// A buffer is host or device memory that knows whose it is.
type buffer struct {
	w        *world
	bytes    []byte
	pieces   [][]byte // of bytes, in the order of its message, if it is a list
	onDevice bool
	sluggish bool // its stream and its binding stand still while the world is stalling
	faulty   bool // reading it may fail, and so may its stream

	lent     bool // to the library
	poisoned bool
	busy     bool // its stream is not known to have caught up
	version  int  // rises when its pages change
	unmapped bool
	fetched  bool // a transfer has written to it since it was lent
	foreign  bool // it is the library's own

	binding  *binding // the last, until it is released
	stagings int
}

func (w *world) newBuffer(size int, onDevice bool) *buffer {
	b := &buffer{w: w, bytes: make([]byte, size), onDevice: onDevice, sluggish: w.oneIn(5), faulty: w.oneIn(4 * w.setup.failEvery)}
	w.buffers[&b.bytes[size-1]], w.allBuffers = b, append(w.allBuffers, b)
	return b
}

// bufferOf returns the buffer that p is a part of, or nil.
func (w *world) bufferOf(p []byte) *buffer {
	if len(p) == 0 {
		return nil
	}
	return w.buffers[&p[:cap(p)][cap(p)-1]]
}

// mayScatter may make a list of a host buffer that has not been used yet.
func (b *buffer) mayScatter() *buffer {
	if b.onDevice || !b.w.oneIn(b.w.setup.listEvery) {
		return b
	}
	longest := pick(&b.w.scheduler, 20, 2000, 2000, 2000)
	for rest := b.bytes; len(rest) > 0; {
		n := min(len(rest), 1+b.w.IntN(longest))
		b.pieces, rest = append(b.pieces, rest[:n]), rest[n:]
	}
	slices.Reverse(b.pieces) // so that none continues the last
	return b
}

func (b *buffer) buf() transport.Buf {
	switch {
	case b.onDevice:
		return transport.Device(b)
	case b.pieces == nil:
		return transport.Bytes(b.bytes)
	}
	parts := make([]transport.Buf, len(b.pieces))
	for i, piece := range b.pieces {
		parts[i] = transport.Bytes(piece)
	}
	return transport.List(parts)
}

// read returns the bytes in the order of its message.
func (b *buffer) read() []byte {
	if b.pieces == nil {
		return b.bytes
	}
	return bytes.Join(b.pieces, nil)
}

// write puts p at an offset in its message.
func (b *buffer) write(offset int, p []byte) {
	if b.pieces == nil {
		copy(b.bytes[offset:], p)
	}
	for _, piece := range b.pieces {
		if offset < len(piece) {
			p = p[copy(piece[max(offset, 0):], p):]
		}
		offset -= len(piece)
	}
}

func (b *buffer) stalled() bool { return b.sluggish && b.w.stalling }

func (b *buffer) fails() bool { return b.faulty && b.w.oneIn(3) }

func (b *buffer) lend() {
	b.checkPoison()
	b.lent, b.poisoned, b.busy, b.fetched = true, false, b.onDevice, false
}

// takeBack overwrites the buffer, as a program may.
func (b *buffer) takeBack() {
	b.lent, b.poisoned = false, true
	copy(b.bytes, poison)
}

func (b *buffer) checkPoison() {
	if b.poisoned && !bytes.HasPrefix(poison, b.bytes) {
		b.w.failf("a buffer of %d bytes was written after it was handed back", len(b.bytes))
	}
}

func (b *buffer) touch(who string) {
	if !b.lent {
		b.w.failf("%s touches a buffer of %d bytes after it was handed back", who, len(b.bytes))
	}
	if b.busy {
		b.w.failf("%s touches a buffer of %d bytes ahead of its stream", who, len(b.bytes))
	}
}

func (b *buffer) Stale() bool { return b.unmapped }

func (b *buffer) Span() link.Span {
	return link.Span{Backend: driver{}, Region: rcache.Region{Range: rcache.Range{Len: uintptr(len(b.bytes))}}, Owner: b, Order: link.Order{OnStream: true}}
}

var errDevice = errors.New("the device has failed")

// driver has the one method of a link.Backend that the engine calls itself.
type driver struct{ link.Backend }

func (driver) Stage(staged link.Buffer, _ bool) (link.Staging, error) {
	b := staged.Device.Owner.(*buffer)
	b.stagings++
	return &staging{buffer: b}, nil
}

// staging puts what is written on the device only at End.
type staging struct {
	link.Staging // of which windows need the rest
	*buffer
	streamDone *bool
	written    []byte
}

func (s *staging) Begin(link.Span) error {
	done := new(s.w.oneIn(2))
	if s.streamDone = done; !*done {
		s.w.after(s.w.delay(), func() { *done = true })
	}
	return nil
}

func (s *staging) WakeAtEnd(func()) bool { return false }

func (s *staging) Poll() (link.Progress, error) {
	if s.busy && *s.streamDone && !s.stalled() {
		if s.w.active(); s.fails() {
			return link.Finished, errDevice
		}
		s.busy = false
	}
	if s.busy {
		return link.Unsignalled, nil
	}
	return link.Finished, nil
}

func (s *staging) Read(offset int) ([]byte, error) {
	if s.touch("staging"); s.fails() {
		return nil, errDevice
	}
	return s.bytes[offset:min(len(s.bytes), offset+100+s.w.IntN(2*eagerLimit))], nil
}

func (s *staging) Write(offset int, p []byte) error {
	if s.touch("staging"); offset != len(s.written) {
		s.w.failf("staging gets byte %d after %d", offset, len(s.written))
	}
	if s.fails() {
		return errDevice
	}
	s.written = append(s.written, p...)
	return nil
}

func (s *staging) End() error {
	written := s.written
	if s.written = nil; written == nil {
		return nil
	}
	if s.touch("staging"); s.fails() {
		return errDevice
	}
	copy(s.bytes, written)
	return nil
}

func (s *staging) Release() { s.stagings-- }
