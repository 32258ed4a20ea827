package transporttest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/pinpool/pinpool/transport"
)

// Faults checks what happens when the process at the other end dies, stalls or outruns this one.
func (tr *Transport) Faults(t *testing.T) {
	tr.run(t, []test{
		{"CrashIsNotEOF", crashIsNotEOF},
		{"KillAndRestart", func(f *Fixture) { f.LeavesNothing(killAndRestart) }},
		{"KillOneOfThree", killOneOfThree},
		{"CancelUnderStalledReceiver", cancelUnderStalledReceiver},
		{"StalledPeerHoldsNothingUp", stalledPeerHoldsNothingUp},
		{"SenderOutrunsReceiver", senderOutrunsReceiver},
		{"SenderTruncates", senderTruncates},
		{"StoppedOwner", stoppedOwner},
		{"RevokeUnderStoppedPeer", revokeUnderStoppedPeer},
		{"ViewOutlivesSender", viewOutlivesSender},
	})
}

// promptly fails the test if more than a second has passed, or ten under -short.
func (f *Fixture) promptly(what string, since time.Time) {
	f.Helper()
	limit := time.Second
	if testing.Short() {
		limit *= 10
	}
	if took := time.Since(since); took > limit {
		f.Errorf("%s took %v", what, took)
	}
}

// spin waits for a time that is too short to sleep.
func spin(d time.Duration) {
	for start := time.Now(); time.Since(start) < d; {
		runtime.Gosched()
	}
}

// sendAndStay has a small and a large message under way, and takes none.
var sendAndStay = NewClient("send and stay", func(a *Actor, c *transport.Conn) error {
	_, err := c.StartSend(2, transport.Bytes(Pattern(Large, 2)))
	if err = errors.Join(err, c.Send(a.Ctx, 1, Pattern(Small, 1)), c.Send(a.Ctx, 3, nil)); err == nil {
		a.AwaitCue()
	}
	return err
})

func crashIsNotEOF(f *Fixture) {
	child, c := f.Connect(sendAndStay, Script{})
	f.Expect(c, 3, 0, 0)
	send, others := f.blockedCalls(c, 10)
	time.Sleep(Moment)
	child.Kill()
	killed := time.Now()
	for _, result := range append(others, send) {
		if err := result(); !errors.Is(err, transport.ErrPeerLost) || errors.Is(err, io.EOF) {
			f.Errorf("a waiting call ends with %v", err)
		}
	}
	f.promptly("noticing the crash", killed)
	f.Expect(c, 1, Small, 1)
	f.Is("receiving what stayed with the peer", Expect(f.Ctx, c, 2, Large, 2), transport.ErrPeerLost)
	f.Is("Send", c.Send(f.Ctx, 1, nil), transport.ErrPeerLost)
	f.Must(c.Close())
}

var echoServer = NewRole("echo server", func(a *Actor) error {
	l, err := a.Transport.Listen(a.Address, patient(transport.Config{}))
	if err != nil {
		return err
	}
	a.Say(l.Addr())
	c, err := l.Accept(a.Ctx)
	if err != nil {
		return err
	}
	buf, err := a.Alloc(a.Kind, Large, 0)
	if err == nil {
		echo(a, c, buf.Bytes)
	}
	return err
})

func killAndRestart(f *Fixture) {
	address, random := f.Transport.Address(f.T), rand.New(rand.NewPCG(1, 1))
	src := f.Buffer(Pool, Large, 0).Bytes
	for round := range scaled(100) {
		f.renew()
		server := f.Start(echoServer, Script{Address: address, Kind: []Kind{Heap, Memfd}[round%2]})
		if round%10 == 9 { // while it starts, or takes over the address
			spin(time.Duration(random.IntN(4000)) * time.Microsecond)
			server.Kill()
			continue
		}
		address = server.Hear()
		connected := make(chan struct{})
		client := f.Go(func() error { return f.chatUntilLost(address, src, connected) })
		if round%3 != 0 { // the other rounds may hit the handshake
			<-connected
		}
		spin(time.Duration(random.IntN(1000)) * time.Microsecond)
		server.Kill()
		if err := client(); err != nil && (round%3 != 0 || !errors.Is(err, errNotConnected)) {
			f.Fatalf("round %d: %v", round, err)
		}
	}
}

var errNotConnected = errors.New("no connection was made")

func (f *Fixture) chatUntilLost(address string, src []byte, connected chan<- struct{}) error {
	c, err := f.Transport.Dial(f.Ctx, address, patient(transport.Config{}))
	close(connected)
	if err != nil {
		return errors.Join(errNotConnected, err)
	}
	defer c.Close()
	for n := 0; err == nil; n++ {
		if err = c.Send(f.Ctx, 1, Fill(src[:mixedSize(n)], n)); err == nil {
			err = Expect(f.Ctx, c, 1, mixedSize(n), n)
		}
	}
	if errors.Is(err, transport.ErrPeerLost) {
		return nil
	}
	return err
}

func killOneOfThree(f *Fixture) {
	const size = 4 * Large
	l := f.Listen(transport.Config{})
	connect := func() (*Child, *transport.Conn) {
		return f.Start(Echo, Script{Address: l.Addr().String(), Kind: Heap, Size: size}), f.Accept(l)
	}
	victim, doomed := connect()
	_, second := connect()
	_, third := connect()
	src := f.Buffer(Pool, size, 1).Bytes // one buffer serves all three
	chat := func(ctx context.Context, c *transport.Conn) func() error {
		return f.Go(func() (err error) {
			for err == nil && ctx.Err() == nil {
				if err = c.Send(f.Ctx, 1, src); err == nil {
					err = Expect(f.Ctx, c, 1, size, 1)
				}
			}
			return err
		})
	}
	ctx, enough := context.WithCancel(f.Ctx)
	defer enough()
	f.RoundTrip(doomed, size, 1)
	lost, others := chat(ctx, doomed), []func() error{chat(ctx, second), chat(ctx, third)}
	posted := f.StartRecv(doomed, 2, nil)
	time.Sleep(Moment)

	victim.Kill()
	killed := time.Now()
	f.Is("the victim's traffic", lost(), transport.ErrPeerLost)
	f.Fails(posted, transport.ErrPeerLost)
	f.promptly("failing the victim's requests", killed)

	_, fresh := connect()
	enough()
	f.Must(errors.Join(others[0](), others[1]()))
	for _, c := range []*transport.Conn{second, third, fresh} {
		f.RoundTrip(c, size, 2)
	}
}

// checkOriginal accepts only the pattern 1, and says when it has had a message with tag 2.
var checkOriginal = NewClient("check original", func(a *Actor, c *transport.Conn) error {
	got := make([]byte, a.Size)
	for {
		r, err := c.StartRecv(1, transport.Bytes(got))
		if err != nil {
			return err
		}
		a.Say("posted")
		if _, err := c.Recv(a.Ctx, 2, nil); err != nil {
			return nil //nolint:nilerr // the test is over
		}
		r.Cancel()
		if _, err = r.Wait(a.Ctx); err == nil {
			err = Verify(got, a.Size, 1)
		}
		if !givenUp(err) {
			return err
		}
		r.Free()
	}
})

// cancelUnderStalledReceiver stops the receiver before, during and after its copy.
func cancelUnderStalledReceiver(f *Fixture) {
	const size = 4 << 20
	for _, kind := range []Kind{Anonymous, Pool} {
		child, c := f.Connect(checkOriginal, Script{Size: size})
		src := f.Buffer(kind, size, 1).Bytes
		child.Says("posted")
		for round := range scaled(25) {
			f.renew()
			if round == 0 {
				child.Stop()
			}
			send := f.StartSend(c, 1, Fill(src, 1))
			if round > 0 {
				spin(time.Duration(round*round) * time.Microsecond)
				child.Stop()
			}
			send.Free()
			Fill(src, 2)
			child.Resume()
			f.Must(c.Send(f.Ctx, 2, nil))
			child.Says("posted")
		}
	}
}

func stalledPeerHoldsNothingUp(f *Fixture) {
	l := f.Listen(transport.Config{CloseTimeout: Moment})
	child, c := f.Start(sendAndStay, Script{Address: l.Addr().String()}), f.Accept(l)
	f.Expect(c, 3, 0, 0)
	child.Stop()

	// An invited peer does hold up a receive, which is the price of pushing.
	if !f.Transport.Push {
		if err := Expect(f.Briefly(), c, 2, Large, 2); err != nil {
			f.Is("Recv", err, context.DeadlineExceeded)
		}
	}
	f.Is("a large Send", c.Send(f.Briefly(), 1, Pattern(Large, 1)), context.DeadlineExceeded)
	var err error
	for err == nil {
		err = c.Send(f.Briefly(), 1, Pattern(c.EagerLimit(), 1))
	}
	f.Is("a Send that finds no room", err, context.DeadlineExceeded)

	closing := time.Now()
	if err := f.Go(c.Close)(); err != nil {
		f.Is("Close", err, os.ErrDeadlineExceeded)
	}
	f.promptly("Close", closing)
}

// sendMany says when it first has to wait, and when it has sent Script.Seed messages.
var sendMany = NewClient("send many", func(a *Actor, c *transport.Conn) error {
	buf, waited := make([]byte, c.EagerLimit()), false
	for n := range a.Seed {
		r, err := c.StartSend(1, transport.Bytes(Fill(buf, n)))
		if err != nil {
			return err
		}
		ctx, cancel := context.WithTimeout(a.Ctx, 4*Moment)
		if _, err := r.Wait(ctx); err != nil && !waited {
			a.Say("waiting")
			waited = true
		}
		cancel()
		if _, err := r.Wait(a.Ctx); err != nil {
			return err
		}
		r.Free()
	}
	a.Say("done")
	return nil
})

func senderOutrunsReceiver(f *Fixture) {
	const limit = 1 << 20
	probe, _ := f.Pair()
	size := probe.EagerLimit()
	count := scaled(40) * limit / size
	l := f.Listen(transport.Config{MaxUnexpectedBytes: limit})
	child, c := f.Start(sendMany, Script{Address: l.Addr().String(), Seed: count}), f.Accept(l)
	before := LiveHeap()
	child.Says("waiting")
	time.Sleep(Moment)
	if grown := LiveHeap() - before; grown > 3*limit {
		f.Errorf("the heap has grown by %d bytes under a limit of %d", grown, limit)
	}
	for n := range count {
		f.Expect(c, 1, size, n)
	}
	child.Says("done")
	child.Succeeds()
}

// truncateWhileSending cuts its file to half: first between announcing a message
// and its receive, and then after longer and longer delays.
var truncateWhileSending = NewClient("truncate while sending", func(a *Actor, c *transport.Conn) error {
	for round := range a.Seed {
		src, err := a.Alloc(a.Kind, a.Size, round)
		if err != nil {
			return err
		}
		r, err := c.StartSend(1, transport.Bytes(src.Bytes))
		if err != nil {
			return err
		}
		spin(time.Duration(round*round) * 10 * time.Microsecond)
		if err := os.Truncate(src.Path, int64(a.Size/2)); err != nil {
			return err
		}
		a.Say("truncated")
		if _, err := r.Wait(a.Ctx); err != nil && !errors.Is(err, transport.ErrFault) {
			return fmt.Errorf("round %d: %w", round, err)
		}
		r.Free()
		src.Free()
	}
	return c.Send(a.Ctx, 2, Pattern(Large, 1))
})

func senderTruncates(f *Fixture) {
	if f.Transport.Unpinned {
		f.Skip("it needs pages that are really pinned")
	}
	const size = 4 << 20
	rounds := scaled(10)
	child, c := f.Connect(truncateWhileSending, Script{Kind: ShmReadOnly, Size: size, Seed: rounds})
	child.Says("truncated")
	for round := range rounds {
		// A message can still arrive whole, if it was quick or its pages were pinned.
		err := Expect(f.Ctx, c, 1, size, round)
		if err != nil || round == 0 && f.Transport.Path(ShmReadOnly)&transport.PathRDMARead == 0 {
			f.Is("Recv", err, transport.ErrWithdrawn)
		}
	}
	f.Expect(c, 2, Large, 1)
	child.Succeeds()
}
