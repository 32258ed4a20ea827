package verbs

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/verbstest"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// socketPair returns the two ends of a TCP connection.
func socketPair(t *testing.T) (dialled, accepted net.Conn) {
	t.Helper()
	l, err := net.Listen("tcp", loopback)
	check(t, err)
	defer l.Close()
	dialled, err = net.Dial("tcp", l.Addr().String())
	check(t, err)
	accepted, err = l.Accept()
	check(t, err)
	t.Cleanup(func() { _, _ = dialled.Close(), accepted.Close() })
	return dialled, accepted
}

// bareLink returns a link that no engine drives, so that a test decides when it takes a step.
func bareLink(t *testing.T, socket net.Conn, role handshake.Role, config Config) *queueLink {
	cfg, _ := config.checked()
	l, _, err := cfg.setup(t.Context(), socket, role, engine.Config{}.Limits())
	if err != nil {
		t.Error(err)
		return nil
	}
	t.Cleanup(func() { l.Stop(); check(t, l.Close()) })
	return l.(*queueLink)
}

func bareLinks(t *testing.T) (a, b *queueLink) {
	t.Helper()
	return bareLinksOn(t, Config{}, Config{})
}

func bareLinksOn(t *testing.T, dialler, listener Config) (a, b *queueLink) {
	t.Helper()
	verbstest.Need(t)
	dialled, accepted := socketPair(t)
	var both sync.WaitGroup
	both.Go(func() { a = bareLink(t, dialled, handshake.Dialling, dialler) })
	both.Go(func() { b = bareLink(t, accepted, handshake.Listening, listener) })
	if both.Wait(); t.Failed() {
		t.FailNow()
	}
	return a, b
}

// halfBare returns an ordinary connection, and a bare link at its other end.
func halfBare(t *testing.T, cfg, bareEnd Config) (*transport.Conn, *queueLink) {
	t.Helper()
	l := listen(t, loopback, cfg)
	socket, err := net.Dial("tcp", l.Addr().String())
	check(t, err)
	bare := bareLink(t, socket, handshake.Dialling, bareEnd)
	if bare == nil {
		t.FailNow()
	}
	return accept(t, l), bare
}

func eventually(t *testing.T, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("timed out")
		}
	}
}

func offer(t *testing.T, l *queueLink, b []byte) link.Offer {
	t.Helper()
	source, err := l.Bind(link.Buffer{Host: b}, access.RemoteRead, link.Full)
	check(t, err)
	t.Cleanup(source.Release)
	descriptor, route := source.Describe(nil)
	return link.Offer{Len: len(b), Path: route.Path, Descriptor: descriptor}
}

func startFetch(t *testing.T, l *queueLink, o link.Offer) (wait func() error) {
	t.Helper()
	return startFetchFor(t, l, o, 0)
}

func startFetchFor(t *testing.T, l *queueLink, o link.Offer, ticket link.Ticket) (wait func() error) {
	t.Helper()
	sink, err := l.Bind(link.Buffer{Host: make([]byte, o.Len)}, access.LocalWrite, link.Full)
	check(t, err)
	t.Cleanup(sink.Release)
	fetch, _, err := sink.Start(link.Copy{End: o.Len, Remote: o, Ticket: ticket})
	check(t, err)
	return func() (err error) {
		eventually(t, func() bool {
			var state link.Progress
			state, err = fetch.Poll()
			return state == link.Finished
		})
		return err
	}
}

// The sender takes no step at all, as if its process were stopped.
func TestReceiverSeesAWithdrawalWithoutTheSender(t *testing.T) {
	sender, receiver := bareLinks(t)
	src := make([]byte, large)
	const kept, withdrawn = 8, link.Tickets - 1
	o := offer(t, sender, src)
	for _, flag := range []bool{false, true, false} { // an earlier read of the flags must not count
		waitKept, waitWithdrawn := startFetch(t, receiver, o), startFetchFor(t, receiver, o, withdrawn)
		sender.SetWithdrawn(withdrawn, flag)
		before := receiver.transfers.posted
		check(t, errors.Join(waitKept(), waitWithdrawn()))
		if receiver.Withdrawn(kept) || receiver.Withdrawn(withdrawn) != flag {
			t.Errorf("the flag is %v, and the receiver has the other", flag)
		}
		if n := receiver.transfers.posted - before; n != 2 {
			t.Errorf("two messages with distant tickets took %d reads of the flags", n)
		}
	}
}

func TestOnlyANudgeWakesALinkThatIsNotArmed(t *testing.T) {
	sender, receiver := bareLinks(t)
	for round := range 2 * receiver.in.depth { // the credits of the nudges must come back
		receiver.progress()
		woken := make(chan error, 1)
		go func() { woken <- receiver.Sleep() }()
		eventually(t, func() bool { sent, _ := sender.Send(link.Header{}, nil); return sent })
		eventually(t, func() bool { f, _ := receiver.Peek(); return f != nil })
		select {
		case err := <-woken:
			t.Fatalf("round %d: a plain frame woke it (error: %v)", round, err)
		case <-time.After(time.Millisecond):
		}
		sender.Nudge()
		posted := sender.out.posted
		if sender.Nudge(); sender.out.posted != posted {
			t.Error("it nudged twice for one frame")
		}
		eventually(t, func() bool { return len(woken) > 0 })
		check(t, <-woken)
		receiver.Advance()
		sender.progress()
	}
}

func TestLyingDescriptor(t *testing.T) {
	for name, lie := range map[string]func(o *link.Offer){
		"a wrong key":      func(o *link.Offer) { o.Descriptor[descriptorHead] ^= 1 },
		"a wrong address":  func(o *link.Offer) { o.Descriptor[5] ^= 1 },
		"a length too big": func(o *link.Offer) { o.Len++; le.PutUint64(o.Descriptor[8:], uint64(o.Len)) },
	} {
		t.Run(name, func(t *testing.T) {
			liar, victim := bareLinks(t)
			o := offer(t, liar, make([]byte, large))
			lie(&o)
			wantError(t, startFetch(t, victim, o)(), link.ErrProtocol, "remote access error")
		})
	}
}

// The sender is as the kernel leaves it for a moment when it is killed.
func TestKeysEndBeforeTheQueuePair(t *testing.T) {
	sender, receiver := bareLinks(t)
	src := make([]byte, large)
	source, err := sender.Bind(link.Buffer{Host: src}, access.RemoteRead, link.Full)
	check(t, err)
	descriptor, route := source.Describe(nil)
	source.Finish(0)
	source.Release()
	rcache.Invalidate(rcache.RangeOf(src))
	o := link.Offer{Len: len(src), Path: route.Path, Descriptor: descriptor}
	wantError(t, startFetch(t, receiver, o)(), link.ErrPeerLost, "remote access error")
}

// sendRaw sends any bytes as a frame, whatever the credits say.
func (l *queueLink) sendRaw(t *testing.T, frame []byte) {
	eventually(t, func() bool { l.progress(); return l.out.room() > 1 })
	buffer, err := l.adapter.frames.Alloc(len(frame))
	check(t, err)
	copy(buffer.Bytes(), frame)
	w := &l.out.work[0]
	*w = ibv.Work{Op: ibv.Send, Flags: ibv.Signalled, Count: 1, Local: [ibv.MaxPieces]ibv.Local{localOf(buffer, buffer.Bytes())}}
	l.out.number(w)
	l.out.buffers[l.out.posted%uint64(l.out.size)] = buffer
	l.check(l.out.Post(l.out.work[:]))
}

func TestFramesThatBreakTheRules(t *testing.T) {
	data, end := encodeFrame(frameHeader{typ: dataFrame}, nil), encodeFrame(frameHeader{typ: endFrame}, nil)
	for want, c := range map[string]struct {
		frame []byte
		times int
	}{
		"a frame of 3 bytes":    {data[:3], 1},
		"a frame of 8209 bytes": {make([]byte, headerSize+maxPayload+1), 1},
		"unknown type":          {make([]byte, headerSize), 1},
		"without a credit":      {data, sizesFor(rdma.Port{}).depth + 1},
		"more credits":          {encodeFrame(frameHeader{typ: dataFrame, credits: 1}, nil), 1},
		"only 0 credits":        {encodeFrame(frameHeader{typ: creditFrame}, nil), 1},
		"after its last":        {end, 2},
		"":                      {make([]byte, slotSize+1), 1}, // the device refuses it, in its own words
	} {
		t.Run(want, func(t *testing.T) {
			liar, victim := bareLinks(t)
			for range c.times {
				liar.sendRaw(t, c.frame)
			}
			eventually(t, func() bool { victim.progress(); return victim.err != nil })
			if wantError(t, victim.err, nil, want); !link.Fatal(victim.err) || victim.Sleep() == nil {
				t.Errorf("the link lives on after %v", victim.err)
			}
		})
	}
}

func TestBadPeerEndsOnlyItsOwnConnection(t *testing.T) {
	l := listen(t, loopback, Config{})
	from, to := dial(t, l, Config{})
	connect := func() net.Conn {
		socket, err := net.Dial("tcp", l.Addr().String())
		check(t, err)
		t.Cleanup(func() { _ = socket.Close() })
		return socket
	}
	connect() // it stalls in the handshake, and holds up nobody

	cfg, err := Config{}.checked()
	check(t, err)
	for want, misbehave := range map[error]func(net.Conn){
		transport.ErrProtocol: func(socket net.Conn) { _, _ = socket.Write([]byte("noise")) },
		transport.ErrPeerLost: func(socket net.Conn) { _ = socket.Close() },
	} {
		socket := connect()
		dialled := func(context.Context) (net.Conn, error) { return socket, nil }
		bad, err := handshake.Dial(t.Context(), dialled, engine.Config{}, cfg.setup)
		check(t, err)
		victim := accept(t, l)
		misbehave(socket)
		_, err = victim.Recv(t.Context(), 1, nil)
		wantError(t, err, want, "")
		check(t, bad.Close())
		works(t, from, to)
	}
}

func TestHandshakeHasADeadline(t *testing.T) {
	verbstest.Need(t)
	silent, err := net.Listen("tcp", loopback)
	check(t, err)
	defer silent.Close()
	_, err = Dial(t.Context(), silent.Addr().String(), Config{Config: transport.Config{HandshakeTimeout: 50 * time.Millisecond}})
	wantError(t, err, context.DeadlineExceeded, "HandshakeTimeout")
}
