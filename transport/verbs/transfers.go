package verbs

import (
	"context"
	"time"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/transport/internal/list"
)

const (
	// Frames share the send queue with reads, so these two bound how long a
	// frame can be held up.
	readWindow  = 16
	maxReadSize = 1 << 20
)

// reader runs transfers, in the order in which they were started. After one's data it reads the
// peer's flagTable, fenced so that the flags are newer than every byte that was read, and every
// byte that was written is in the peer's memory. One such read serves all whose data was posted before it.
type reader struct {
	unposted list.List[transfer] // those with data still to post
	spares   spare.Stack[*transfer]
	window   window
	maxSize  int

	peerFlags ibv.Remote
	flags     []byte // where peerFlags lands
	from, to  int    // the bytes of it that the next flag read has to cover; to is 0 if there are none

	// Transfers are numbered from 1. These are the last that was started, whose
	// data is posted, that the latest flag read covers, and that is complete.
	started, posted, covered, finished uint64
	flagReadID                         uint64
}

// memory is a binding as a transfer sees it.
type memory interface {
	// local names at most size bytes from an offset in a part on: as many as have one key.
	local(part, offset, size int) ibv.Local
}

// transfer implements link.Transfer.
type transfer struct {
	node   list.Node[transfer] // in reader.unposted
	link   *queueLink
	number uint64
	ticket link.Ticket
	writes bool
	left   int // bytes to post

	ours, theirs scatter.Cursor
	own          memory
	single       descriptor      // of the peer's memory, unless it is a list
	places       []scatter.Place // if it is
}

func (l *queueLink) start(own memory, shape *scatter.Shape, c *link.Copy) (link.Transfer, link.Route, error) {
	route := link.Route{Path: link.RDMARead}
	if c.Write {
		route.Path = link.RDMAWrite
	}
	var single descriptor
	var places []scatter.Place
	var err error
	switch {
	case c.Write && c.Extents == nil:
		err = errNoPush
	case c.Remote.Path != link.RDMARead:
		err = link.Violation("it offers the path %v over verbs", c.Remote.Path)
	case c.Remote.List != nil:
		places = c.Remote.List.Places
	default:
		single, err = parseDescriptor(c.Remote.Descriptor, c.Remote.Len)
	}
	if err != nil {
		return nil, route, err
	}
	r := &l.reads
	t, ok := r.spares.Take()
	if !ok {
		t = new(transfer)
	}
	r.started++
	*t = transfer{
		node: list.Node[transfer]{Owner: t}, link: l, number: r.started, ticket: c.Ticket, writes: c.Write, left: c.End - c.Offset,
		ours: shape.Cursor(nil, c.Offset), theirs: c.Remote.Shape().Cursor(c.Extents, c.Offset), own: own, single: single, places: places,
	}
	r.unposted.Push(&t.node)
	l.postReads()
	return t, route, nil
}

func (t *transfer) Poll() (link.Progress, error) {
	l := t.link
	if t.number == l.reads.finished+1 { // the others cannot be first
		l.progress()
	}
	switch {
	case t.number <= l.reads.finished:
		l.reads.spares.Put(t)
		return link.Finished, nil
	case l.err == nil:
		return link.Waiting, nil
	case l.in.count > 0 || l.in.ended:
		return link.Working, nil // Peek comes first
	default:
		return link.Finished, l.err
	}
}

// Withdrawn may see a flag read that is later than the transfer's own, or still
// landing. That is as good: the flag stays up until this side has answered.
func (l *queueLink) Withdrawn(t link.Ticket) bool { return l.reads.flags[t/8]&(1<<(t%8)) != 0 }

func (l *queueLink) postReads() {
	r := &l.reads
	for t := r.unposted.First(); t != nil && l.err == nil && r.window.hasRoom(&l.sq); t = r.unposted.First() {
		local, remote := t.nextPiece(r.maxSize)
		if id, flags := l.sq.next(r.window.take(&l.sq)); t.writes {
			l.check(l.queue.Write(id, local, remote, flags))
		} else {
			l.check(l.queue.Read(id, local, remote, flags))
		}
		if t.left == 0 {
			t.node.Unlink()
			r.posted = t.number
			r.needFlag(t.ticket)
		}
	}
}

func (r *reader) needFlag(t link.Ticket) {
	if i := int(t / 8); r.to == 0 {
		r.from, r.to = i, i+1
	} else {
		r.from, r.to = min(r.from, i), max(r.to, i+1)
	}
}

// nextPiece takes the longest run that has one key on each side.
func (t *transfer) nextPiece(limit int) (local ibv.Local, remote ibv.Remote) {
	size := min(t.left, limit, t.ours.Len, t.theirs.Len)
	if offset := t.theirs.Offset; t.places != nil {
		place := t.places[t.theirs.Part]
		remote = ibv.Remote{Addr: place.Addr + uint64(offset), Key: place.Key}
	} else {
		key, reach := t.single.key(offset)
		remote, size = ibv.Remote{Addr: t.single.addr + uint64(offset), Key: key}, min(size, reach)
	}
	local = t.own.local(t.ours.Part, t.ours.Offset, size)
	t.ours.Advance(int(local.Len))
	t.theirs.Advance(int(local.Len))
	t.left -= int(local.Len)
	return local, remote
}

// probe reads the peer's flags once, which shows that packets pass both ways.
func (l *queueLink) probe(ctx context.Context) error {
	id, flags := l.sq.next(ibv.Signalled)
	l.check(l.queue.Read(id, l.local(l.reads.flags[:1]), l.reads.peerFlags, flags))
	for l.progress(); l.err == nil && l.sq.retired < id; l.progress() {
		if ctx.Err() != nil {
			return ctx.Err()
		}
		time.Sleep(100 * time.Microsecond)
	}
	return l.err
}

// postFlagRead notes the end of the last flag read, and posts the next. Start
// leaves this to Poll, so that a batch of messages pays for one fence.
func (l *queueLink) postFlagRead() {
	r := &l.reads
	if r.finished == r.posted || l.sq.retired < r.flagReadID {
		return
	}
	r.finished = r.covered
	if r.covered < r.posted && l.err == nil && l.sq.hasRoom() {
		id, flags := l.sq.next(ibv.Signalled | ibv.Fence)
		l.check(l.queue.Read(id, l.local(r.flags[r.from:r.to]), ibv.Remote{Addr: r.peerFlags.Addr + uint64(r.from), Key: r.peerFlags.Key}, flags))
		r.covered, r.flagReadID, r.to = r.posted, id, 0
	}
}
