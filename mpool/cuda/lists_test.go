package cuda_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/mpool/cuda"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/tcp"
)

func tcpPair(t *testing.T) (dialed, accepted *transport.Conn) {
	l := must(tcp.Listen("127.0.0.1:0", tcp.Config{}))
	defer l.Close()
	dialed, accepted = must(tcp.Dial(t.Context(), l.Addr().String(), tcp.Config{})), must(l.Accept(t.Context()))
	t.Cleanup(func() { _, _ = dialed.Close(), accepted.Close() })
	return dialed, accepted
}

// eachLink runs a test on a link with a direct path, and on one without.
func eachLink(t *testing.T, test func(t *testing.T, a, b *transport.Conn)) {
	t.Cleanup(func() { awaitBackground(t) })
	for name, pair := range map[string]func(*testing.T) (a, b *transport.Conn){"shm": connPair, "tcp": tcpPair} {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t)
			test(t, a, b)
		})
	}
}

// A modelled is a Buf with the bytes that it should stand for.
type modelled struct {
	transport.Buf
	want []byte
}

// compose makes one more out of some, which it may use several times.
func compose(r *rand.Rand, all []modelled) (m modelled) {
	switch base := all[r.IntN(len(all))]; r.IntN(3) {
	case 0:
		offset := r.IntN(len(base.want) + 1)
		length := r.IntN(len(base.want) - offset + 1)
		m = modelled{base.Slice(offset, length), base.want[offset:][:length]}
	case 1:
		count := 1 + r.IntN(9)
		stride := len(base.want) / count
		length := r.IntN(stride + 1)
		m.Buf = transport.Strided(base.Buf, count, length, stride)
		for i := range count {
			m.want = append(m.want, base.want[i*stride:][:length]...)
		}
	default:
		var parts []transport.Buf
		for range 1 + r.IntN(5) {
			part := all[len(all)-1-r.IntN(min(len(all), 6))]
			parts, m.want = append(parts, part.Buf), append(m.want, part.want...)
		}
		m.Buf = transport.List(parts)
	}
	return m
}

func TestRandomCompositions(t *testing.T) {
	a := newAllocators(t)
	var roots []modelled
	for i, in := range []place{inGPUPool, inVirtual, inGPUPool, inVirtual, inStreamOrdered} {
		roots = append(roots, modelled{a.forTest(t, in, cut{}, 3000, 300+i).Buf, pattern(300+i, 3000)})
	}
	into := alloc(t, newPool(t, cuda.PoolConfig{}), 16*mib)
	eachLink(t, func(t *testing.T, from, to *transport.Conn) {
		for seed := range uint64(300) {
			r, all := rand.New(rand.NewPCG(seed, 1)), append([]modelled(nil), roots[:4+seed%2]...)
			for range 10 {
				all = append(all, compose(r, all))
			}
			m := all[len(all)-1]
			send := must(from.StartSend(dataTag, m.Buf))
			got := make([]byte, must(receiveOne(to, transport.Device(into))).Len)
			if send.Free(); into.CopyTo(got) != nil || !bytes.Equal(got, m.want) {
				t.Fatalf("seed %d gives the wrong bytes", seed)
			}
		}
	})
}

func TestStridedBesideItsSlice(t *testing.T) {
	t.Cleanup(func() { awaitBackground(t) })
	from, to := connPair(t)
	m := alloc(t, newPool(t, cuda.PoolConfig{}), 16)
	check(t, m.CopyFrom([]byte("ab..cd..ef..gh..")))
	s := transport.Strided(transport.Device(m), 4, 2, 4)
	for want, parts := range map[string][]transport.Buf{"abcdefghabcd": {s, s.Slice(0, 4)}, "abcdabcdefgh": {s.Slice(0, 4), s}} {
		send, got := must(from.StartSend(dataTag, transport.List(parts))), make([]byte, 64)
		if got = got[:must(to.Recv(patience(t), dataTag, got))]; string(got) != want {
			t.Errorf("got %q, want %q", got, want)
		}
		send.Free()
	}
}

func TestListTakesMemoryOfEveryType(t *testing.T) {
	type tensor struct {
		rank int
		cuda.Memory
	}
	t.Cleanup(func() { awaitBackground(t) })
	from, to := connPair(t)
	pool := newPool(t, cuda.PoolConfig{})
	var b [6]cuda.Buffer
	for i := range b {
		b[i] = alloc(t, pool, 2)
		fill(b[i].Memory, 'a'+i)
	}
	var parts []transport.Buf
	for _, m := range []transport.DeviceMemory{b[0], b[1].Memory, &b[2].Memory, b[3], &b[4], tensor{1, b[5].Memory}} {
		parts = append(parts, transport.Device(m))
	}
	send, got := must(from.StartSend(dataTag, transport.List(parts))), make([]byte, 64)
	if got = got[:must(to.Recv(patience(t), dataTag, got))]; string(got) != "aabbccddeeff" {
		t.Errorf("got %q", got)
	}
	send.Free()

	b[3].Free()
	_, err := from.StartSend(dataTag, transport.List(parts))
	if wantError(t, err, transport.ErrStale); !strings.Contains(err.Error(), "part 3") {
		t.Errorf("the error is %q", err)
	}
}

func TestSliceOfAListSharesOnlyWhatItReaches(t *testing.T) {
	p := startPeer(t, peerConfig{})
	first, _ := foreign(t, cudrv.Plain, page)
	second, _ := foreign(t, cudrv.Plain, page)
	list := transport.List([]transport.Buf{transport.Device(first), transport.Strided(transport.Device(fill(second, 1)), 4, kib, 2*kib)})
	p.tell(command{Action: receive, Size: 4 * kib, Seed: 1})
	rig.Take()
	p.wait(p.conn.StartSend(dataTag, list.Slice(page, 4*kib)))
	if p.reply(); rig.Take()["ExportIPC"] != 1 {
		t.Error("the peer was given an allocation that no piece lies in")
	}
}

func TestBlocksThatAreWrappedOneByOneShareTheirChecks(t *testing.T) {
	const blocks, size = 500, 256
	p := startPeer(t, peerConfig{})
	for _, kind := range []cudrv.Kind{cudrv.Plain, cudrv.Virtual, cudrv.StreamOrdered} {
		m, _ := foreign(t, kind, 2*blocks*size)
		var parts []transport.Buf
		for i := range blocks {
			parts = append(parts, transport.Device(must(cuda.Wrap(m.Ptr()+cuda.Ptr(2*size*i), size))))
		}
		fill(m, 1)
		p.tell(command{Action: receive, Size: blocks * size, Seed: 1})
		rig.Take()
		p.wait(p.conn.StartSend(dataTag, transport.List(parts)))
		if calls := rig.Take(); p.reply().Path != ipc || calls["Pointer"] > 10 {
			t.Errorf("%v memory made the driver calls %v", m.Kind(), calls)
		}
	}
}

func TestShortPiecesOfAPoolGoDirectlyIfFramesAreForbidden(t *testing.T) {
	t.Cleanup(func() { awaitBackground(t) })
	a := newAllocators(t)
	from, to := forbiddingPair(t, staged|transport.PathPipelined, 0)
	const size = 1000 * 128
	for _, in := range [][2]place{{inGPUPool, inHostPool}, {inHostPool, inGPUPool}} {
		src, dst := a.forTest(t, in[0], cut{Blocks: 1000, Strided: true}, size, 300), a.forTest(t, in[1], cut{Blocks: 1000, Strided: true}, size, 1)
		defer must(from.StartSend(dataTag, src.Buf)).Free()
		_, err := receiveOne(to, dst.Buf)
		check(t, errors.Join(err, dst.holds(300)))
	}
}

func TestListsAndWindowsOverTCP(t *testing.T) {
	t.Cleanup(func() { awaitBackground(t) })
	a := newAllocators(t)
	owner, user := tcpPair(t)
	eachPair(t, []place{inVirtual, onHeap}, func(t *testing.T, ours, theirs place, cuts [2]cut) {
		const size = 97 * 7001
		b, other := a.forTest(t, ours, cuts[0], size, 300), a.forTest(t, theirs, cuts[1], size, 7)
		defer must(owner.StartSend(dataTag, b.Buf)).Free()
		if status := must(receiveOne(user, other.Buf)); status.Path != staged || other.holds(300) != nil {
			t.Errorf("the message's bytes differ, or its status is wrong: %+v", status)
		}
		w := must(owner.Expose(b.whole(), access.RemoteRead|access.RemoteWrite))
		defer w.Revoke()
		other.fill(301)
		check(t, errors.Join(resultOf(user.StartWrite(w.ID(), cuts[0].extents(size), other.Buf)), b.holds(301)))
		b.fill(302)
		check(t, errors.Join(resultOf(user.StartRead(w.ID(), cuts[0].extents(size), other.Buf)), other.holds(302)))
	})
}
