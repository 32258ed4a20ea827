package verbs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"syscall"
	"time"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// firstPSN is random, so that late packets of an earlier connection with the
// same numbers are unlikely to fit. Only tests change it.
var firstPSN = func() uint32 { return rand.Uint32() & mask24 }

// setup is a handshake.Setup.
func (cfg settings) setup(ctx context.Context, socket net.Conn, role handshake.Role, ours engine.Limits) (_ link.Link, theirs engine.Limits, err error) {
	hello := handshake.Hello{Magic: handshake.Verbs, Terms: handshake.Terms{Capabilities: handshake.Direct, Limits: ours}}
	s, err := handshake.Authenticate(socket, role, hello, cfg.Secret)
	if err != nil {
		return nil, theirs, err
	}
	l, err := cfg.connect(ctx, s, socket, role)
	if err != nil {
		s.Refuse(err)
		return nil, theirs, err
	}
	return l, s.Theirs.Limits, nil
}

// connect makes the link to a peer that has proved the secret, if there is one.
func (cfg settings) connect(ctx context.Context, s *handshake.Session, socket net.Conn, role handshake.Role) (*queueLink, error) {
	if role == handshake.Listening {
		if err := cfg.admission().Admit(socket); err != nil {
			return nil, err
		}
	}
	a, from, err := cfg.open(socket.LocalAddr().(*net.TCPAddr).AddrPort().Addr())
	if err != nil {
		return nil, err
	}
	if cfg.keeper != nil {
		cfg.keeper.keep(a)
	}
	l := &queueLink{adapter: a, socket: socket, forbid: cfg.Forbid | s.Theirs.Limits.Forbid}
	l.allowPush = cfg.AllowPush && l.forbid&link.RDMAWrite == 0
	size := sizesFor(from.port)
	size.depth = cmp.Or(cfg.QueueDepth, size.depth)
	if err = l.allocate(from, size); err == nil {
		err = l.join(ctx, s, from, cfg)
	}
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	l.startWatching()
	return l, nil
}

// allocate makes the queue pairs, which are not connected yet.
func (l *queueLink) allocate(from origin, size sizes) (err error) {
	a, m, frames := l.adapter, &l.mail, size.depth+controlSlots
	*m = mailbox{port: from.port.Number, entries: size.sends + transferSends, most: frames, wake: make(chan struct{}, 1)}
	if err := a.join(m, frames); err != nil {
		return err
	}
	l.in, l.out.buffers = newInbox(size.depth), make([]rdma.Buffer, size.sends)
	l.retry = time.AfterFunc(math.MaxInt64, m.ring)
	if l.flags.memory, err = a.flags.Alloc(flagsSize); err != nil {
		return fmt.Errorf("verbs: allocating a connection's flags: %w", err)
	}
	clear(l.flags.memory.Bytes())

	both := ibv.QueueConfig{Port: from.port.Number, PKeyIndex: from.pkeyIndex, Completions: m.group.cq}
	configs := [queueKinds]ibv.QueueConfig{both, both}
	f, t := &configs[forFrames], &configs[forTransfers]
	if f.Sends, f.MaxPieces, f.MaxInline, f.Shared = size.sends, 1, size.inline, a.shared; a.shared == nil {
		f.Receives = frames
	}
	if t.Sends, t.MaxPieces, t.PeerMay = transferSends, a.limits.MaxPieces, access.RemoteRead; l.allowPush {
		t.PeerMay |= access.RemoteWrite
	}
	for kind, q := range l.queues() {
		err := a.makeRoomFor("another queue pair", func() error {
			qp, err := a.domain.NewQueuePair(configs[kind])
			q.init(qp, m.serial, queueKind(kind), configs[kind].Sends)
			return err
		})
		if err != nil {
			return err
		}
	}
	l.out.maxInline = min(l.out.MaxInline(), maxInline)
	l.transfers.window, l.transfers.maxPieces = size.window, a.limits.MaxPieces
	var own *receiveSlots
	if a.shared == nil {
		own, err = newReceiveSlots(a.frames, l.out.QueuePair, frames)
	}
	m.receiveFrom(l.out.Number(), own)
	return err
}

func (l *queueLink) queues() [queueKinds]*sendQueue {
	return [queueKinds]*sendQueue{forFrames: &l.out.sendQueue, forTransfers: &l.transfers.sendQueue}
}

// join trades endpoints with the peer, and connects the queue pairs.
func (l *queueLink) join(ctx context.Context, s *handshake.Session, from origin, cfg settings) error {
	ours, err := l.describe(from, cfg.MTU)
	if err != nil {
		return err
	}
	body, err := s.Exchange(ours.encode())
	if err != nil {
		return err
	}
	theirs, err := parseEndpoint(body)
	if err != nil {
		return err
	}
	route, err := routeBetween(ours, theirs, cfg.RouterLID)
	if err != nil {
		return err
	}
	route.Port, route.GIDIndex = from.port.Number, from.gid.Index
	route.ServiceLevel, route.TrafficClass = cfg.ServiceLevel, cfg.TrafficClass
	for kind, q := range l.queues() {
		route.PeerQPN = theirs.QPNs[kind]
		if err := connectInTime(ctx, q.QueuePair, route); err != nil {
			return fmt.Errorf("verbs: no route from %v to the peer's GID; if the two ports are on different networks, "+
				"choose others with Config.DeviceName and Config.GIDIndex: %w", from, err)
		}
	}
	l.out.credits, l.out.peerDepth = int(theirs.Depth), int(theirs.Depth)
	l.flags.peer = ibv.Remote{Addr: theirs.FlagsAddr, Key: theirs.FlagsKey}
	l.transfers.maxSize = min(l.transfers.window/4, int(min(ours.MaxMessage, theirs.MaxMessage)))
	// Each end waits until the other is connected, and then until it has had its probe answered.
	if _, err = s.Exchange(nil); err == nil {
		err = l.prove(ctx, from, route)
	}
	if err == nil {
		_, err = s.Exchange(nil)
	}
	return err
}

// withTimeToRefuse ends a little before ctx, so that both ends get the cause and not a bare timeout.
func withTimeToRefuse(ctx context.Context) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		return context.WithTimeout(ctx, time.Until(deadline)/10*9)
	}
	return context.WithCancel(ctx)
}

// connectInTime tries again while the kernel is finding the next hop's hardware address.
func connectInTime(ctx context.Context, qp *ibv.QueuePair, route ibv.Route) error {
	ctx, cancel := withTimeToRefuse(ctx)
	defer cancel()
	for {
		err := qp.Connect(route)
		if !errors.Is(err, syscall.ETIMEDOUT) {
			return err
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// prove names the likely causes if the probe gets no answer.
func (l *queueLink) prove(ctx context.Context, from origin, route ibv.Route) error {
	ctx, cancel := withTimeToRefuse(ctx)
	defer cancel()
	err := l.probe(ctx)
	if !errors.Is(err, errNoAnswer) {
		return err
	}
	causes := fmt.Sprintf("a firewall drops UDP port 4791, a switch carries less than the MTU of %d (Config.MTU), "+
		"or the ports are on different networks (Config.DeviceName, Config.GIDIndex)", route.MTU)
	if from.fabric() == infiniBand {
		causes = fmt.Sprintf("the switches do not pass the partition %#04x (Config.PKey), the ports are on different "+
			"fabrics (Config.DeviceName), or the LID %d is not a router's (Config.RouterLID)", from.pkey, route.PeerLID)
	}
	return fmt.Errorf("%w: TCP reaches it, but an RDMA read from %v gets no answer. Likely, %s", link.ErrPeerLost, from, causes)
}

func (l *queueLink) describe(from origin, mtu int) (endpoint, error) {
	port, err := l.adapter.domain.Port(from.port.Number)
	if err != nil {
		return endpoint{}, fmt.Errorf("verbs: %v: %w", from, err)
	}
	if mtu > port.MTU {
		return endpoint{}, fmt.Errorf("verbs: Config.MTU is %d, but %v carries only %d; use 0 for the largest that fits",
			mtu, from, port.MTU)
	}
	return endpoint{
		GID:        from.gid.Addr.As16(),
		FlagsAddr:  uint64(rcache.RangeOf(l.flags.memory.Bytes()).Addr),
		FlagsKey:   l.flags.memory.MR().RKey(),
		QPNs:       [queueKinds]uint32{forFrames: l.out.Number(), forTransfers: l.transfers.Number()},
		PSN:        firstPSN(),
		MaxMessage: uint32(port.MaxMessage),
		LID:        port.LID,
		MTU:        uint16(cmp.Or(mtu, port.MTU)),
		Depth:      uint16(l.in.depth),
		MaxReads:   uint8(min(transferSends, l.adapter.limits.MaxReads)),
		PKey:       from.pkey,
		NeedsGRH:   port.NeedsGRH,
		Fabric:     from.fabric(),
	}, nil
}
