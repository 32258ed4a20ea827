package cuda_test

import (
	"syscall"
	"testing"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/mpool/cuda"
	"github.com/pinpool/pinpool/transport"
)

func TestNoStaleByteAfterFreeAndNewAllocation(t *testing.T) {
	for made, kind := range foreignKinds {
		t.Run(kind.String(), func(t *testing.T) {
			p, seed := startPeer(t, peerConfig{}), 300
			// Equal, larger, two small ones, and one that spans those.
			for _, round := range [][]int{{2}, {2}, {4}, {2, 2}, {4}, {2}} {
				var frees []func()
				for _, size := range round {
					m, free := foreign(t, made, size*mib)
					seed++
					p.deliver(fill(m, seed), seed, ipc)
					frees = append(frees, free)
				}
				for _, free := range frees {
					free()
				}
			}
		})
	}
}

// settledFreeBytes is what the GPU has once both processes have all that they keep, and nothing else.
func settledFreeBytes(t *testing.T, p *peer, size int) int {
	p.ask(command{Action: allocate, Size: kib})
	m, free := foreign(t, cudrv.Plain, size)
	p.deliver(fill(m, 1), 1, ipc)
	cuda.Forget(m.Ptr())
	free()
	return freeBytes()
}

func TestMemoryComesBackWithoutForget(t *testing.T) {
	const size = 32 * mib
	for _, made := range []cudrv.Kind{cudrv.Plain, cudrv.Virtual, cudrv.StreamOrdered} {
		t.Run(foreignKinds[made].String(), func(t *testing.T) {
			p := startPeer(t, peerConfig{})
			before := settledFreeBytes(t, p, size)
			m, free := foreign(t, made, size)
			p.deliver(fill(m, 2), 2, ipc)
			free()
			eventually(t, "the memory is back", func() bool {
				check(t, otherContext().Synchronize(0)) // when the driver's own pool lets go
				return freeBytes() > before-size/2
			})
		})
	}
}

func TestVirtualMemoryIsBackAtOnceWithForget(t *testing.T) {
	const size = 32 * mib
	p := startPeer(t, peerConfig{})
	before := settledFreeBytes(t, p, size)
	for _, first := range []bool{true, false} {
		m, free := foreign(t, cudrv.Virtual, size)
		ptr := m.Ptr()
		if p.deliver(fill(m, 2), 2, ipc); first {
			cuda.Forget(ptr)
		}
		if free(); !first {
			cuda.Forget(ptr)
		}
		if lost := before - freeBytes(); lost >= size/2 {
			t.Errorf("with Forget first %t, %d bytes are still taken", first, lost)
		}
	}
}

func TestPoolKeepsChunksForAStoppedPeer(t *testing.T) {
	p, pool := startPeer(t, peerConfig{}), newPool(t, cuda.PoolConfig{ChunkSize: 2 * mib})
	const chunks = 20
	var buffers []cuda.Buffer
	for range chunks {
		buffers = append(buffers, alloc(t, pool, 2*mib))
		p.deliver(fill(buffers[len(buffers)-1].Slice(0, kib), 300), 300, ipc)
	}
	p.stop()
	for _, b := range buffers {
		b.Free()
	}
	rig.Take()
	must(pool.Trim()) // which would never return if it waited for the peer
	freed := rig.Take()["Free"]
	if check(t, p.cmd.Process.Signal(syscall.SIGCONT)); freed != 0 {
		t.Errorf("%d chunks were freed under the peer's mappings", freed)
	}
	eventually(t, "the chunks are freed", func() bool {
		freed += rig.Take()["Free"]
		return freed == chunks
	})
	if calls := p.ask(command{Action: calls}).Calls; calls["CloseIPC"] != chunks {
		t.Errorf("the peer made the driver calls %v", calls)
	}
}

func TestFreeJustAfterTheFirstSendHasStarted(t *testing.T) {
	p, pool := startPeer(t, peerConfig{}), newPool(t, cuda.PoolConfig{ChunkSize: 2 * mib})
	p.collect(alloc(t, pool, 2*mib).Memory, 300, ipc)
	for range 30 {
		b := alloc(t, pool, 2*mib)
		p.tell(command{Action: receive, Size: kib, Seed: 1})
		r := must(p.conn.StartSend(dataTag, transport.Device(fill(b.Slice(0, kib), 1))))
		r.Free()
		b.Free()
		must(pool.Trim())
		// The peer has got the message, has seen it withdrawn, or still waits.
		check(t, p.conn.Send(p.ctx, dataTag, pattern(1, kib)))
		if got := p.rawReply(); got.Path != transport.PathEager {
			p.ask(command{Action: receive, Size: kib, Seed: 1})
		}
	}
	open := 0
	eventually(t, "the peer has closed what it opened", func() bool {
		calls := p.ask(command{Action: calls}).Calls
		open += calls["OpenIPC"] - calls["CloseIPC"]
		return open == 0
	})
}

func TestOnFreeMayCallForgetAfterALateDiscovery(t *testing.T) {
	m, free := foreign(t, cudrv.Plain, mib)
	id, done := must(m.Export()).Allocation, make(chan struct{})
	defer cuda.OnFree(func(freed cuda.AllocationID) {
		if freed == id {
			cuda.Forget(0)
			close(done)
		}
	})()
	free()
	select {
	case <-done:
	case <-patience(t).Done():
		t.Error("Forget has not returned")
	}
}

func TestDeadPeersMemoryIsLetGo(t *testing.T) {
	b := transport.Device(alloc(t, newPool(t, cuda.PoolConfig{}), mib))
	for in, letGo := range map[place]string{inGPUPool: "CloseIPC", inVirtual: "Unmap", inHostPool: "Unpin"} {
		p := startPeer(t, peerConfig{})
		p.tell(command{Action: send, In: in, Size: mib, Seed: 300, More: 1}) // so that it keeps its buffer
		p.wait(p.conn.StartRecv(dataTag, b))
		r := must(p.conn.StartRecv(dataTag+1, b))
		rig.Take()
		check(t, p.cmd.Process.Kill())
		wantError(t, resultOf(r, nil), transport.ErrPeerLost)
		eventually(t, "it has called "+letGo, func() bool { return rig.Take()[letGo] == 1 })
	}
}

// A GPU has its own queue of copies, which the death of their process does not end by itself.
func TestKilledPusherWritesNoMore(t *testing.T) {
	const size, messages = 64 * mib, 200
	p := startPeer(t, peerConfig{ours: push})
	b := newAllocators(t).forTest(t, inPushPool, cut{}, size, 7)
	p.tell(command{Action: send, Size: size, Seed: 1})
	p.wait(p.conn.StartRecv(dataTag, b.Buf))
	p.reply()

	p.tell(command{Action: echo, Size: size, Sends: true, Rounds: 1, More: messages - 1})
	var receives [messages]transport.Request
	for i := range receives {
		receives[i] = must(p.conn.StartRecv(dataTag, b.Buf))
	}
	if status := p.wait(receives[0], nil); !status.Pushed {
		t.Fatalf("the first message has %+v", status)
	}
	check(t, p.cmd.Process.Kill())
	inTime := 1
	for _, r := range receives[1:] {
		if resultOf(r, nil) == nil {
			inTime++
		}
	}
	for i := 0; i < size; i += mib {
		b.host[i] = 0xee
	}
	t.Logf("%d of %d messages came in time", inTime, messages)
	<-p.ended
	for i := 0; i < size; i += mib {
		if b.host[i] != 0xee {
			t.Fatalf("byte %d was written after its receives had ended", i)
		}
	}
}

// The fake driver faults on a copy whose memory is unmapped under it.
func TestMemoryEndsUnderThePeersCopy(t *testing.T) {
	t.Cleanup(func() { awaitBackground(t) })
	const size = 4 * page
	a := newAllocators(t)
	from, to := connPair(t)
	dst := a.forTest(t, inGPUPool, cut{}, size, 7)
	for round := range 20 {
		src := a.newBuffer([]place{inVirtual, inHostPool}[round%2], cut{Blocks: 9}, size, 300+round)
		base, send := src.device.Ptr(), must(from.StartSend(dataTag, src.Buf))
		recv := must(must(to.Probe(patience(t), dataTag)).StartRecv(dst.Buf))
		send.Free()
		if src.free(); base != 0 {
			cuda.Forget(base)
		} else {
			must(a.host.Trim())
		}
		if err := resultOf(recv, nil); err == nil {
			check(t, dst.holds(300+round))
		} else {
			wantError(t, err, transport.ErrWithdrawn)
		}
	}
}
