package scatter

import (
	"math"
	"slices"

	"github.com/pinpool/pinpool/internal/cpu"
	"github.com/pinpool/pinpool/rcache"
)

// A List is memory of this process in a Shape. It has either Parts or Places. The zero value is empty.
type List struct {
	Shape
	// Parts has the memory of each part, from the start of its first piece to the end of its last.
	Parts [][]byte
	// Places has where each part begins, in memory that the processor cannot address.
	Places []Place
	sequel Place // that would continue the last of them
}

// Add appends b, as a part of its own unless it continues the last.
func (l *List) Add(b []byte) {
	if len(b) == 0 {
		return
	}
	if i := len(l.Parts) - 1; i >= 0 && l.parts[i].stride == 0 {
		if last := l.Parts[i]; cap(last)-len(last) >= len(b) && &last[:len(last)+1][len(last)] == &b[0] {
			l.Parts[i] = last[:len(last)+len(b)]
			l.parts[i].end += len(b)
			return
		}
	}
	l.Parts = append(l.Parts, b)
	l.add(1, len(b), 0)
}

// AddStrided appends pieces of b, whose Reach is within it.
func (l *List) AddStrided(b []byte, count, length, stride int) {
	if count == 1 || stride == length {
		l.Add(b[:count*length])
		return
	}
	l.Parts = append(l.Parts, b[:(count-1)*stride+length])
	l.add(count, length, stride)
}

// AddRanges is Add for memory that the processor cannot address, which has one key. It returns
// the lowest and the highest of its addresses, in the wrong order if there are none.
func (l *List) AddRanges(all []rcache.Range, key uint32) (low, high uintptr) {
	low = math.MaxUint
	for len(all) > 0 {
		n, from, to := l.addApart(all, key)
		if n == 0 { // it is empty, or continues the last
			if n = 1; all[0].Len > 0 {
				from, to = all[0].Addr, all[0].End()
				l.parts[len(l.parts)-1].end += int(all[0].Len)
				l.sequel.Addr = uint64(to)
			}
		}
		all, low, high = all[n:], min(low, from), max(high, to)
	}
	return low, high
}

// addApart is AddRanges for as long as each is a part of its own.
func (l *List) addApart(all []rcache.Range, key uint32) (n int, low, high uintptr) {
	end, next := l.Len(), uintptr(math.MaxUint)
	if len(l.Places) > 0 && l.sequel.Key == key {
		next = uintptr(l.sequel.Addr)
	}
	l.Places, l.parts = slices.Grow(l.Places, len(all)), slices.Grow(l.parts, len(all))
	places, parts := l.Places[len(l.Places):][:len(all)], l.parts[len(l.parts):][:len(all)]
	for low = math.MaxUint; n < len(all) && all[n].Len > 0 && all[n].Addr != next; n++ {
		r := all[n]
		end, next = end+int(r.Len), r.Addr+r.Len
		places[n], parts[n] = Place{uint64(r.Addr), key}, part{end: end}
		low, high = min(low, r.Addr), max(high, next)
	}
	if n > 0 {
		l.Places, l.parts, l.pieces, l.sequel = l.Places[:len(l.Places)+n], l.parts[:len(l.parts)+n], l.pieces+n, Place{uint64(next), key}
	}
	return n, low, high
}

// AddPieces is the same for AddStrided.
func (l *List) AddPieces(at Place, count, length, stride int) {
	if count == 1 || stride == length {
		l.AddRanges([]rcache.Range{{Addr: uintptr(at.Addr), Len: uintptr(count * length)}}, at.Key)
		return
	}
	l.Places, l.sequel = append(l.Places, at), Place{}
	l.add(count, length, stride)
}

// AddExtent appends an extent that lies within another list.
func (l *List) AddExtent(from *List, e Extent) {
	for c := from.Cursor(nil, e.Offset); e.Len > 0; {
		part, offset, count, length, stride := c.take(e.Len)
		if len(from.Places) > 0 {
			l.AddPieces(from.Places[part].Plus(offset), count, length, stride)
		} else {
			l.AddStrided(from.Parts[part][offset:], count, length, stride)
		}
		e.Len -= count * length
	}
}

// Fitted returns a copy of l if it has far more room than parts, and otherwise nil.
func (l *List) Fitted() *List {
	if cap(l.parts) <= 4*len(l.parts)+64 {
		return nil
	}
	return &List{Shape{slices.Clone(l.parts), l.pieces}, slices.Clone(l.Parts), slices.Clone(l.Places), l.sequel}
}

// Reset empties l, which keeps no memory alive from then on.
func (l *List) Reset() {
	clear(l.Parts)
	l.Parts, l.Places = l.Parts[:0], l.Places[:0]
	l.reset()
}

// Gather fills dst from the memory of parts, and moves past those bytes.
func (c *Cursor) Gather(dst []byte, parts [][]byte) {
	var pieces cpu.PieceCopier
	for len(dst) > 0 {
		part, offset, count, length, stride := c.take(len(dst))
		if count == 1 {
			pieces.Copy(dst, parts[part][offset:][:length])
		} else {
			pieces.CopyStrided(dst, length, parts[part][offset:], stride, count, length)
		}
		dst = dst[count*length:]
	}
	pieces.Flush()
}

// Scatter puts all of src into the memory of parts, and moves past those bytes.
func (c *Cursor) Scatter(parts [][]byte, src []byte) {
	var pieces cpu.PieceCopier
	for len(src) > 0 {
		part, offset, count, length, stride := c.take(len(src))
		if count == 1 {
			pieces.Copy(parts[part][offset:], src[:length])
		} else {
			pieces.CopyStrided(parts[part][offset:], stride, src, length, count, length)
		}
		src = src[count*length:]
	}
	pieces.Flush()
}
