package transporttest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/transport"
)

var revokeRounds = flag.Int("revoke.rounds", 0, "how many windows each test of revoking makes, if not its own number")

var leaseHolder = NewClient("lessee", func(a *Actor, c *transport.Conn) error {
	b, err := a.Alloc(a.Kind, largestLease, 0)
	if err != nil {
		return err
	}
	return (&lessee{conn: c, random: rand.New(rand.NewPCG(uint64(a.Seed), 1)), memory: b.Bytes}).run(a.Ctx)
})

// Revoking revokes and overwrites windows at random moments, while a child reads and writes them,
// is stopped again and again, and is killed. The flag -revoke.rounds overrides the number of windows.
func (tr *Transport) Revoking(t *testing.T, rounds int) {
	if rounds = scaled(rounds); *revokeRounds > 0 {
		rounds = *revokeRounds
	}
	children := max(4, rounds/20_000)
	var total outcomes
	stops := 0
	for n := range children {
		kind := []Kind{Pool, Anonymous}[n%2]
		tr.Fixture(t).Sub(string(kind), func(f *Fixture) {
			child, c := f.Connect(leaseHolder, Script{Kind: kind, Seed: n})
			l := lessor{conn: c, random: rand.New(rand.NewPCG(uint64(n), 2)), memory: f.Buffer(kind, 2*largestLease, 0).Bytes}
			stops += f.leaseUntilKilled(&l, child, rounds/children)
			total = outcomes{
				total.Read + l.outcomes.Read, total.Written + l.outcomes.Written,
				total.ReadsRevoked + l.outcomes.ReadsRevoked, total.WritesRevoked + l.outcomes.WritesRevoked,
			}
		})
	}
	t.Logf("%d rounds, %d stops and %d kills: %+v", rounds, stops, children, total)
	if total.Read == 0 || total.Written == 0 || total.ReadsRevoked == 0 || total.WritesRevoked == 0 {
		t.Error("some outcome has never come about")
	}
}

func (f *Fixture) leaseUntilKilled(l *lessor, child *Child, rounds int) (stops int) {
	var enough atomic.Bool
	result := f.Go(func() error {
		defer enough.Store(true)
		return l.run(f.Ctx, func() bool {
			enough.Store(l.rounds >= rounds)
			return true
		})
	})
	for ; !enough.Load(); stops++ {
		child.Stop()
		child.Resume()
		time.Sleep(time.Duration(stops%5) * time.Millisecond)
	}
	child.Kill()
	f.Is("leasing to a killed peer", result(), transport.ErrPeerLost)
	return stops
}

// exposeAndStay says the id of a window for reading.
var exposeAndStay = NewClient("expose and stay", func(a *Actor, c *transport.Conn) error {
	b, err := a.Alloc(a.Kind, Large, 1)
	if err != nil {
		return err
	}
	w, err := c.Expose(transport.Bytes(b.Bytes), access.RemoteRead)
	if err == nil {
		a.Say(w.ID())
		_, err = c.Recv(a.Ctx, 1, nil)
	}
	return err
})

func stoppedOwner(f *Fixture) {
	for _, kind := range []Kind{Anonymous, Pool} {
		child, c := f.Connect(exposeAndStay, Script{Kind: kind})
		var id transport.WindowID
		_, err := fmt.Sscan(child.Hear(), &id)
		f.Must(err)
		got := make([]byte, Large)
		child.Stop()
		for range 40 { // enough for each way to be tried
			clear(got)
			read := f.request(c.StartRead(id, nil, transport.Bytes(got)))
			if f.Transport.Path(kind) == transport.PathPipelined {
				f.StaysActive(read)
				read.Cancel()
				f.Fails(read, transport.ErrCanceled)
				break
			}
			f.Wait(read)
			f.Must(Verify(got, Large, 1))
		}
		child.Resume()
		f.Uses(c.StartRead, id, nil, transport.Bytes(got))
		f.Must(errors.Join(Verify(got, Large, 1), c.Send(f.Ctx, 1, nil)))
		child.Succeeds()
	}
}

func revokeUnderStoppedPeer(f *Fixture) {
	l := f.Listen(transport.Config{CloseTimeout: 20 * Moment})
	child, c := f.Start(sendAndStay, Script{Address: l.Addr().String()}), f.Accept(l)
	f.Expect(c, 3, 0, 0)
	memory := transport.Bytes(f.Buffer(Pool, Large, 1).Bytes)
	readable, writable := f.Expose(c, memory, access.RemoteRead), f.Expose(c, memory, access.RemoteWrite)
	child.Stop()
	readable.Revoke()

	revoked, done := context.WithCancel(f.Ctx)
	result := f.Go(func() error { writable.Revoke(); done(); return c.Err() })
	switch {
	case !f.Transport.Push:
		f.Must(result())
	case !f.Transport.SameMachine:
		f.Is("a connection whose peer was cut off", result(), transport.ErrPeerLost)
	default:
		if time.Sleep(Moment); revoked.Err() != nil {
			f.Error("Revoke returns while the peer could still write")
		}
		child.Kill()
		f.Is("a connection whose peer was killed", result(), transport.ErrPeerLost)
	}
}
