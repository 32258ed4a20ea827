package engine

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/transport/internal/list"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// A use is the state machine of one read or write of a peer's window at a time.
type use struct {
	request
	state useState
	queue list.Node[use] // in client.queue, while it has frames to send, or in client.gated

	id      WindowID
	extents []scatter.Extent
	whole   bool // the one extent has to be all of the window
	reach   int  // the end of the furthest extent

	window  *peerWindow    // from useFound on
	cursor  scatter.Cursor // in the window, behind the bytes that frames have named
	named   int
	relay   relayWait
	chooser *chooser // if it could be relayed
}

type useState uint8

const (
	useIdle       useState = iota + 1
	useGated               // it waits for a GPU stream
	useLooking             // its id is newer than any that the owner has announced, so it asks for a verdict
	useFound               // it has its window, and is choosing what follows
	useCopying             // the lane does
	useRelayed             // it has asked, and reads directly what does not come promptly
	useAsking              // it reads by asks
	useWriting             // it writes by frames
	useConfirming          // they have left, and it asks for a verdict
)

type useEvent uint8

const (
	waitsForStream useEvent = iota
	unknownID
	foundWindow
	copies
	copyEnded
	asksForRelay
	asks
	writesFrames
	allWritten
	useEnded
	useEvents
)

// useMoves has every move of a use.
var useMoves = [...][useEvents]useState{
	useIdle:       {waitsForStream: useGated, unknownID: useLooking, foundWindow: useFound, useEnded: useIdle},
	useGated:      {unknownID: useLooking, foundWindow: useFound, useEnded: useIdle},
	useLooking:    {foundWindow: useFound, useEnded: useIdle},
	useFound:      {copies: useCopying, asksForRelay: useRelayed, asks: useAsking, writesFrames: useWriting, useEnded: useIdle},
	useCopying:    {copyEnded: useFound, useEnded: useIdle},
	useRelayed:    {copyEnded: useFound, useEnded: useIdle},
	useAsking:     {useEnded: useIdle},
	useWriting:    {allWritten: useConfirming, useEnded: useIdle},
	useConfirming: {useEnded: useIdle},
}

// move is the only place that changes the state.
func (u *use) move(e useEvent) {
	c, cl, next := u.conn, &u.conn.client, useMoves[u.state][e]
	assert(next != 0, "a use has no such move")
	if cl.queue.First() == u {
		cl.dropFrame()
	}
	u.queue.Unlink()
	cl.disown(u)
	if u.state == useCopying && u.writes() {
		c.pushes--
	}
	switch u.state = next; next {
	case useGated:
		cl.gated.Push(&u.queue)
	case useLooking, useConfirming:
		cl.queue.Push(&u.queue)
	case useRelayed, useAsking, useWriting:
		u.cursor, u.named = (*scatter.Shape)(nil).Cursor(u.extents, 0), 0
		u.payload.rewind()
		cl.queue.Push(&u.queue)
	case useCopying:
		c.pushes += int(bit(u.writes()))
	}
	u.waiter.OnPeer = cl.queue.Has(&u.queue)
}

func (u *use) writes() bool { return u.rights == access.ReadOnly }

func (u *use) needs() access.Flags {
	if u.writes() {
		return access.RemoteWrite
	}
	return access.RemoteRead
}

// StartUse is transport.Conn.StartWrite for Sending, and StartRead. It takes the lock.
func (c *Conn) StartUse(d Direction, id WindowID, extents []scatter.Extent, b Buf) (Request, error) {
	var p payload
	reach, err := 0, p.open(&b, d == Receiving)
	if reach = p.Len(); err == nil && extents != nil {
		reach, err = checkExtents(extents, p.Len())
	}
	c.mu.Lock()
	u := c.client.newUse()
	u.payload, u.id, u.whole, u.reach, u.rights = p, id, extents == nil, reach, access.LocalWrite
	if d == Sending {
		u.rights = access.ReadOnly
	}
	if err == nil {
		u.keepExtents(extents)
	}
	return c.begin(&u.request, err)
}

// keptExtents is the most that a spare keeps room for.
const keptExtents = 1 << 14

func (u *use) keepExtents(extents []scatter.Extent) {
	if cap(u.extents) > keptExtents && len(extents) <= keptExtents {
		u.extents = nil
	}
	if u.extents = append(u.extents[:0], extents...); u.whole {
		u.extents = append(u.extents, scatter.Extent{Len: u.reach})
	}
}

// checkExtents returns where the furthest of them ends. They have to fill a Buf of size bytes.
func checkExtents(extents []scatter.Extent, size int) (reach int, err error) {
	if len(extents) > scatter.MaxParts {
		return 0, fmt.Errorf("%w: %d extents, where a request takes %d; use several requests", ErrLimit, len(extents), scatter.MaxParts)
	}
	sum := 0
	for i, e := range extents {
		if e.Offset < 0 || e.Len < 0 || e.Len > math.MaxInt-max(e.Offset, sum) {
			return 0, fmt.Errorf("%w: extent %d is %+v, which is negative or overflows; give bytes within the window", ErrInvalid, i, e)
		}
		sum, reach = sum+e.Len, max(reach, e.Offset+e.Len)
	}
	if sum != size {
		return 0, fmt.Errorf("%w: the extents have %d bytes and the Buf has %d; Slice the Buf so that they agree", ErrInvalid, sum, size)
	}
	return reach, nil
}

func (u *use) startAtOnce() bool { return false }

func (u *use) admit() error {
	if u.conn.life.phase != open {
		return u.conn.sendError()
	}
	return nil
}

func (u *use) mayUseLane() bool {
	w := u.conn.client.byID[u.id]
	return u.payload.Len() > 0 && (w == nil || w.direct&u.needs() != 0)
}

func (u *use) start() {
	u.beginStatus(u.payload.Len())
	if !u.passGate() {
		u.move(waitsForStream)
	}
	u.conn.client.flush()
}

// passGate goes on with u, or reports that its stream is still busy.
func (u *use) passGate() bool {
	switch ready, err := u.conn.streamReady(&u.request); {
	case err != nil:
		u.end(err)
	case !ready:
		return false
	case u.id > u.conn.client.newest: // it may have come by another way
		u.move(unknownID)
	default:
		u.find()
	}
	return true
}

// hasLearnedOfWindow reports whether u needs no verdict after all, for which the owner would have to be awake.
func (u *use) hasLearnedOfWindow() bool { return u.state == useLooking && u.id <= u.conn.client.newest }

var errOwnerServes = errors.New("transport: the window's owner gives no direct way to it: the connection has none, " +
	"the memory could not be registered or exported, or for a write, the owner's Config lacks AllowPush")

func (u *use) find() {
	w := u.conn.client.byID[u.id]
	if err := u.check(w); err != nil {
		u.end(err)
		return
	}
	w.users++
	u.window = w
	u.move(foundWindow)
	switch {
	case u.status.Len == 0:
		u.status.Path = link.Eager
		u.end(nil)
	case w.direct&u.needs() == 0:
		u.serve(errOwnerServes)
	case w.listed && w.List == nil:
		u.serve(errNoRoomForList)
	case u.binding == nil:
		u.serve(u.unbound)
	case u.wantsRelay():
		u.move(asksForRelay)
		u.conn.receiver.senderAway = false
		u.relay.begin(&u.request, &w.Offer, len(u.extents))
	default:
		u.copy()
	}
}

func (u *use) check(w *peerWindow) error {
	switch {
	case w == nil:
		return ErrRevoked
	case w.rights&u.needs() == 0:
		return fmt.Errorf("%w: the window has the rights %v; its owner has to Expose it with %v", ErrInvalid, w.rights, u.needs())
	case u.whole && u.reach != w.Len:
		return fmt.Errorf("%w: the window has %d bytes and the Buf has %d; give extents, or a Buf of that size", ErrInvalid, w.Len, u.reach)
	case u.reach > w.Len:
		return fmt.Errorf("%w: an extent ends at byte %d of a window of %d; give bytes within the window", ErrInvalid, u.reach, w.Len)
	}
	return nil
}

// wantsRelay chooses as a send does, though here it is the reader that measures.
func (u *use) wantsRelay() (relay bool) {
	c := u.conn
	if u.writes() || u.payload.onDevice() || u.status.Len <= c.maxPayload || !c.mayRelayOver(u.window.Path) {
		return false
	}
	u.chooser = c.sender.choosers.of(reading, u.window.Path, u.status.Len, len(u.extents) > 1 || u.window.listed)
	relay = u.chooser.choose(c.process)
	u.chooser.offered()
	return relay && !c.client.ownerBehind()
}

// copy has the lane move what a relay has left.
func (u *use) copy() {
	w := u.window
	u.move(copies)
	route, err := u.conn.startTransfer(&u.request,
		link.Copy{Offset: u.payload.offset, End: u.status.Len, Write: u.writes(), Remote: w.Offer, Extents: u.extents, Ticket: w.ticket})
	if err != nil && !link.Fatal(err) {
		u.transferred(err)
	} else if u.payload.offset == 0 {
		u.status.Path, u.status.Fallback, u.status.Pushed = route.Path, route.Fallback, u.writes()
	}
}

func (u *use) transferred(err error) {
	wasRelayed := u.state == useRelayed
	switch u.move(copyEnded); {
	case wasRelayed:
		u.copy()
		u.conn.moveAhead(&u.request)
	// The owner of a window for writing waits for this side, so whatever was written came in time.
	case (!u.writes() || err != nil) && (u.window.revoked || u.conn.lane.Withdrawn(u.window.ticket)):
		u.end(ErrRevoked)
	case err != nil:
		u.serve(err)
	default:
		u.end(nil)
	}
}

// serve starts over, with the owner's help.
func (u *use) serve(why error) {
	u.status.Path, u.status.Fallback, u.status.Pushed = link.Pipelined, why, false
	if u.payload.onDevice() || u.window.onDevice {
		u.status.Path = link.Staged
	} else if u.status.Len <= u.conn.maxPayload {
		u.status.Path = link.Eager
	}
	switch {
	case u.conn.receiver.forbid&u.status.Path != 0:
		u.end(forbidden(link.Route{Path: u.status.Path, Fallback: why}))
	case u.cancelled != nil:
		u.end(u.cancelled)
	case u.writes():
		u.move(writesFrames)
	default:
		u.move(asks)
	}
}

// sendNext sends a frame of the first in the queue, or reports that it has to wait.
func (u *use) sendNext() bool {
	cl := &u.conn.client
	switch {
	case u.state == useLooking || u.state == useConfirming:
		var ticket link.Ticket
		if u.window != nil {
			ticket = u.window.ticket
		}
		if !cl.ask(u, ticket, false) {
			return false
		}
		u.queue.Unlink()
		return true
	case u.window.revoked:
		u.end(ErrRevoked)
		return true
	case u.writes():
		return u.write()
	}
	if len(cl.frame) == 0 {
		u.nameExtents(maxAskBytes, 0)
	}
	if !cl.ask(u, u.window.ticket, u.state == useRelayed) {
		return false
	}
	if cl.dropFrame(); u.named == u.status.Len {
		u.queue.Unlink()
	}
	return true
}

// nameExtents puts the next extents into the client's frame, for at most limit bytes, from which each takes a toll.
func (u *use) nameExtents(limit, toll int) {
	cl := &u.conn.client
	for c := &u.cursor; c.Len > 0 && limit > toll && cl.extents < min(maxExtents, u.conn.maxPayload/extentSize); cl.extents++ {
		n := min(c.Len, limit-toll)
		cl.frame = appendExtent(cl.frame, scatter.Extent{Offset: c.Offset, Len: n})
		c.Advance(n)
		limit, cl.size = limit-toll-n, cl.size+n
	}
	u.named += cl.size
}

func (u *use) write() bool {
	c, cl := u.conn, &u.conn.client
	if len(cl.frame) == 0 {
		u.nameExtents(c.maxPayload, extentSize)
		for u.payload.offset < u.named {
			data, err := u.payload.peek(u.named - u.payload.offset)
			if err == nil {
				cl.frame, err = safecopy.Append(cl.frame, data)
			}
			if u.payload.offset += len(data); err != nil {
				u.end(err)
				return true
			}
		}
	}
	if !c.sendFrame(link.Header{Kind: kindWrite, Ticket: u.window.ticket, Word: uint64(cl.extents)}, cl.frame) {
		return false
	}
	if cl.dropFrame(); u.named == u.status.Len {
		u.move(allWritten)
	}
	return true
}

func (u *use) onData(data []byte) {
	u.status.Path = cmp.Or(u.status.Path, link.Pipelined)
	if err := u.payload.write(data, u.status.Len); err != nil || u.payload.offset == u.status.Len {
		u.end(err)
	}
}

var errOwnerFault = fmt.Errorf("the memory of the peer's window has failed, and its owner has to Expose other memory: %w", safecopy.ErrFault)

func (u *use) onVerdict(result verdict) {
	switch {
	case u.state == useLooking:
		u.find()
	case result == revoked:
		u.end(ErrRevoked)
	case result == faulted:
		u.end(errOwnerFault)
	case result == declined:
		u.dropTransfer()
		u.transferred(nil)
	default:
		u.end(nil)
	}
}

func (u *use) cancel(cause error) {
	if u.state == useCopying {
		u.cancelled = cause
	} else {
		u.end(cause)
	}
}

func (u *use) abort() { u.end(u.conn.sendError()) }

func (u *use) end(err error) {
	c := u.conn
	if u.chooser != nil {
		u.chooser.finished(c.process, u.status.Len*int(bit(err == nil)))
	}
	u.dropTransfer()
	if err != nil && (u.state == useWriting || u.state == useConfirming) && u.window.onDevice {
		// No ask may follow its frames, and in one upload with those of a later write they could land last.
		c.emit(link.Header{Kind: kindCredit})
	}
	if u.move(useEnded); u.window != nil {
		u.window.users--
		c.client.letGoIfUnused(u.window)
	}
	u.window, u.chooser = nil, nil
	if u.complete(err); u.err == nil {
		c.tally.count(u.writes(), &u.status)
	}
}
