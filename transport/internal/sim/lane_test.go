package sim

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/link"
)

type laneKind string

const (
	noLane   laneKind = "none"
	shmLane  laneKind = "shm"  // joins only memory of one kind, and may push
	rdmaLane laneKind = "rdma" // joins any, writes only into windows, and can cut a writer off
)

var errNoWay = errors.New("the lane cannot do that")

func (l *end) SetWithdrawn(t link.Ticket, withdrawn bool) {
	l.enter("SetWithdrawn")
	l.withdrawn[t] = withdrawn
}

func (l *end) Withdrawn(t link.Ticket) bool {
	l.enter("Withdrawn")
	return l.peer.link.withdrawn[t]
}

func (l *end) Bind(buf link.Buffer, rights access.Flags, effort link.Effort) (link.Binding, error) {
	b := &binding{end: l, buffer: l.bufferOf(buf.Host), rights: rights, path: l.setup.hostPath}
	switch {
	case buf.OnDevice():
		b.buffer, b.path = buf.Device.Owner.(*buffer), link.DeviceIPC
	case buf.List != nil:
		b.buffer = l.bufferOf(buf.List.Parts[0])
	case b.buffer == nil: // the copy of a View
		b.buffer = &buffer{w: l.world, bytes: buf.Host, lent: true, foreign: true}
	}
	if b.version = b.buffer.version; l.setup.lane == rdmaLane {
		b.path = link.RDMARead
	}
	if effort == link.Full {
		l.bindSlowly(b.buffer)
	} else if b.buffer.sluggish || l.oneIn(3) {
		l.reach(boundSlowly)
		return nil, link.ErrSlow
	}
	switch {
	case l.closed:
		l.failf("the link is closed under Bind")
	case b.buffer.unmapped:
		return nil, access.ErrUnmapped
	case l.oneIn(l.setup.failEvery), rights&access.RemoteWrite != 0 && !l.setup.pushes:
		return nil, errNoWay
	}
	b.id, b.buffer.binding, l.bindings = len(l.bindings), b, append(l.bindings, b)
	l.bound++
	return b, nil
}

func (l *end) bindSlowly(b *buffer) {
	if l.locked() {
		l.failf("Bind with the effort Full is called under the lock")
	}
	t := l.current
	t.inBind, t.hasBound = true, true
	if l.oneIn(3) {
		l.sleep(l.delay())
	}
	l.until(func() bool { return !b.stalled() })
	l.active()
	t.inBind = false
}

type binding struct {
	*end
	buffer      *buffer
	id, version int
	rights      access.Flags
	path        link.Path

	described, invited, released bool
	running                      int // transfers
}

// use begins a method that lets bytes move.
func (b *binding) use(method string) {
	b.enter(method)
	if b.buffer.touch(method); b.released || b.version != b.buffer.version {
		b.failf("%s uses a binding that is released (%t) or outdated", method, b.released)
	}
}

func (b *binding) Check() link.Freshness {
	switch b.enter("Check"); {
	case b.buffer.unmapped:
		return link.Unmapped
	case b.version != b.buffer.version:
		b.reach(boundAgain)
		return link.Outdated
	}
	return link.Fresh
}

func (b *binding) tell(method string, rights access.Flags, dst []byte) []byte {
	if b.use(method); b.described || b.invited || b.rights&rights == 0 {
		b.failf("%s before the last Finish, or with the rights %v", method, b.rights)
	}
	return binary.LittleEndian.AppendUint32(dst, uint32(b.id))
}

func (b *binding) Describe(dst []byte) ([]byte, link.Route) {
	dst, b.described = b.tell("Describe", bothRights, dst), true
	if b.oneIn(2 * b.setup.failEvery) {
		return dst, link.Route{Path: link.Pipelined, Fallback: errNoWay}
	}
	if b.rights&access.RemoteWrite != 0 && b.setup.lane == shmLane {
		b.invited = true
		b.invitations++
	}
	return dst, link.Route{Path: b.path}
}

func (b *binding) Keys() []uint32 { return slices.Repeat([]uint32{uint32(b.id)}, len(b.buffer.pieces)) }

// offered returns the binding that the peer has described, and checks that its list has come whole.
func (l *end) offered(o link.Offer) *binding {
	b := l.bindings[binary.LittleEndian.Uint32(o.Descriptor)]
	if n := len(b.buffer.pieces); n > 1 && (o.List == nil || o.List.Count() != n || o.List.Places[n-1].Key != uint32(b.id)) || n <= 1 && o.List != nil {
		l.failf("a buffer of %d pieces is offered as %+v", n, o.List)
	}
	return b
}

type loan struct{ *end }

func (l *end) Borrow(o link.Offer) ([]byte, link.Loan, error) {
	if l.enter("Borrow"); l.setup.lane != shmLane || o.Path != link.Mapped || o.Path&l.forbid() != 0 || l.oneIn(4) {
		return nil, nil, errNoWay
	}
	l.armed, l.bell = false, false
	l.loans++
	return l.offered(o).buffer.bytes, loan{l}, nil
}

func (l loan) Return() { l.loans-- }

// joins reports whether the lane copies between b and an offer by the path.
func (b *binding) joins(path link.Path) bool {
	return (path == link.DeviceIPC) == (b.path == link.DeviceIPC) && path&b.forbid() == 0
}

func (b *binding) Invite(dst []byte, o link.Offer) ([]byte, int) {
	if dst = b.tell("Invite", access.LocalWrite, dst); len(b.buffer.pieces) > 1 || o.List != nil {
		b.failf("a list is invited")
	}
	if b.setup.lane != shmLane || b.buffer.foreign || !b.setup.pushes || !b.joins(o.Path) || b.oneIn(4) {
		return dst, o.Len
	}
	b.invited = true
	b.invitations++
	return dst, pick(&b.scheduler, 0, o.Len/2, o.Len/2)
}

func (b *binding) Finish(link.Path) {
	if !b.described && !b.invited || b.released {
		b.failf("Finish without a description or an invitation")
	}
	if b.invited {
		b.invitations--
	}
	b.described, b.invited = false, false
}

func (b *binding) Release() {
	if b.handOver(); b.released || b.described || b.invited || b.running > 0 && !b.stopped {
		b.failf("Release: released before %t, described %t, invited %t, %d transfers", b.released, b.described, b.invited, b.running)
	}
	if b.released = true; b.buffer.binding == b {
		b.buffer.binding = nil
	}
	b.bound--
}

// A transfer copies in pieces: inside Poll, or by itself as hardware does.
type transfer struct {
	*binding
	link.Copy
	meanwhile link.Progress
	err       error
}

func (b *binding) Start(c link.Copy) (link.Transfer, link.Route, error) {
	if b.use("Start"); c.Offset >= c.End || c.End > len(b.buffer.bytes) || c.Write == (b.rights == access.LocalWrite) {
		b.failf("Start of the copy %+v, on %d bytes with the rights %v", c, len(b.buffer.bytes), b.rights)
	}
	if b.oneIn(2) { // as Arm allows
		b.armed, b.bell = false, false
	}
	route := link.Route{Path: c.Remote.Path}
	switch {
	case b.cut:
		return nil, route, pick(&b.scheduler, link.ErrPeerLost, errNoWay)
	case !b.joins(route.Path) || b.oneIn(2*b.setup.failEvery):
		return nil, route, errNoWay
	}
	t := &transfer{binding: b, Copy: c, meanwhile: pick(&b.scheduler, link.Working, link.Waiting, link.Unsignalled)}
	b.running++
	if b.transfers = append(b.transfers, t); t.meanwhile != link.Working {
		b.spawn("hardware", nil, t.runAlone)
	}
	return t, route, nil
}

func (t *transfer) over() bool { return t.Offset == t.End || t.err != nil }

func (t *transfer) runAlone() {
	for !t.over() {
		if t.sleep(t.delay() + t.delay()); t.stopped {
			return
		}
		t.copyPiece()
	}
	if t.meanwhile == link.Waiting {
		t.wake()
	}
}

func (t *transfer) copyPiece() {
	t.active()
	t.buffer.touch("a transfer")
	remote := t.offered(t.Remote)
	end := min(t.End, t.Offset+500+t.IntN(maxLen))
	at, room := t.Offset, end-t.Offset // in the peer's buffer
	for skip, extents := t.Offset, t.Extents; extents != nil; extents = extents[1:] {
		if at, room = extents[0].Offset+skip, extents[0].Len-skip; room > 0 {
			break
		}
		skip = -room
	}
	end = min(end, t.Offset+room)
	switch {
	// A side that has met garbage cannot wait for its peer's word, so its buffers are spared.
	case t.cut || t.Write && (t.peer.broken || t.setup.lane == rdmaLane && t.peerGone()) || !t.Write && t.peerGone() && t.oneIn(4):
		t.err = pick(&t.scheduler, link.ErrPeerLost, errNoWay)
	case t.oneIn(2 * t.setup.failEvery):
		t.reach(transferFailed)
		t.err = errNoWay
	case t.Write:
		if remote.buffer.touch("a push"); !remote.invited && (!remote.described || remote.rights&access.RemoteWrite == 0) {
			t.failf("a push outlasts its invitation")
		}
		remote.buffer.write(at, t.buffer.read()[t.Offset:end])
	case !remote.described && !remote.stopped:
		t.failf("a fetch outlasts the description")
	default:
		t.buffer.fetched = true
		if t.buffer.write(t.Offset, remote.buffer.read()[at:][:end-t.Offset]); !remote.buffer.lent {
			t.reach(readAfterwards)
		}
	}
	t.Offset = end
}

func (t *transfer) Poll() (link.Progress, error) {
	t.enter("Poll")
	place := slices.Index(t.transfers, t)
	if place < 0 {
		t.failf("a transfer is polled after its end")
	}
	if t.meanwhile == link.Working {
		t.copyPiece()
	}
	defer t.handOver()
	if !t.over() {
		return t.meanwhile, nil
	}
	if t.active(); place > 0 {
		t.reach(overtaken)
	}
	t.log("    a transfer ends: %v", t.err)
	t.transfers = slices.Delete(t.transfers, place, place+1)
	t.running--
	return link.Finished, t.err
}
