package verbs

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/transport/internal/list"
)

// A mover runs transfers, in the order in which they were started. Once one's data has completed it reads the
// peer's flags, which are then newer than every byte that was read, and come back only when every byte
// that was written is in the peer's memory. A fence would do the same, but hold up the data behind it.
type mover struct {
	sendQueue
	window, maxSize, maxPieces int

	// A transfer passes through these lists.
	unposted, moving, checking list.List[transfer]
	spares                     spare.Stack[*transfer]

	// Bytes are counted from the link's start. bytesAt has the count after each request, by its number.
	bytes, signalledBytes, retiredBytes uint64
	bytesAt                             [transferSends]uint64

	chain    []ibv.Work
	lines    []flagLine // that are being read for those in checking
	linesEnd uint64     // the number of the last of those requests
}

// memory is a binding as a transfer sees it.
type memory interface {
	// local names at most size bytes from an offset in a part on: as many as have one key.
	local(part, offset, size int) ibv.Local
}

// transfer implements link.Transfer.
type transfer struct {
	node     list.Node[transfer] // in one of the mover's lists, until it has finished
	link     *queueLink
	last     uint64 // the number of its last request, once that is posted
	finished bool
	ticket   link.Ticket
	writes   bool
	left     int // bytes to post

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
	m := &l.transfers
	t, ok := m.spares.Take()
	if !ok {
		t = new(transfer)
	}
	*t = transfer{
		node: list.Node[transfer]{Owner: t}, link: l, ticket: c.Ticket, writes: c.Write, left: c.End - c.Offset,
		ours: shape.Cursor(nil, c.Offset), theirs: c.Remote.Shape().Cursor(c.Extents, c.Offset), own: own, single: single, places: places,
	}
	m.unposted.Push(&t.node)
	l.postTransfers()
	return t, route, nil
}

func (t *transfer) Poll() (link.Progress, error) {
	l, m := t.link, &t.link.transfers
	if t == m.oldest() { // the others cannot be first
		l.progress()
	}
	switch {
	case t.finished:
		m.spares.Put(t)
		return link.Finished, nil
	case l.err == nil:
		return link.Waiting, nil
	case l.in.count > 0 || l.in.ended:
		return link.Working, nil // Peek comes first
	default:
		return link.Finished, l.err
	}
}

func (m *mover) oldest() *transfer {
	return cmp.Or(m.checking.First(), m.moving.First(), m.unposted.First())
}

// postTransfers finishes those whose flags have come, and posts in one chain whatever has room.
func (l *queueLink) postTransfers() {
	m := &l.transfers
	if m.oldest() == nil || l.err != nil {
		return
	}
	if len(m.lines) > 0 && m.retired >= m.linesEnd {
		l.flags.landed(m.lines)
		m.lines = m.lines[:0]
		for t := range m.checking.All {
			t.node.Unlink()
			t.finished = true
		}
	}
	if m.chain = m.addData(m.addFlagReads(m.chain[:0], &l.flags)); len(m.chain) > 0 {
		l.check(m.Post(m.chain))
	}
}

func (m *mover) add(chain []ibv.Work, w ibv.Work, size int) []ibv.Work {
	// With a completion for each quarter of the window, the rest keeps the link busy while more is posted.
	if m.bytes += uint64(size); m.bytes-m.signalledBytes >= uint64(m.window/4) {
		w.Flags |= ibv.Signalled
	}
	if m.number(&w); w.Flags&ibv.Signalled != 0 {
		m.signalledBytes = m.bytes
	}
	m.bytesAt[m.posted%transferSends] = m.bytes
	return append(chain, w)
}

func (m *mover) retire(low uint32) {
	if before := m.retired; uint32(before) != low {
		m.sendQueue.retire(low)
		m.retiredBytes = m.bytesAt[m.retired%transferSends]
	}
}

// addFlagReads serves as many transfers whose data has completed as its lines cover, unless reads are under way.
func (m *mover) addFlagReads(chain []ibv.Work, f *flags) []ibv.Work {
	if len(m.lines) > 0 {
		return chain
	}
	for t := m.moving.First(); t != nil && t.last <= m.retired; t = m.moving.First() {
		if line := lineOf(t.ticket); !slices.Contains(m.lines, line) {
			if len(m.lines) == min(maxFlagLines, m.room()) {
				break
			}
			m.lines = append(m.lines, line)
		}
		t.node.Unlink()
		m.checking.Push(&t.node)
	}
	for place, line := range m.lines {
		w := f.read(line, place)
		if place == len(m.lines)-1 {
			w.Flags = ibv.Signalled
		}
		chain = m.add(chain, w, 0)
		m.linesEnd = m.posted
	}
	return chain
}

// addData leaves a place for reading flags.
func (m *mover) addData(chain []ibv.Work) []ibv.Work {
	for t := m.unposted.First(); t != nil && m.room() > 1 && m.bytes-m.retiredBytes < uint64(m.window); t = m.unposted.First() {
		w, size := t.nextWork(m.maxSize, m.maxPieces)
		if t.left == 0 {
			t.node.Unlink()
			m.moving.Push(&t.node)
			if t.last = m.posted + 1; m.unposted.Empty() {
				w.Flags = ibv.Signalled
			}
		}
		chain = m.add(chain, w, size)
	}
	return chain
}

// nextWork takes the longest run of the peer's memory that has one key, and that some pieces of ours cover.
func (t *transfer) nextWork(limit, pieces int) (w ibv.Work, size int) {
	limit = min(limit, t.left, t.theirs.Len)
	if offset := t.theirs.Offset; t.places != nil {
		place := t.places[t.theirs.Part]
		w.Remote = ibv.Remote{Addr: place.Addr + uint64(offset), Key: place.Key}
	} else {
		key, reach := t.single.key(offset)
		w.Remote, limit = ibv.Remote{Addr: t.single.addr + uint64(offset), Key: key}, min(limit, reach)
	}
	for ; size < limit && w.Count < pieces; w.Count++ {
		local := t.own.local(t.ours.Part, t.ours.Offset, min(limit-size, t.ours.Len))
		w.Local[w.Count], size = local, size+int(local.Len)
		t.ours.Advance(int(local.Len))
	}
	t.theirs.Advance(size)
	t.left -= size
	if w.Op = ibv.Read; t.writes {
		w.Op = ibv.Write
	}
	return w, size
}

// probe reads the peer's flags once, which shows that packets pass both ways.
func (l *queueLink) probe(ctx context.Context) error {
	m, w := &l.transfers, l.flags.read(0, 0)
	w.Flags = ibv.Signalled
	l.check(m.Post(m.add(nil, w, 0)))
	for l.progress(); l.err == nil && m.retired < m.posted; l.progress() {
		if ctx.Err() != nil {
			return errNoAnswer
		}
		time.Sleep(100 * time.Microsecond)
	}
	return l.err
}
