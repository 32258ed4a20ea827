package sim

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/transport"
)

const bothRights = access.RemoteRead | access.RemoteWrite

// A window begins with noise, and each write puts the complement of that noise. So every
// byte tells whether it was written, and one from after Revoke is almost surely neither.
type window struct {
	transport.Window
	owner  *side
	buffer *buffer
	rights access.Flags
	first  []byte
	last   []byte // its bytes when it was taken back

	// By byte: a write has begun, and one has succeeded.
	mayBeWritten, written []bool
	revoking, direct      bool // Revoke has been called; it was bound with all its rights
}

func (a *side) expose() { a.anyWindow() }

func (a *side) anyWindow() *window {
	return a.newWindow(pick(&a.scheduler, access.RemoteRead, access.RemoteWrite, bothRights, bothRights), 1+a.IntN(roomForAll>>a.IntN(4)))
}

// newWindow returns nil if the connection is ending.
func (a *side) newWindow(rights access.Flags, size int) *window {
	b := a.newBuffer(size, false).mayScatter()
	w := &window{
		owner: a, buffer: b, rights: rights,
		first: noise[a.IntN(roomForAll):][:size], mayBeWritten: make([]bool, size), written: make([]bool, size),
	}
	b.lend()
	b.write(0, w.first)
	var err error
	if a.call("Expose", nil, func() { w.Window, err = a.conn.Expose(b.buf(), w.rights) }); err != nil {
		if b.takeBack(); !a.ending() {
			a.failf("Expose fails: %v", err)
		}
		return nil
	}
	w.direct = b.binding != nil && b.binding.rights == w.rights
	a.windows = append(a.windows, w)
	return w
}

func (w *window) takeBack() {
	if w.last == nil {
		w.last = bytes.Clone(w.buffer.read())
		w.buffer.takeBack()
	}
}

func (w *window) revoke() {
	a := w.owner
	w.revoking = true
	a.revoking++
	a.call("Revoke", func() bool {
		a.reach(revokeWaits)
		return w.direct && w.rights.Writes() && a.peer.frozen && !a.cut
	}, w.Revoke)
	if a.revoking--; a.cutsOff && errors.Is(a.conn.Err(), transport.ErrPeerLost) && !a.cut {
		a.reach(revokeCutsOff)
	}
	w.takeBack()
}

// someWindow prefers recent ones.
func (a *side) someWindow() *window {
	if n := len(a.windows); n > 0 {
		return a.windows[n-1-a.IntN(n)>>a.IntN(3)]
	}
	return nil
}

func (a *side) revoke() {
	if w := a.someWindow(); w != nil {
		w.revoke()
	}
}

// lease is what a server does: it exposes, the peer makes use of that, and it revokes at any moment.
func (a *side) lease() {
	w := a.anyWindow()
	if w == nil || a.ending() {
		return
	}
	for range 1 + a.IntN(3) {
		a.peer.goDo(func() { a.peer.use(w) })
	}
	if a.oneIn(2) {
		a.sleep(a.delay())
	} else {
		a.untilOrLate(func() bool { return len(a.peer.link.transfers)+len(a.link.inbox) > 0 })
	}
	w.revoke()
}

// warmUpReads has the peer read until a relay is about to be tried, or has had a chance to win.
func (a *side) warmUpReads() {
	w := a.newWindow(access.RemoteRead, maxLen)
	a.peer.goDo(func() {
		for range pick(&a.scheduler, 19, 30) {
			u := &use{side: a.peer, window: w}
			u.name([]transport.Extent{{Len: maxLen}})
			u.perform()
		}
	})
	a.recvWith(a.tag()) // a relay needs an owner that waits
}

// endWindows follows Close, after which all memory is the program's.
func (a *side) endWindows() {
	for _, w := range a.windows {
		w.takeBack()
	}
	for _, u := range a.uses {
		u.buffer.lent = false // its result is still to be checked
	}
}

// A use is a request that reads or writes the peer's window.
type use struct {
	transport.Request
	*side
	window  *window
	buffer  *buffer
	writes  bool
	extents []transport.Extent
	places  []int // in the window, of each byte

	// Of the present run.
	wasWritten           []bool // by place, when it began
	tooLate, givenUp     bool
	beganWithOwnerAsleep bool
}

func (u *use) String() string {
	return fmt.Sprintf("a use of %v (writes: %t) of a window of %d bytes for %v", u.extents, u.writes, len(u.window.first), u.window.rights)
}

func (a *side) useWindow() {
	if w := a.peer.someWindow(); w != nil {
		a.use(w)
	}
}

func (a *side) use(w *window) {
	u := &use{side: a, window: w, writes: w.rights == access.RemoteWrite || w.rights == bothRights && a.oneIn(2)}
	u.writes = u.writes != a.oneIn(30)
	u.chooseExtents()
	u.perform()
}

// perform makes u's request, and may start it several times.
func (u *use) perform() {
	a := u.side
	u.buffer = a.newBuffer(len(u.places), false).mayScatter()
	a.uses = append(a.uses, u)
	start := func() (err error) {
		create := a.conn.StartRead
		if u.writes {
			create = a.conn.StartWrite
		}
		u.Request, err = create(u.window.ID(), u.extents, u.buffer.buf())
		return err
	}
	for u.run(start); u.Request != (transport.Request{}) && a.oneIn(2); {
		u.run(u.Start)
	}
	a.call("Free", nil, u.Free)
}

func (u *use) chooseExtents() {
	size := len(u.window.first)
	named := []transport.Extent{{Len: size}}
	if !u.oneIn(3) {
		for named = nil; len(named) == 0 || len(named) < 80 && !u.oneIn(pick(&u.scheduler, 2, 100)); {
			offset := u.IntN(size + size/200)
			named = append(named, transport.Extent{Offset: offset, Len: 1 + u.IntN(max(size-offset, 1))>>min(len(named), 6)/2})
		}
		u.extents = named
	}
	if u.name(named); len(u.places) > roomForAll {
		u.extents, u.places = nil, nil
		u.chooseExtents()
	}
}

func (u *use) name(extents []transport.Extent) {
	for _, e := range extents {
		for i := range e.Len {
			u.places = append(u.places, e.Offset+i)
		}
	}
}

func (u *use) invalid() bool {
	for _, e := range u.extents {
		if e.Offset+e.Len > len(u.window.first) {
			return true
		}
	}
	return u.writes && !u.window.rights.Writes() || !u.writes && u.window.rights&access.RemoteRead == 0
}

// needsOwner reports whether the docs let u wait for a stopped owner.
func (u *use) needsOwner() bool {
	return !u.window.direct || u.setup.failEvery != 0 || u.forbid() != 0 || u.link.newestWindow < u.window.ID() ||
		u.buffer.binding == nil || u.cfg.MaxTotalUnexpectedBytes != 0
}

func (u *use) run(start func() error) {
	w := u.window
	u.buffer.lend()
	u.wasWritten, u.tooLate, u.givenUp, u.beganWithOwnerAsleep = append(u.wasWritten[:0], w.written...), w.last != nil, false, u.peer.frozen
	if u.writes && !u.invalid() {
		data := make([]byte, len(u.places))
		for i, place := range u.places {
			data[i], w.mayBeWritten[place] = ^w.first[place], true
		}
		u.buffer.write(0, data)
	}
	u.log("begins %v", u)
	var status transport.Status
	var err error
	if u.call("Start", nil, func() { err = start() }); err == nil {
		ctx := u.context()
		u.call("Wait", func() bool { return ctx.Err() == nil && u.peer.frozen && !u.cut && u.needsOwner() }, func() { status, err = u.Wait(ctx) })
	}
	if u.givenUp = errors.Is(err, context.Canceled); u.givenUp {
		u.call("Cancel", nil, u.Cancel)
		u.call("Wait", nil, func() { status, err = u.Wait(context.Background()) })
	}
	if u.log("%v ends: %+v, %v", u, status, err); err == nil {
		u.succeeded(status)
	} else if o, allowed := u.explain(err); allowed {
		u.reach(o)
	} else {
		u.failf("%v has no reason to end with: %v", u, err)
	}
	u.buffer.takeBack()
}

func (u *use) explain(err error) (o outcome, allowed bool) {
	is := func(target error) bool { return errors.Is(err, target) }
	switch {
	case is(transport.ErrRevoked) && !u.writes && u.buffer.fetched && u.window.last != nil:
		return readTooLate, true
	case is(transport.ErrRevoked):
		return useRevoked, u.window.revoking || u.ending()
	case is(transport.ErrInvalid):
		return useInvalid, u.invalid()
	case is(transport.ErrCanceled):
		return useCancelled, u.givenUp
	}
	return useFailed, is(transport.ErrClosed) && u.closing || is(transport.ErrPeerClosed) && u.peer.link.shut ||
		is(transport.ErrPeerLost) && u.lost() || is(transport.ErrProtocol) && u.broken ||
		is(transport.ErrForbidden) && u.forbid()&transport.PathPipelined != 0 ||
		is(transport.ErrFault) && (u.buffer.faulty || u.window.buffer.faulty)
}

func (u *use) succeeded(status transport.Status) {
	w, got := u.window, u.buffer.read()
	if u.invalid() || u.tooLate || status.Len != len(u.places) || status.Path&u.forbid() != 0 || !status.Path.Single() {
		u.failf("%v succeeds with %+v; it began after Revoke: %t", u, status, u.tooLate)
	}
	now := w.last
	if now == nil {
		now = w.buffer.read()
	}
	for i, place := range u.places {
		switch first := w.first[place]; {
		case u.writes:
			if w.written[place] = true; now[place] != ^first {
				u.failf("%v succeeds, and the owner does not see byte %d", u, place)
			}
		case got[i] == first && u.wasWritten[place], got[i] != first && (got[i] != ^first || !w.mayBeWritten[place]):
			u.failf("%v succeeds with a byte %d that the window did not have then", u, place)
		}
	}
	served := status.Fallback != nil
	switch {
	case u.writes && served:
		u.reach(wroteServed)
	case u.writes:
		u.reach(wroteDirectly)
	case served:
		u.reach(readServed)
	case status.Path == transport.PathPipelined:
		u.reach(readRelayed)
	case u.beganWithOwnerAsleep && u.peer.frozen:
		u.reach(readAsleep)
	default:
		u.reach(readDirectly)
	}
}
