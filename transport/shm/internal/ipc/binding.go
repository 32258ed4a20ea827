package ipc

import (
	"errors"
	"unsafe"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/spare"
)

// binding is a link.Binding for device memory. It either names its memory to the
// peer, or copies with the memory that the peer names.
type binding struct {
	lane   *Lane
	copier link.Copier
	span   link.Span
	handle link.Handle // zero for a receive that does not invite
}

var spareBindings spare.Pool[binding]

// Bind is link.Lane.Bind for device memory.
func (l *Lane) Bind(s link.Span, rights access.Flags) (link.Binding, error) {
	copier, err := l.copier(s)
	if err != nil {
		return nil, err
	}
	var handle link.Handle
	if rights == access.RemoteRead {
		if handle, err = l.export(s); err != nil {
			return nil, err
		}
	} else if l.Invites {
		handle, _ = l.export(s) // memory without a handle can still fetch
	}
	b := spareBindings.Take()
	*b = binding{l, copier, s, handle}
	return b, nil
}

func (b *binding) Check() link.Freshness {
	if b.span.Owner.Stale() {
		return link.Unmapped
	}
	return link.Fresh
}

var route = link.Route{Path: link.DeviceIPC}

func (b *binding) Describe(dst []byte) ([]byte, link.Route) {
	return append(dst, bytesOf(&b.handle)...), route
}

// Invite leaves all of a message to the sender, if both buffers are on one GPU.
func (b *binding) Invite(dst []byte, o link.Offer) (target []byte, from int) {
	if b.handle.Len == 0 || o.Path != link.DeviceIPC || b.lane.Forbidden {
		return dst, o.Len
	}
	if source, err := parseHandle(o); err != nil || source.Device != b.handle.Device {
		return dst, o.Len
	}
	return append(dst, bytesOf(&b.handle)...), 0
}

func (b *binding) Finish(link.Path) {}

var (
	errHostBuffer = errors.New("shm: the message is in host memory and the receive buffer is on a GPU")
	errForbidden  = errors.New("shm: a Config forbids the path device-ipc")
)

func (b *binding) Start(c link.Copy) (link.Transfer, link.Route, error) {
	switch {
	case c.Remote.Path != link.DeviceIPC || c.Remote.List != nil:
		return nil, route, errHostBuffer
	case b.lane.Forbidden:
		return nil, route, errForbidden
	}
	remote, err := parseHandle(c.Remote)
	if err != nil {
		return nil, route, err
	}
	if !b.lane.SameProcess && b.span.Backend.Owns(remote.Allocation) {
		return nil, route, link.Violation("it passes off this process's device memory as its own")
	}
	t, err := b.copier.Start(b.span, remote, c)
	return t, route, err
}

func (b *binding) Release() {
	*b = binding{}
	spareBindings.Put(b)
}

// bytesOf is a handle or an id as it is sent. Neither has padding, and both ends are on one machine.
func bytesOf[T link.Handle | link.AllocationID](p *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p))
}

func parseHandle(o link.Offer) (h link.Handle, err error) {
	if len(o.Descriptor) != len(bytesOf(&h)) {
		return h, link.Violation("a device handle of %d bytes", len(o.Descriptor))
	}
	copy(bytesOf(&h), o.Descriptor)
	if h.Len < o.Len {
		return h, link.Violation("a device handle for %d bytes, with a message of %d", h.Len, o.Len)
	}
	return h, nil
}
