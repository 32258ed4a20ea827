package engine

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/internal/spare"
)

// Buf is transport.Buf: Host, unless it has one of the other fields.
type Buf struct {
	Host     []byte
	Device   link.DeviceMemory
	composed *composition
}

// A composition is a Buf that is made of others. It is looked into only when it is used.
type composition struct {
	parts []Buf // of a list

	// Any other has count pieces of base, from offset on. A slice is a single piece.
	base                          *Buf
	offset, count, length, stride int
	// widest is the slice of base that this one was cut from, if any. It has to fit too.
	widest *composition
}

// List is transport.List.
func List(parts []Buf) Buf { return Buf{composed: &composition{parts: parts}} }

// Strided is transport.Strided.
func Strided(b Buf, count, length, stride int) Buf { return b.cut(0, count, length, stride) }

// Slice is transport.Buf.Slice.
func (b Buf) Slice(offset, length int) Buf { return b.cut(offset, 1, length, 0) }

func (b Buf) cut(offset, count, length, stride int) Buf {
	if b.composed == nil && count == 1 && offset >= 0 && length >= 0 && length <= b.Len()-offset {
		if b.Device != nil {
			return Buf{Device: deviceSlice{b.Device, offset, length}}
		}
		return Buf{Host: b.Host[offset:][:length]}
	}
	c := &composition{offset: offset, count: count, length: length, stride: stride}
	if outer := b.composed; outer != nil && outer.base != nil && outer.count == 1 && outer.fits(math.MaxInt) && c.fits(outer.length) {
		c.base, c.offset, c.widest = outer.base, outer.offset+offset, cmp.Or(outer.widest, outer) // so slicing again and again nests nothing
	} else {
		c.base = new(b)
	}
	return Buf{composed: c}
}

type deviceSlice struct {
	whole          link.DeviceMemory
	offset, length int
}

func (s deviceSlice) Span() link.Span {
	span := s.whole.Span()
	if span.Backend == nil || int(span.Region.Len) < s.offset+s.length {
		return link.Span{}
	}
	span.Region.Addr, span.Region.Len = span.Region.Addr+uintptr(s.offset), uintptr(s.length)
	return span
}

func (b *Buf) plain() bool { return b.Device == nil && b.composed == nil }

// Len is the size of b in bytes, or 0 if it is bad.
func (b Buf) Len() int {
	switch {
	case b.Device != nil:
		return int(b.Device.Span().Region.Len)
	case b.composed == nil:
		return len(b.Host)
	}
	l, err := flatten(&b)
	if err != nil {
		return 0
	}
	defer recycleList(l)
	return l.Len()
}

var spareLists spare.Pool[scatter.List]

func recycleList(l *scatter.List) {
	l.Reset()
	spareLists.Put(l)
}

// A flattener turns a composition into a list. A list may contain itself, or
// the same list again and again, so it bounds both its depth and its work.
type flattener struct {
	depth, steps int
	// The bases that are composed themselves. A list often has many slices of a few.
	bases map[*composition]*scatter.List
}

const (
	maxDepth = 32
	maxSteps = 8 * scatter.MaxParts
)

var (
	errTooManyParts = fmt.Errorf("%w: a Buf has more than %d parts; use several requests, or Strided for pieces at equal distances",
		ErrLimit, scatter.MaxParts)
	errTooManySteps = fmt.Errorf("%w: a Buf is made of more than %d others, counting those that are empty or adjoin; use several requests",
		ErrLimit, maxSteps)
	errTooDeep      = fmt.Errorf("%w: a Buf is nested more than %d deep; see that no List contains itself", ErrLimit, maxDepth)
	errPartOnDevice = fmt.Errorf("transport: a List or Strided of GPU memory; send each part by itself: %w", errors.ErrUnsupported)
)

// flatten returns a list that the caller recycles.
func flatten(b *Buf) (*scatter.List, error) {
	var f flattener
	defer f.forgetBases()
	return f.newList(b)
}

func (f *flattener) newList(b *Buf) (*scatter.List, error) {
	l := spareLists.Take()
	if err := f.add(l, b); err != nil {
		recycleList(l)
		return nil, err
	}
	return l, nil
}

func (f *flattener) forgetBases() {
	for _, l := range f.bases {
		recycleList(l)
	}
}

func (f *flattener) add(l *scatter.List, b *Buf) (err error) {
	f.depth++
	switch c := b.composed; {
	case b.Device != nil && b.Device.Span().Backend == nil:
		err = errNoDeviceMemory
	case b.Device != nil:
		err = errPartOnDevice
	case c == nil:
		l.Add(b.Host)
	case f.depth > maxDepth:
		err = errTooDeep
	case c.base == nil:
		err = f.addParts(l, c.parts)
	default:
		err = f.addPieces(l, c)
	}
	if f.depth--; err == nil {
		err = f.step(l, 1)
	}
	return err
}

func (f *flattener) step(l *scatter.List, steps int) error {
	switch f.steps += steps; {
	case l.Count() > scatter.MaxParts:
		return errTooManyParts
	case f.steps > maxSteps:
		return errTooManySteps
	}
	return nil
}

func (f *flattener) addParts(l *scatter.List, parts []Buf) error {
	if len(parts) > scatter.MaxParts {
		return errTooManyParts
	}
	for i := range parts {
		if b := &parts[i]; b.plain() {
			l.Add(b.Host)
		} else if err := f.add(l, b); errors.Is(err, ErrLimit) {
			return err
		} else if err != nil {
			return fmt.Errorf("part %d of a List: %w", i, err)
		}
	}
	return f.step(l, len(parts))
}

func (f *flattener) addPieces(l *scatter.List, c *composition) (err error) {
	if c.base.Device != nil {
		if err := c.check(c.base.Len()); err != nil && c.base.Len() > 0 {
			return err
		}
		return f.add(l, c.base)
	}
	host, from := c.base.Host, (*scatter.List)(nil)
	size := len(host)
	if c.base.composed != nil {
		if from, err = f.listOf(c.base); err != nil {
			return err
		}
		if size = from.Len(); from.Pieces() == 1 {
			host, from = from.Parts[0], nil
		}
	}
	switch err := c.check(size); {
	case err != nil || c.count == 0 || c.length == 0:
		return err
	case from == nil:
		l.AddStrided(host[c.offset:], c.count, c.length, c.stride)
		return nil
	case c.count > scatter.MaxParts:
		return errTooManyParts
	}
	for i := range c.count {
		before := l.Count()
		l.AddExtent(from, scatter.Extent{Offset: c.offset + i*c.stride, Len: c.length})
		if err := f.step(l, 1+l.Count()-before); err != nil {
			return err
		}
	}
	return nil
}

func (f *flattener) listOf(base *Buf) (l *scatter.List, err error) {
	if l = f.bases[base.composed]; l != nil {
		return l, nil
	}
	if l, err = f.newList(base); err != nil {
		return nil, err
	}
	if f.bases == nil {
		f.bases = map[*composition]*scatter.List{}
	}
	f.bases[base.composed] = l
	return l, nil
}

// fits reports whether the pieces lie in a base of size bytes.
func (c *composition) fits(size int) bool {
	if c.offset < 0 || c.offset > size {
		return false
	}
	if c.count == 0 || c.length == 0 {
		return min(c.count, c.length, c.stride) >= 0
	}
	_, fits := scatter.Reach(c.count, c.length, c.stride, size-c.offset)
	return fits
}

func (c *composition) check(size int) error {
	switch c = cmp.Or(c.widest, c); {
	case c.fits(size):
		return nil
	case c.count == 1 && c.stride == 0:
		return fmt.Errorf("%w: Slice(%d, %d) of a Buf of %d bytes; give an offset and a length that lie within it",
			ErrInvalid, c.offset, c.length, c.base.Len())
	}
	return fmt.Errorf("%w: Strided with %d pieces of %d bytes, %d apart, in a Buf of %d; the pieces must lie within it, and not overlap",
		ErrInvalid, c.count, c.length, c.stride, c.base.Len())
}
