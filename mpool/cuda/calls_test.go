package cuda_test

import (
	"testing"
	"time"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool/cuda"
	"github.com/pinpool/pinpool/transport"
)

func onlyCalls(t *testing.T, calls map[string]int, allowed ...string) {
	t.Helper()
	for _, name := range append(allowed, "BufferIDs", "Unmap", "Unreserve") { // of the package's timers
		delete(calls, name)
	}
	if len(calls) != 0 {
		t.Errorf("made the driver calls %v, beside %v", calls, allowed)
	}
}

func TestPersistentRequestsOnlyCopy(t *testing.T) {
	const rounds = 50
	m, _ := foreign(t, cudrv.Plain, 64*kib)
	for name, c := range map[string]struct {
		peerConfig
		theirs action
		copies int
	}{
		"send":  {peerConfig{}, receive, 0},
		"fetch": {peerConfig{}, send, rounds + 1},
		"push":  {peerConfig{theirs: push}, receive, rounds + 1},
	} {
		t.Run(name, func(t *testing.T) {
			p := startPeer(t, c.peerConfig)
			newRequest := p.conn.NewSend
			if c.theirs == send {
				newRequest = p.conn.NewRecv
			}
			r := must(newRequest(dataTag, transport.Device(fill(m, 300))))
			defer r.Free()
			p.tell(command{Action: c.theirs, Size: m.Len(), Seed: 300, More: rounds + 1})
			round := func() {
				check(t, r.Start())
				must(r.Wait(p.ctx))
			}
			round()
			rig.Take()
			allocs, calls := testing.AllocsPerRun(rounds, round), rig.Take()
			if p.reply(); allocs != 0 && !testenv.Race || calls["Copy"] != c.copies || calls["Record"] != c.copies {
				t.Errorf("%v allocations a message, and the driver calls %v", allocs, calls)
			}
			onlyCalls(t, calls, "Copy", "Record", "Query", "Await")
		})
	}
}

func TestWindowSharesEvents(t *testing.T) {
	const window = 64
	ctx, pool := t.Context(), newPool(t, cuda.PoolConfig{})
	out, in := fill(alloc(t, pool, window*64*kib).Memory, 300), alloc(t, pool, window*64*kib)
	sender, receiver := connPair(t)
	var requests []transport.Request
	for i := range window {
		requests = append(requests, must(sender.StartSend(dataTag, transport.Device(out.Slice(i*64*kib, (i+1)*64*kib)))))
	}
	// Once this has come through, so have all the announcements.
	check(t, sender.Send(ctx, controlTag, nil))
	must(receiver.Recv(ctx, controlTag, nil))
	rig.Take()
	for i := range window {
		requests = append(requests, must(receiver.StartRecv(dataTag, transport.Device(in.Slice(i*64*kib, (i+1)*64*kib)))))
	}
	for _, r := range requests {
		must(r.Wait(ctx))
		r.Free()
	}
	// The connection's timer may poll while the window is still being posted.
	if calls := rig.Take(); calls["Copy"] != window || calls["Record"] > window/8 || calls["Synchronize"] != 0 {
		t.Errorf("a window of %d made the driver calls %v", window, calls)
	}
	check(t, holds(in.Memory, 300))
}

func TestPollingBacksOff(t *testing.T) {
	p, b := startPeer(t, peerConfig{}), alloc(t, newPool(t, cuda.PoolConfig{}), kib)
	p.tell(command{Action: receive, Size: kib, Seed: 1})
	stream := slowFill(t, b.Memory, 1)
	rig.Take()
	start := time.Now()
	r := must(p.conn.StartSend(dataTag, transport.Device(b.After(stream))))
	defer r.Free()
	for done := false; !done; {
		var err error
		_, done, err = r.Test()
		check(t, err)
	}
	if queries, most := rig.Take()["Query"], 4800+int(time.Since(start).Milliseconds()); queries > most {
		t.Errorf("%d queries in %v", queries, time.Since(start))
	}
	p.reply()
}

func TestHostSendsNeverCallDriver(t *testing.T) {
	p := startPeer(t, peerConfig{})
	p.deliver(fill(alloc(t, newPool(t, cuda.PoolConfig{}), kib).Memory, 300), 300, ipc)
	pinned := must(newHostPool(t).Alloc(mib))
	defer pinned.Free()
	rig.Take()
	for _, b := range [][]byte{make([]byte, 8), make([]byte, mib), pinned.Bytes()} {
		p.tell(command{Action: send, In: onHeap, Size: len(b), Seed: 300})
		must(p.conn.Recv(p.ctx, dataTag, b))
		p.reply()
		p.tell(command{Action: receive, Size: len(b), Seed: 300})
		check(t, p.conn.Send(p.ctx, dataTag, b))
		p.reply()
	}
	onlyCalls(t, rig.Take())
}

func TestFreedMemoryIsRefused(t *testing.T) {
	p := startPeer(t, peerConfig{})
	forgotten, _ := foreign(t, cudrv.Plain, mib)
	r := must(p.conn.NewSend(dataTag, transport.Device(forgotten)))
	defer r.Free()
	cuda.Forget(forgotten.Ptr())
	wantError(t, r.Start(), transport.ErrStale)

	freed, free := foreign(t, cudrv.Plain, mib)
	free()
	_, err := p.conn.StartSend(dataTag, transport.Device(freed))
	wantError(t, err, cuda.ErrFreed)
}

func TestDriverFailures(t *testing.T) {
	p, b := startPeer(t, peerConfig{}), alloc(t, newPool(t, cuda.PoolConfig{}), mib)
	for _, method := range []string{"OpenIPC", "Copy"} {
		restore := rig.Fail(method, cudrv.NotPermitted)
		status := p.collect(b.Memory, 300, staged)
		if method == "OpenIPC" {
			rig.Take()
			if p.collect(b.Memory, 301, staged); rig.Take()["OpenIPC"] > 1 {
				t.Error("kept trying a handle that does not open")
			}
		}
		restore()
		wantError(t, status.Fallback, cudrv.NotPermitted)
		eventually(t, "the direct path is back after "+method, func() bool {
			p.tell(command{Action: send, Size: kib, Seed: 302})
			defer p.reply()
			return p.wait(p.conn.StartRecv(dataTag, transport.Device(b))).Path == ipc
		})
	}

	restore := rig.Fail("Query", cudrv.NotPermitted)
	p.collect(b.Memory, 303, ipc)
	restore()

	defer rig.Fail("Upload", cudrv.IllegalAddress)()
	p.tell(command{Action: send, In: onHeap, Size: mib, Seed: 300})
	r := must(p.conn.StartRecv(dataTag, transport.Device(b)))
	defer r.Free()
	_, err := r.Wait(p.ctx)
	if wantError(t, err, cudrv.IllegalAddress); p.rawReply().Err == "" {
		t.Error("the sender was told that the message arrived")
	}
}
