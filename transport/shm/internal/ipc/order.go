package ipc

import (
	"cmp"
	"errors"
	"math"
	"slices"

	"github.com/pinpool/pinpool/internal/hostchunk"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/rcache"
)

// An order is a link.Copy as a GPU's copier takes it, and the Loan of that.
type order struct {
	link.DeviceCopy
	lane      *Lane
	copy      link.Copy
	own, peer *link.Reach

	places    []scatter.Place // of the own end, unless it has them already
	peerPlace [1]scatter.Place
	handles   []link.Handle // the peer's, copied out of its reach
	loans     []link.Loan
}

var spareOrders spare.Pool[order]

func (l *Lane) newOrder(c link.Copy) *order {
	o := spareOrders.Take()
	o.lane, o.copy, o.Len, o.Loan = l, c, c.End-c.Offset, o
	if o.own, o.peer = &o.To, &o.From; c.Write {
		o.own, o.peer = o.peer, o.own
	}
	return o
}

// Return implements link.Loan.
func (o *order) Return() {
	for _, loan := range o.loans {
		loan.Return()
	}
	clear(o.loans)
	empty(&o.To)
	empty(&o.From)
	o.lane, o.copy, o.places, o.loans = nil, link.Copy{}, o.places[:0], o.loans[:0]
	spareOrders.Put(o)
}

func empty(r *link.Reach) {
	clear(r.Areas)
	r.Cursor, r.Places, r.Areas, r.Pieces = scatter.Cursor{}, nil, r.Areas[:0], 0
}

// start hands o to a copier, unless there is an error.
func (o *order) start(copier link.Copier, route link.Route, err error) (link.Transfer, link.Route, error) {
	if err != nil {
		o.Return()
		return nil, route, err
	}
	t, slow, err := copier.Start(&o.DeviceCopy)
	route.Fallback = cmp.Or(slow, route.Fallback)
	return t, route, err
}

func (o *order) ownShape(shape *scatter.Shape) {
	if o.own.Cursor = shape.Cursor(nil, o.copy.Offset); shape != nil {
		o.own.Pieces = shape.Pieces()
	}
}

func (o *order) ownDevice(b *link.Buffer) {
	o.ownShape(b.Shape())
	for _, s := range b.EachSpan {
		o.own.Areas = append(o.own.Areas, link.Area{Owner: s.Owner})
	}
	if b.List != nil {
		o.own.Places = b.List.Places
	} else {
		o.places = append(o.places, scatter.Place{Addr: uint64(b.Device.Region.Addr)})
		o.own.Places = o.places
	}
}

var errNotInPool = errors.New("shm: the peer's buffer is on a GPU and this one is not from a pool, so the GPU cannot reach it; " +
	"take it from an mpool.Pool or a cuda.HostPool")

func (o *order) ownHost(b *link.Buffer) error {
	o.ownShape(b.Shape())
	parts, areas, key := [][]byte{b.Host}, &o.own.Areas, 0
	if b.List != nil {
		parts = b.List.Parts
	}
	for _, part := range parts {
		r := rcache.RangeOf(part)
		if len(*areas) == 0 || !(*areas)[key].Chunk.Range.Contains(r) {
			chunk := hostchunk.Find(r)
			if chunk == nil || o.own == &o.To && !chunk.Writable {
				return errNotInPool
			}
			if key = slices.IndexFunc(*areas, func(a link.Area) bool { return a.Chunk == chunk }); key < 0 {
				key, *areas = len(*areas), append(*areas, link.Area{Chunk: chunk, ChunkAddr: uint64(chunk.Range.Addr)})
			}
		}
		o.places = append(o.places, scatter.Place{Addr: uint64(r.Addr), Key: uint32(key)})
	}
	o.own.Places = o.places
	return nil
}

// onDevice reports whether the remote end of c is GPU memory. An invitation has
// the path of the message, so there only the size of its descriptor tells.
func onDevice(c *link.Copy) bool {
	invitation := c.Write && c.Extents == nil
	return c.Remote.Path == link.DeviceIPC && (!invitation || len(c.Remote.Descriptor) == handleSize)
}

var errBounced = errors.New("shm: the sender cannot export its memory, and has copied the message to a buffer on the GPU first; " +
	"its Status.Fallback says why")

func (o *order) reachPeer(backend link.Backend) (route link.Route, err error) {
	var addr uint64
	c := &o.copy
	if route.Path = link.Mapped; onDevice(c) {
		route.Path = link.DeviceIPC
		if addr, err = o.reachHandles(&c.Remote, backend); err == nil && o.handles[0].Flags&link.Bounced != 0 {
			route.Fallback = errBounced
		}
	} else {
		addr, err = o.lane.ReachPools(c, o.peer, &o.loans)
	}
	o.peerPlace[0] = scatter.Place{Addr: addr}
	o.peer.Cursor, o.peer.Places, o.peer.Pieces = c.Remote.Shape().Cursor(c.Extents, c.Offset), o.peerPlace[:], len(c.Extents)
	if list := c.Remote.List; list != nil {
		o.peer.Places, o.peer.Pieces = list.Places, max(len(c.Extents), o.Len/(list.Len()/list.Pieces()))
	}
	return route, err
}

func (o *order) reachHandles(remote *link.Offer, backend link.Backend) (addr uint64, err error) {
	l, d := o.lane, remote.Descriptor
	switch {
	case l.Forbidden:
		return 0, errForbidden
	case len(d) == 0 || len(d)%handleSize != 0 || remote.List == nil && len(d) != handleSize:
		return 0, link.Violation("device handles of %d bytes", len(d))
	}
	o.handles = slices.Grow(o.handles[:0], len(d)/handleSize)[:len(d)/handleSize]
	for i := range o.handles {
		h := &o.handles[i]
		copy(bytesOf(h), d[i*handleSize:])
		switch {
		case h.Addr > math.MaxInt64 || h.Len < 0 || remote.List == nil && h.Len < remote.Len:
			return 0, link.Violation("a device handle for %d bytes at %#x, with a message of %d", h.Len, h.Addr, remote.Len)
		case !l.SameProcess && backend.Owns(h.Allocation):
			return 0, link.Violation("it passes off this process's device memory as its own")
		}
		o.peer.Areas = append(o.peer.Areas, link.Area{Handle: h})
	}
	return o.handles[0].Addr, l.awaitFiles(o.handles[0].Files)
}

var errNoGPU = errors.New("shm: the peer's buffer is on a GPU, and this process has opened none to copy with; " +
	"call cuda.Open here, or set AllowPush in this side's Config and in its pool's")

// StartFromHost is link.Binding.Start for host memory, where the remote end is on a GPU.
func (l *Lane) StartFromHost(own link.Buffer, c link.Copy) (link.Transfer, link.Route, error) {
	o, route := l.newOrder(c), link.Route{Path: link.DeviceIPC}
	if l.Forbidden {
		return o.start(nil, route, errForbidden)
	}
	if err := o.ownHost(&own); err != nil {
		return o.start(nil, route, err)
	}
	g, ok := link.NearestGPU(handleAt(c.Remote.Descriptor).Device)
	if !ok {
		return o.start(nil, route, errNoGPU)
	}
	copier, err := l.copier(g.Backend, g.Device)
	if err == nil {
		route, err = o.reachPeer(g.Backend)
	}
	return o.start(copier, route, err)
}
