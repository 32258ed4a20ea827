package engine_test

import (
	"errors"
	"io"
	"slices"
	"sync"
	"testing"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/lock"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
	"github.com/pinpool/pinpool/transport/internal/wait"
)

// large is the size of a message that does not fit a fake link's frame.
const large = 3 * link.MinPayload

// fakeLink lets a test play the peer frame by frame, lies included, on real goroutines.
// It wakes the engine only when the link's contract says so, and reports calls that the contract forbids.
type fakeLink struct {
	t    testing.TB
	bell chan struct{}

	mu       sync.Mutex
	in, out  []link.Frame
	armed    bool
	ended    bool // by the peer's Shutdown
	lost     bool
	stopped  bool
	closed   bool
	flags    map[link.Ticket]bool // the engine's withdrawals
	holdings int                  // bindings
	binds    int                  // with the effort Full, begun
	catches  int                  // that got a frame
	behaviour
}

// behaviour is what a test can change.
type behaviour struct {
	full       bool // Send finds no room
	unflushed  bool // Shutdown never finishes
	invites    bool
	pushes     bool          // the peer writes its share as soon as it is invited
	stalled    int           // the transfers of messages of this length wait
	slowBind   chan struct{} // if set, Bind is slow until this is closed
	withdrawn  bool          // the peer's flag, for every ticket
	sendErr    error
	fetchErr   error
	usesUpBell bool // as a link may when it starts a transfer
}

func newFakeLink(t testing.TB) *fakeLink {
	return &fakeLink{t: t, bell: make(chan struct{}, 1), flags: map[link.Ticket]bool{}}
}

func (l *fakeLink) open(cfg transport.Config, theirs engine.Limits, p *wait.Process) *transport.Conn {
	return (*transport.Conn)(engine.Open(l, engine.Config(cfg), theirs, p))
}

// change lets something happen at the peer or on the way.
func (l *fakeLink) change(do func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	do()
	if l.armed && !l.usesUpBell || l.lost || l.stopped {
		l.armed = false
		select {
		case l.bell <- struct{}{}:
		default:
		}
	}
}

func (l *fakeLink) feed(frames ...link.Frame) { l.change(func() { l.in = append(l.in, frames...) }) }

func (l *fakeLink) hangUp() { l.change(func() { l.lost = true }) }

func (l *fakeLink) locked() (unlock func()) {
	l.mu.Lock()
	return l.mu.Unlock
}

// running is locked for the methods that must not follow Stop.
func (l *fakeLink) running() (unlock func()) {
	unlock = l.locked()
	if l.stopped {
		l.t.Error("the link is used after Stop")
	}
	return unlock
}

func (l *fakeLink) Kind() link.Kind { return link.SharedMemory }

func (l *fakeLink) Peer() link.Peer { return link.Peer{} }

func (l *fakeLink) MaxPayload() int { return link.MinPayload }

func (l *fakeLink) Send(h link.Header, payload []byte) (bool, error) {
	defer l.running()()
	if l.full || l.sendErr != nil {
		return false, l.sendErr
	}
	l.out = append(l.out, link.Frame{Header: h, Payload: slices.Clone(payload)})
	return true, nil
}

func (l *fakeLink) Peek() (*link.Frame, error) {
	defer l.running()()
	switch {
	case len(l.in) > 0:
		return new(l.in[0]), nil
	case l.ended:
		return nil, io.EOF
	}
	return nil, nil
}

func (l *fakeLink) Advance() {
	defer l.running()()
	l.in = l.in[1:]
}

func (l *fakeLink) Catch(h link.Header, dst []byte, _ int, _ *lock.Mutex) int {
	defer l.running()()
	if len(l.in) == 0 || l.in[0].Header != h || len(l.in[0].Payload) > len(dst) {
		return -1
	}
	n := copy(dst, l.in[0].Payload)
	l.in = l.in[1:]
	l.catches++
	return n
}

func (l *fakeLink) Nudge() { l.running()() }

func (l *fakeLink) Arm() {
	defer l.running()()
	l.armed = true
}

func (l *fakeLink) Disarm() {
	defer l.running()()
	l.armed = false
}

func (l *fakeLink) Sleep() error {
	<-l.bell
	defer l.locked()()
	if l.lost || l.stopped {
		return link.ErrPeerLost
	}
	return nil
}

func (l *fakeLink) SetWithdrawn(t link.Ticket, withdrawn bool) {
	defer l.running()()
	l.flags[t] = withdrawn
}

func (l *fakeLink) Withdrawn(link.Ticket) bool {
	defer l.running()()
	return l.withdrawn
}

func (l *fakeLink) Shutdown() (bool, error) {
	defer l.running()()
	return !l.unflushed, nil
}

func (l *fakeLink) Stop() { l.change(func() { l.stopped = true }) }

func (l *fakeLink) Close() error {
	defer l.locked()()
	if !l.stopped || l.closed || l.holdings != 0 {
		l.t.Errorf("Close: stopped %v, closed before %v, %d things not released", l.stopped, l.closed, l.holdings)
	}
	l.closed = true
	return nil
}

func (l *fakeLink) Bind(b link.Buffer, _ access.Flags, effort link.Effort) (link.Binding, error) {
	unlock := l.locked()
	slow := l.slowBind
	if effort == link.Full {
		l.binds++
	}
	unlock()
	switch {
	case b.OnDevice():
		return nil, errors.ErrUnsupported
	case slow != nil && effort == link.Quick:
		return nil, link.ErrSlow
	case slow != nil:
		<-slow
	}
	defer l.locked()()
	l.holdings++
	return &fakeBinding{link: l, bytes: b.Host}, nil
}

// fakeBinding finds the pattern 1 in every buffer of the peer's.
type fakeBinding struct {
	link  *fakeLink
	bytes []byte
	open  int // descriptions and invitations
	copy  link.Copy
}

var mapped = link.Route{Path: link.Mapped}

func (b *fakeBinding) Check() link.Freshness { return link.Fresh }

func (b *fakeBinding) Describe(dst []byte) ([]byte, link.Route) {
	b.open++
	return dst, mapped
}

func (b *fakeBinding) Invite(dst []byte, o link.Offer) ([]byte, int) {
	defer b.link.running()()
	if !b.link.invites {
		return dst, o.Len
	}
	if b.open++; b.link.pushes {
		copy(b.bytes[o.Len/2:], tt.Pattern(o.Len, 1)[o.Len/2:])
	}
	return dst, o.Len / 2
}

func (b *fakeBinding) Finish(link.Path) { b.open-- }

func (b *fakeBinding) Release() {
	defer b.link.locked()()
	if b.link.holdings--; b.open != 0 || b.bytes == nil {
		b.link.t.Errorf("Release with %d descriptions open, or for the second time", b.open)
	}
	b.bytes = nil
}

func (b *fakeBinding) Start(c link.Copy) (link.Transfer, link.Route, error) {
	defer b.link.running()()
	if b.copy = c; c.Offset < 0 || c.Offset >= c.End || c.End > len(b.bytes) {
		b.link.t.Errorf("the copy %+v does not lie in a buffer of %d bytes", c, len(b.bytes))
	}
	if b.link.usesUpBell {
		b.link.armed, b.link.usesUpBell = false, false
	}
	if b.link.fetchErr != nil {
		return nil, mapped, b.link.fetchErr
	}
	return b, mapped, nil
}

func (b *fakeBinding) Poll() (link.Progress, error) {
	defer b.link.running()()
	c := b.copy
	if b.link.stalled == c.Remote.Len {
		return link.Waiting, nil
	}
	if !c.Write {
		copy(b.bytes[c.Offset:], tt.Pattern(c.End, 1)[c.Offset:])
	}
	return link.Finished, nil
}
