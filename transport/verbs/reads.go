package verbs

import (
	"context"
	"errors"
	"time"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/transport/internal/list"
)

const (
	// Frames share the send queue with reads, so these two bound how long a
	// frame can be held up.
	readWindow  = 16
	maxReadSize = 1 << 20
)

// reader fetches large messages, in the order in which they were started. After
// a message's data it reads the sender's flagTable, fenced so that the flags
// are newer than every byte of the data. One such read serves all the messages
// whose data was posted before it.
type reader struct {
	unposted list.List[read] // those with data still to post
	spares   spare.Stack[*read]
	window   window
	maxSize  int

	peerFlags ibv.Remote
	flags     []byte // where peerFlags lands

	// Messages are numbered from 1. These are the last that was started, whose
	// data is posted, that the latest flag read covers, and that is complete.
	started, posted, covered, finished uint64
	flagReadID                         uint64
}

// read implements link.Transfer.
type read struct {
	node      list.Node[read] // in reader.unposted
	into      *binding
	from      descriptor
	number    uint64
	done, end int // offsets: of the next byte to post, and behind the last
}

var errNoPush = errors.New("verbs: no peer may write")

func (b *binding) Start(c link.Copy) (link.Transfer, link.Route, error) {
	route := link.Route{Path: link.RDMARead}
	switch {
	case c.Write:
		return nil, route, errNoPush
	case c.Remote.Path != link.RDMARead:
		return nil, route, link.Violation("it offers the path %v over verbs", c.Remote.Path)
	}
	from, err := parseDescriptor(c.Remote.Descriptor, c.Remote.Len)
	if err != nil {
		return nil, route, err
	}
	r := &b.link.reads
	t, ok := r.spares.Take()
	if !ok {
		t = new(read)
	}
	r.started++
	*t = read{list.Node[read]{Owner: t}, b, from, r.started, c.Offset, c.End}
	r.unposted.Push(&t.node)
	b.link.postReads()
	return t, route, nil
}

func (t *read) Poll() (link.Progress, error) {
	l := t.into.link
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
		to, from := t.nextPiece(r.maxSize)
		id, flags := l.sq.next(r.window.take(&l.sq))
		l.check(l.queue.Read(id, to, from, flags))
		if t.done == t.end {
			t.node.Unlink()
			r.posted = t.number
		}
	}
}

// nextPiece takes the longest run that has one key on each side.
func (t *read) nextPiece(limit int) (ibv.Local, ibv.Remote) {
	b, offset := t.into, t.done
	remoteKey, remoteReach := t.from.key(offset)
	size := min(t.end-offset, limit, remoteReach, b.stride-offset%b.stride)
	t.done += size
	return ibv.Local{Addr: b.addr + uintptr(offset), Len: uint32(size), Key: b.segments[offset/b.stride].lkey},
		ibv.Remote{Addr: t.from.addr + uint64(offset), Key: remoteKey}
}

// probe reads the peer's flags once, which shows that packets pass both ways.
func (l *queueLink) probe(ctx context.Context) error {
	id, flags := l.sq.next(ibv.Signalled)
	l.check(l.queue.Read(id, l.local(l.reads.flags), l.reads.peerFlags, flags))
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
		l.check(l.queue.Read(id, l.local(r.flags), r.peerFlags, flags))
		r.covered, r.flagReadID = r.posted, id
	}
}
