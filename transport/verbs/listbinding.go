package verbs

import (
	"errors"
	"slices"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/goheap"
	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/rcache"
)

// maxGap is how far apart the parts of one registration may lie. Pinning that much takes about as long as making another.
const maxGap = 256 << 10

// listBinding implements link.ListBinding. A part's key is its remote key, so it has no descriptor.
type listBinding struct {
	link    *queueLink
	list    *scatter.List
	count   int // of its parts
	handles rcache.Handles[rdma.MR]
	keys    []uint32
}

var spareListBindings spare.Sized[listBinding]

func (l *queueLink) bindList(list *scatter.List, rights access.Flags, effort link.Effort) (link.Binding, error) {
	if effort == link.Quick {
		return nil, link.ErrSlow
	}
	b, gap := spareListBindings.For(list.Count()).Take(), maxGap
	b.count = list.Count()
	if rights&access.RemoteWrite != 0 {
		gap = 0 // a key that writes covers only the parts, of which a strided one spans its gaps
	}
	if err := l.adapter.device.Cache().AcquireAll(&b.handles, list.Parts, rights, gap); err != nil {
		if b.Release(); errors.Is(err, access.ErrUnmapped) {
			return nil, access.ErrUnmapped
		}
		return nil, err
	}
	b.link, b.list = l, list
	for i := 0; rights.Remote() != 0 && i < list.Count(); i++ {
		b.keys = append(b.keys, b.handles.Key(i).RKey())
	}
	return b, nil
}

func (b *listBinding) Check() link.Freshness {
	f := link.FreshnessOfAll(&b.handles, b.list.Parts)
	if slices.ContainsFunc(b.handles.All(), func(h rcache.Handle[rdma.MR]) bool { return h.Uncached() != 0 }) {
		return max(f, link.Outdated) // nothing would tell that its pages have changed
	}
	return f
}

func (b *listBinding) Describe(dst []byte) ([]byte, link.Route) {
	return dst, link.Route{Path: link.RDMARead}
}

func (b *listBinding) Keys() []uint32 { return b.keys }

func (b *listBinding) Invite(dst []byte, o link.Offer) ([]byte, int) { return dst, o.Len }

func (b *listBinding) Finish(link.Path) {}

func (b *listBinding) Start(c link.Copy) (link.Transfer, link.Route, error) {
	return b.link.start(b, &b.list.Shape, &c)
}

// local implements memory.
func (b *listBinding) local(part, offset, size int) ibv.Local {
	return ibv.Local{Addr: goheap.Address(b.list.Parts[part]) + uintptr(offset), Len: uint32(size), Key: b.handles.Key(part).LKey()}
}

func (b *listBinding) Release() {
	b.handles.Release()
	b.link, b.list, b.keys = nil, nil, b.keys[:0]
	spareListBindings.For(b.count).Put(b)
}
