package sim

import (
	"io"
	"slices"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/lock"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
	"github.com/pinpool/pinpool/transport/internal/transporttest"
)

// An end is a link.Link that gives no more than the contract promises, fails the
// run if the engine takes more, and hands over to other tasks inside its methods.
type end struct {
	*side
	inbox  []link.Frame
	filled int // of setup.ringSize
	peeked bool

	armed, bell           bool
	wantsRoom             bool
	shut, stopped, closed bool

	withdrawn          [link.Tickets]bool
	bound, invitations int                // the second counts the windows too that a peer may push into
	newestWindow       transport.WindowID // of the peer's
	transfers          []*transfer        // oldest first
	loans              int
}

// withAbilities hides the interfaces that the setup leaves out.
func (l *end) withAbilities() link.Link {
	type laneLink interface {
		link.Link
		link.Lane
		link.Lender
	}
	type catcherLink interface {
		link.Link
		link.Catcher
	}
	switch hasLane := l.setup.lane != noLane; {
	case hasLane && l.setup.catches:
		return l
	case hasLane:
		return struct{ laneLink }{l}
	case l.setup.catches:
		return struct{ catcherLink }{l}
	}
	return struct{ link.Link }{l}
}

// enter begins a method that needs the lock and a running link.
func (l *end) enter(method string) {
	if l.stopped || !l.locked() {
		l.failf("%s is called after Stop (%t), or without the lock", method, l.stopped)
	}
	l.handOver()
}

// wake rings once for each Arm.
func (l *end) wake() {
	if l.armed {
		l.armed, l.bell = false, true
	}
}

func (l *end) peerGone() bool { return l.cut || l.peer.link.stopped }

// room lets a short frame fit where a long one does not.
func (l *end) room(payload []byte) int { return min(1+len(payload)/256, l.setup.ringSize) }

func (l *end) Kind() link.Kind { return link.SharedMemory }

func (l *end) Peer() link.Peer { return link.Peer{} }
func (l *end) MaxPayload() int { return eagerLimit }

func (l *end) Send(h link.Header, payload []byte) (bool, error) {
	l.enter("Send")
	defer l.handOver()
	to, from := l.peer.link, l.bufferOf(payload)
	switch {
	case l.shut || len(payload) > eagerLimit:
		l.failf("a frame of %d bytes is too long, or follows Shutdown", len(payload))
	case l.cut || to.stopped && l.oneIn(2):
		return false, link.ErrPeerLost
	case to.filled+l.room(payload) > l.setup.ringSize:
		l.reach(ringFull)
		l.wantsRoom = true
		return false, nil
	case from != nil:
		if from.touch("Send"); !from.onDevice && from.fails() {
			return false, safecopy.ErrFault
		}
	}
	switch h.Kind {
	case transporttest.FrameBundle:
		l.reach(bundled)
	case transporttest.FrameHalt:
		l.reach(halted)
	}
	if l.active(); l.tracing {
		l.log("    frame %+v, %d bytes", steady(h), len(payload))
	}
	to.inbox, to.filled = append(to.inbox, link.Frame{Header: h, Payload: slices.Clone(payload)}), to.filled+l.room(payload)
	to.wake()
	return true, nil
}

// steady leaves out the ids of windows, which no seed decides.
func steady(h link.Header) link.Header {
	if h.Kind == transporttest.FrameExpose {
		h.Word = 0
	}
	return h
}

func (l *end) Peek() (f *link.Frame, err error) {
	l.enter("Peek")
	l.notePoller()
	switch {
	case l.broken:
		err = link.Violation("garbage")
	case len(l.inbox) > 0:
		f, l.peeked = new(l.inbox[0]), true
	case l.peer.link.shut:
		err = io.EOF
	}
	l.handOver()
	return f, err
}

func (l *end) Advance() {
	if l.enter("Advance"); !l.peeked {
		l.failf("Advance without a frame")
	}
	if l.active(); l.tracing {
		l.log("    has read %+v", steady(l.inbox[0].Header))
	}
	if f := l.inbox[0]; f.Kind == transporttest.FrameExpose {
		l.newestWindow = transport.WindowID(f.Word)
	}
	copy(l.inbox[0].Payload, poison)
	l.inbox, l.filled, l.peeked = l.inbox[1:], l.filled-l.room(l.inbox[0].Payload), false
	if from := l.peer.link; from.wantsRoom {
		from.wantsRoom = false
		from.wake()
	}
}

func (l *end) Catch(h link.Header, dst []byte, polls int, _ *lock.Mutex) int {
	l.enter("Catch")
	for polls = min(polls, 4); len(l.inbox) == 0 && polls > 0; polls-- {
		l.suspend()
	}
	if l.broken || len(l.inbox) == 0 || l.inbox[0].Header != h || len(l.inbox[0].Payload) > len(dst) {
		return -1
	}
	l.reach(caught)
	l.bufferOf(dst).touch("Catch")
	n := copy(dst, l.inbox[0].Payload)
	l.peeked = true
	l.Advance()
	return n
}

func (l *end) Arm() {
	l.enter("Arm")
	l.log("    arms")
	l.armed = true
	l.handOver()
}

func (l *end) Disarm() {
	l.enter("Disarm")
	l.log("    disarms")
	l.armed = false
}

func (l *end) Nudge() {
	if l.enter("Nudge"); l.setup.nudges && len(l.peer.link.inbox) > 0 {
		l.peer.link.bell = true
	}
}

func (l *end) Sleep() error {
	l.current.name = "sleeper"
	l.until(func() bool { return l.bell || l.stopped || l.peerGone() })
	if l.bell = false; l.stopped || l.peerGone() {
		return link.ErrPeerLost
	}
	return nil
}

func (l *end) Shutdown() (bool, error) {
	if l.enter("Shutdown"); l.cut {
		return false, link.ErrPeerLost
	}
	if !l.shut {
		l.log("    shuts down")
		l.shut = true
		l.peer.link.wake()
	}
	flushed := !l.setup.slowShutdown || len(l.peer.link.inbox) == 0
	l.wantsRoom = !flushed
	l.handOver()
	return flushed, nil
}

func (l *end) Stop() {
	l.enter("Stop")
	l.log("    stops the link")
	l.active()
	l.stopped, l.transfers = true, nil
	l.handOver()
}

func (l *end) Close() error {
	if !l.stopped || l.closed || l.bound != 0 {
		l.failf("Close of a link: stopped %t, closed before %t, %d bindings left", l.stopped, l.closed, l.bound)
	}
	l.closed = true
	return nil
}

// notePoller tells the poller from the engine's other goroutines, which first sleep or bind.
func (l *end) notePoller() {
	if t := l.current; t.name == "engine" && !t.hasBound {
		t.name = "poller"
		l.reach(polled)
	}
}
