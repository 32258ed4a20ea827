package engine

import (
	"fmt"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/internal/spare"
)

// A list is too long for the frame that offers or exposes it, so its description goes ahead:
// the length of the lane's descriptor, that descriptor, and the parts. It costs no credit.
// A receiver that has no room drops it, and then gets the list's bytes as frames.

// describe asks b for its route, and appends its descriptor to n's payload, or gives n its description.
func (n *notice) describe(b link.Binding, l *scatter.List) (route link.Route) {
	if l == nil {
		n.payload, route = b.Describe(n.payload)
		return route
	}
	d, route := b.Describe(wire.AppendUint32(n.description, 0))
	if route.Path != link.Pipelined {
		wire.PutUint32(d, uint32(len(d)-4))
		n.description = l.Append(d, b.(link.ListBinding).Keys())
	}
	return route
}

// A description is the peer's.
type description struct {
	bytes []byte
	list  scatter.Remote
}

var spareDescriptions spare.Sized[description]

// descriptionGrowth is how many bytes of memory a byte of a description takes, once it is parsed.
const descriptionGrowth = 4

// descriptions holds those that have come.
type descriptions struct {
	room     int          // bytes of them that may still come
	arriving *description // nil if it is being dropped
	got, of  uint64       // bytes of the one that is arriving; 0 between two
}

var errNoRoomForList = fmt.Errorf("%w: the connection holds as many descriptions of the peer's lists as it may; "+
	"have fewer parts under way at once", ErrLimit)

func (all *descriptions) onFrame(size uint64, piece []byte) error {
	if all.got == 0 && all.arriving == nil {
		if all.of = size; size <= uint64(all.room) {
			all.arriving, all.room = spareDescriptions.For(int(size)).Take(), all.room-int(size)
		}
	}
	if all.got += uint64(len(piece)); size != all.of || all.got > size {
		return link.Violation("a description of %d bytes, of which %d have come", size, all.got)
	}
	if d := all.arriving; d != nil {
		d.bytes = append(d.bytes, piece...)
	}
	return nil
}

// attach gives o the description that has come ahead of it, and returns that, or nil if it was dropped.
func (all *descriptions) attach(o *link.Offer) (*description, error) {
	d, whole := all.arriving, all.got == all.of && all.got >= 4
	if all.arriving, all.got, all.of = nil, 0, 0; !whole || d != nil && int(wire.Uint32(d.bytes)) > len(d.bytes)-4 {
		return nil, link.Violation("a list without a whole description")
	}
	if d == nil {
		return nil, nil
	}
	end := 4 + int(wire.Uint32(d.bytes))
	if err := d.list.Parse(d.bytes[end:], o.Len); err != nil {
		return nil, link.Violation("%v", err)
	}
	o.Descriptor, o.List = d.bytes[4:end], &d.list
	return d, nil
}

// release takes back a description, if there is one.
func (all *descriptions) release(d *description) {
	if d != nil {
		size := len(d.bytes)
		all.room, d.bytes = all.room+size, d.bytes[:0]
		spareDescriptions.For(size).Put(d)
	}
}
