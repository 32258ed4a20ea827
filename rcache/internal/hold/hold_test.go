package hold

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/testenv"
)

// The owner must never find idle an object that a user goes on to use.
func TestOwnerAndUserNeverBothWin(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	type resource struct {
		Object
		destroyed atomic.Bool
	}
	var (
		table   Table
		current atomic.Pointer[resource]
		done    atomic.Bool
		wg      sync.WaitGroup
	)
	table.Init()
	current.Store(new(resource))
	wg.Go(func() {
		far := make([]byte, 16<<20)
		for i := 0; !done.Load(); i += 4160 {
			r := current.Load()
			far[i%len(far)] = 1 // a cache miss, behind which the store to the slot has to wait
			if ticket, ok := table.Take(&r.Object, nil); ok {
				for range 50 {
					if r.destroyed.Load() {
						t.Error("destroyed while held")
						return
					}
				}
				ticket.DropSlot()
			}
		}
	})
	for start := time.Now(); time.Since(start) < time.Second || table.Takes() == 0; {
		r := new(resource)
		r.state.Store(open | used | slotted)
		current.Store(r)
		for range time.Since(start) % 8 { // lets the user come a varying way
			table.Takes()
		}
		if r.Close() {
			Barrier()
		}
		r.destroyed.Store(!table.Held(&r.Object))
	}
	done.Store(true)
	wg.Wait()
}

func TestWithoutMembarrier(t *testing.T) {
	if !testenv.Rerun(t, testenv.Confinement{Deny: []uintptr{unix.SYS_MEMBARRIER}}) {
		TestOwnerAndUserNeverBothWin(t)
		if plain.Load() {
			t.Error("stores are plain, though no barrier can follow them")
		}
	}
}

func TestProcessorsWithoutAStripe(t *testing.T) {
	var table Table
	o := new(Object)
	o.Open()
	ticket, ok := table.Take(o, nil)
	if !ok || !table.Held(o) || table.Takes() != 1 {
		t.Fatalf("taken %v, held %v, %d takes", ok, table.Held(o), table.Takes())
	}
	if ticket.DropSlot() || !ticket.DropSpare(o) || ticket.DropSpare(o) || table.Held(o) {
		t.Error("the hold did not end exactly once")
	}
}
