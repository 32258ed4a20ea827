package transporttest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pinpool/pinpool/transport"
)

var (
	soakTime = flag.Duration("soak", time.Second, "how long each soak test runs")
	soakSeed = flag.Int("soak.seed", 1, "what the soak test's choices follow from")
)

// peersAtOnce is how many children the soak test keeps running.
const peersAtOnce = 3

// Soak exchanges checked messages, lists and windows with several children at once,
// cancels and remaps at random, and stops and kills the children. One of them lives
// throughout. The flags -soak and -soak.seed set its length and its choices.
func (tr *Transport) Soak(t *testing.T) {
	var total tally
	tr.Fixture(t).LeavesNothing(func(f *Fixture) {
		end := time.Now().Add(*soakTime)
		var slots sync.WaitGroup
		slots.Go(func() { f.Sub("survivor", func(f *Fixture) { f.live(*soakSeed, *soakTime, false, &total) }) })
		for slot := 1; slot < peersAtOnce; slot++ {
			slots.Go(func() {
				random := rand.New(rand.NewPCG(uint64(*soakSeed), uint64(slot)))
				for n := slot; (n == slot || time.Now().Before(end)) && !f.Failed(); n++ {
					seed, span := random.IntN(1<<30), time.Duration(20+random.IntN(300))*time.Millisecond
					f.Sub(fmt.Sprint("peer-", seed), func(f *Fixture) { f.live(seed, span, n%2 == 0, &total) })
				}
			})
		}
		slots.Wait()
	})
	t.Logf("seed %d: received %d messages and %d MiB; %d windows, %d cancelled, %d stops, %d kills", *soakSeed,
		total.messages.Load(), total.bytes.Load()>>20, total.windows.Load(), total.cancelled.Load(), total.stops.Load(), total.kills.Load())
	if total.messages.Load() == 0 || total.kills.Load() == 0 {
		t.Error("the test has exercised nothing")
	}
}

// tally counts what one process has been through.
type tally struct{ messages, bytes, windows, cancelled, stops, kills atomic.Int64 }

var soakPeer = NewClient("soak", func(a *Actor, c *transport.Conn) error {
	x := exchange{conn: c, store: a.Store, seed: a.Seed, side: 1, tally: new(tally)}
	return errors.Join(x.run(a.Ctx), a.close())
})

// live takes one child from its start to its end.
func (f *Fixture) live(seed int, span time.Duration, kill bool, total *tally) {
	child, c := f.Connect(soakPeer, Script{Seed: seed})
	ctx, cancel := context.WithTimeout(context.Background(), span+Patience)
	defer cancel()
	x := exchange{conn: c, store: f.Store, seed: seed, tally: total}
	result := f.Go(func() error { return x.run(ctx) })

	random := rand.New(rand.NewPCG(uint64(seed), 0))
	pause := func(most int) { time.Sleep(time.Duration(random.IntN(most)) * time.Millisecond) }
	for end := time.Now().Add(span); time.Now().Before(end) && !x.enough.Load(); pause(100) {
		child.Stop()
		total.stops.Add(1)
		pause(10)
		child.Resume()
	}
	if kill {
		child.Kill()
		total.kills.Add(1)
		f.Is("the exchange with a killed peer", result(), transport.ErrPeerLost)
		return
	}
	x.enough.Store(true)
	if err := result(); err != nil {
		f.Error(err)
	}
	child.Succeeds()
}
