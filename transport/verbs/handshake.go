package verbs

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// firstPSN is random, so that late packets of an earlier connection with the
// same numbers are unlikely to fit. Only tests change it.
var firstPSN = func() uint32 { return rand.Uint32() & mask24 }

// setup is a handshake.Setup.
func (cfg Config) setup(ctx context.Context, socket net.Conn, role handshake.Role, ours engine.Limits) (_ link.Link, theirs engine.Limits, err error) {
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
func (cfg Config) connect(ctx context.Context, s *handshake.Session, socket net.Conn, role handshake.Role) (*queueLink, error) {
	if role == handshake.Listening && len(cfg.Secret) == 0 && !cfg.Insecure {
		if err := checkOwner(socket, os.Geteuid()); err != nil {
			return nil, err
		}
	}
	a, from, err := cfg.open(socket.LocalAddr().(*net.TCPAddr).AddrPort().Addr())
	if err != nil {
		return nil, err
	}
	l := &queueLink{adapter: a, socket: socket, forbid: cfg.Forbid | s.Theirs.Limits.Forbid, flags: new(flagTable)}
	l.allowPush = cfg.AllowPush && l.forbid&link.RDMAWrite == 0
	if err = l.allocate(from.port.Number, cfg.QueueDepth); err == nil {
		err = l.join(ctx, s, from, cfg)
	}
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	l.startWatching()
	return l, nil
}

// allocate makes a queue pair that can take depth frames, but is not connected yet.
func (l *queueLink) allocate(port, depth int) (err error) {
	receives, sends := depth+controlSlots, min(depth/2, sendQueueDepth)
	if l.memory, err = l.adapter.frames.Alloc((receives+sends)*slotSize + flagTableSize); err != nil {
		return fmt.Errorf("verbs: allocating a connection's buffers: %w", err)
	}
	if l.flagsKey, err = l.adapter.device.Cache().Acquire(l.flags.bytes(), access.RemoteRead); err != nil {
		return fmt.Errorf("verbs: registering a connection's flags: %w", err)
	}
	l.queue, err = l.adapter.newQueue(ibv.QueueConfig{
		Port: port, Sends: sendQueueDepth, Receives: receives, MaxInline: wantInline, PeerWrites: l.allowPush,
	})
	if err != nil {
		return err
	}
	memory := l.memory.Bytes()
	l.reads = reader{flags: memory[len(memory)-flagTableSize:], window: newWindow(readWindow)}
	l.out = outbox{slots: memory[receives*slotSize:], window: newWindow(sends), maxInline: l.queue.MaxInline()}
	l.in = newInbox(memory, depth)
	l.repost()
	l.in.owed = 0 // the handshake grants the first credits
	return l.err
}

// join trades endpoints with the peer, and connects the queue pair.
func (l *queueLink) join(ctx context.Context, s *handshake.Session, from origin, cfg Config) error {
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
	route, err := routeBetween(ours, theirs)
	if err != nil {
		return err
	}
	route.Port, route.GIDIndex = from.port.Number, from.gid.Index
	route.ServiceLevel, route.TrafficClass = cfg.ServiceLevel, cfg.TrafficClass
	if err := l.queue.Connect(route); err != nil {
		return fmt.Errorf("verbs: no route from %v to the peer's GID; if the two ports are on different networks, "+
			"choose others with Config.DeviceName and Config.GIDIndex: %w", from, err)
	}
	l.out.credits, l.out.peerDepth = int(theirs.Depth), int(theirs.Depth)
	l.reads.peerFlags = ibv.Remote{Addr: theirs.FlagsAddr, Key: theirs.FlagsKey}
	l.reads.maxSize = int(min(maxReadSize, ours.MaxMessage, theirs.MaxMessage))
	// Each end waits until the other is connected, and then until it has had its probe answered.
	if _, err = s.Exchange(nil); err == nil {
		err = l.probe(ctx)
	}
	if err == nil {
		_, err = s.Exchange(nil)
	}
	return err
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
		FlagsAddr:  uint64(rcache.RangeOf(l.flags.bytes()).Addr),
		FlagsKey:   l.flagsKey.Key().RKey(),
		QPN:        l.queue.Number(),
		PSN:        firstPSN(),
		MaxMessage: uint32(port.MaxMessage),
		LID:        port.LID,
		MTU:        uint16(cmp.Or(mtu, port.MTU)),
		Depth:      uint16(l.in.depth),
		MaxReads:   uint8(min(readWindow, l.adapter.maxReads)),
		Fabric:     from.fabric(),
	}, nil
}

func routeBetween(ours, theirs endpoint) (ibv.Route, error) {
	if ours.Fabric != theirs.Fabric {
		return ibv.Route{}, fmt.Errorf("verbs: this end uses %v and the other %v; "+
			"choose alike with Config.DeviceName and Config.GIDIndex", ours.Fabric, theirs.Fabric)
	}
	sameSubnet := [8]byte(ours.GID[:8]) == [8]byte(theirs.GID[:8])
	return ibv.Route{
		Global:   ours.Fabric != infiniBand || !sameSubnet,
		MTU:      int(min(ours.MTU, theirs.MTU)),
		MaxReads: int(min(ours.MaxReads, theirs.MaxReads)),
		PSN:      ours.PSN,
		PeerGID:  theirs.GID,
		PeerLID:  theirs.LID,
		PeerQPN:  theirs.QPN,
		PeerPSN:  theirs.PSN,
	}, nil
}

// endpoint is what one side tells the other about its queue pair.
type endpoint struct {
	GID        [16]byte
	FlagsAddr  uint64
	FlagsKey   uint32
	QPN, PSN   uint32
	MaxMessage uint32
	LID, MTU   uint16
	Depth      uint16
	MaxReads   uint8
	Fabric     fabric
}

// mask24 covers queue pair numbers and packet sequence numbers.
const mask24 = 1<<24 - 1

func (e endpoint) encode() []byte {
	b, _ := binary.Append(nil, le, e) // it fails only for types without a fixed size
	return b
}

func parseEndpoint(b []byte) (e endpoint, err error) {
	n, err := binary.Decode(b, le, &e)
	if err != nil || n != len(b) {
		return e, link.Violation("an endpoint of %d bytes", len(b))
	}
	// Queue pairs 0 and 1 manage the fabric, and the last number means multicast.
	if e.QPN < 2 || e.QPN >= mask24 || e.PSN > mask24 || !validMTU(int(e.MTU)) || !validDepth(int(e.Depth)) ||
		e.MaxReads == 0 || e.MaxMessage < slotSize || int(e.Fabric) >= len(fabricNames) {
		return e, link.Violation("an endpoint with a value out of range: %+v", e)
	}
	return e, nil
}
