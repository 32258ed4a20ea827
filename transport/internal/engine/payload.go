package engine

import (
	"cmp"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// A payload is a request's memory, with a cursor for moving it as frames. It is
// all that the engine knows of the difference between host memory, lists and device memory.
type payload struct {
	link.Buffer
	staging link.Staging // for device memory
	walk    *walk        // for a list on the host, while frames are moved
	offset  int
}

// open makes an empty p stand for b, which is to be written or not. It may call the driver or take long, and so needs no lock.
func (p *payload) open(b *Buf, writes bool) error {
	if b.Device != nil {
		return p.openDevice(link.Buffer{Device: b.Device.Span()}, writes)
	}
	if b.composed == nil {
		p.Host = b.Host
		return nil
	}
	l, spans, err := flatten(b)
	if err != nil {
		return err
	}
	buffer := bufferOf(l, spans)
	if buffer.List != l {
		recycleList(l)
	}
	if buffer.OnDevice() {
		return p.openDevice(buffer, writes)
	}
	p.Buffer = buffer
	return nil
}

// bufferOf returns the simplest form of a list.
func bufferOf(l *scatter.List, spans []link.Span) (b link.Buffer) {
	switch onDevice := len(l.Places) > 0; {
	case l.Pieces() > 1:
		if b.List = cmp.Or(l.Fitted(), l); onDevice { // a short list may live long, and must not keep a long one's room
			b.Device, b.Spans = spans[0], spans
		}
	case onDevice:
		b.Device = spans[l.Places[0].Key]
		b.Device.Region.Addr, b.Device.Region.Len = uintptr(l.Places[0].Addr), uintptr(l.Len())
	case l.Pieces() == 1:
		b.Host = l.Parts[0]
	}
	return b
}

func (p *payload) openDevice(b link.Buffer, writes bool) error {
	if !b.OnDevice() {
		return errNoDeviceMemory
	}
	if b.Len() == 0 {
		return nil
	}
	staging, err := b.Device.Backend.Stage(b, writes)
	if err == nil {
		p.Buffer, p.staging = b, staging
	}
	return blame(&b, err)
}

// closePayload makes p empty.
func (c *Conn) closePayload(p *payload) {
	if p.Host = nil; !p.plain() {
		p.release(c.life.outside == 0) // otherwise the lane may be binding the list
	}
}

func (p *payload) release(reuseList bool) {
	if p.onDevice() {
		p.staging.Release()
	}
	if p.List != nil && reuseList {
		recycleList(p.List)
	}
	*p = payload{}
}

// plain reports whether p is one stretch of host memory, which a link copies by itself.
func (p *payload) plain() bool { return p.staging == nil && p.List == nil }

func (p *payload) onDevice() bool { return p.staging != nil }

// fineGrained leaves a list on a GPU to the lane, which may have a kernel for it.
func (p *payload) fineGrained() bool { return p.List != nil && !p.onDevice() && p.List.FineGrained() }

// parts is the memory of host memory's parts. one is room for a single one.
func (p *payload) parts(one *[1][]byte) [][]byte {
	if p.List != nil {
		return p.List.Parts
	}
	one[0] = p.Host
	return one[:]
}

// framedPath is what it is called when p travels as data frames.
func (p *payload) framedPath() link.Path {
	if p.onDevice() {
		return link.Staged
	}
	return link.Pipelined
}

// begin starts a message, which has a binding or not.
func (p *payload) begin(b link.Binding) error {
	switch {
	case !p.onDevice():
		return nil
	case p.Stale():
		return ErrStale
	}
	return blame(&p.Buffer, p.staging.Begin(bounceOf(b)))
}

// peek returns some of the bytes at the cursor, at most limit, and of host memory as many as there are. Reading them may fault.
func (p *payload) peek(limit int) (b []byte, err error) {
	switch {
	case p.onDevice():
		b, err = p.staging.Read(p.offset)
	case p.List != nil:
		return p.walkAtOffset().next(p.List.Parts, p.offset, min(limit, p.List.Len()-p.offset))
	default:
		b = p.Host[p.offset:]
	}
	return b[:min(len(b), limit)], err
}

// write puts b, which fits, at the cursor and moves past it. whole is the length of its message.
func (p *payload) write(b []byte, whole int) (err error) {
	switch {
	case p.onDevice():
		err = p.staging.Write(p.offset, b)
	case p.List != nil:
		w := p.walkAtOffset()
		w.offset += len(b)
		err = scatterSafely(&w.cursor, p.List.Parts, b, whole)
	case len(b) > 0 && &b[0] != &p.Host[p.offset]: // or the link has put it there
		err = safecopy.CopyLarge(p.Host[p.offset:], b, whole)
	}
	p.offset += len(b)
	return err
}

// rewind moves the cursor back to the start.
func (p *payload) rewind() {
	if p.offset = 0; p.walk != nil {
		p.walk.recycle()
		p.walk = nil
	}
}

// end closes a message, whole or not, and rewinds the cursor.
func (p *payload) end() error {
	if p.rewind(); !p.onDevice() {
		return nil
	}
	return p.staging.End()
}

func (p *payload) walkAtOffset() *walk {
	if p.walk == nil {
		p.walk = newWalk(p.List.Cursor(nil, p.offset), p.offset)
	}
	return p.walk
}

// A walk cuts scattered memory into the payloads of frames.
type walk struct {
	cursor scatter.Cursor
	offset int    // of the cursor
	last   []byte // the bytes before the cursor, which may have found no room in the link
	packed []byte
}

var spareWalks spare.Pool[walk]

func newWalk(c scatter.Cursor, offset int) *walk {
	w := spareWalks.Take()
	w.cursor, w.offset = c, offset
	return w
}

func (w *walk) recycle() {
	*w = walk{packed: w.packed}
	spareWalks.Put(w)
}

// next returns n bytes from offset on, which is where the last call began or ended. Reading them may fault.
func (w *walk) next(parts [][]byte, offset, n int) (_ []byte, err error) {
	if offset < w.offset {
		return w.last, nil
	}
	if c := &w.cursor; c.Len >= n {
		w.last = parts[c.Part][c.Offset:][:n]
		c.Advance(n)
	} else {
		if len(w.packed) < n {
			w.packed = make([]byte, n)
		}
		defer safecopy.End(safecopy.Begin(), &err)
		w.last = w.packed[:n]
		c.Gather(w.last, parts)
	}
	w.offset += n
	return w.last, nil
}

// scatterSafely puts b, which is a piece of a message of whole bytes, at a cursor.
func scatterSafely(c *scatter.Cursor, parts [][]byte, b []byte, whole int) (err error) {
	if n := len(b); n > 0 && c.Len >= n {
		err = safecopy.CopyLarge(parts[c.Part][c.Offset:], b, whole)
		c.Advance(n)
		return err
	}
	defer safecopy.End(safecopy.Begin(), &err)
	c.Scatter(parts, b)
	return nil
}
