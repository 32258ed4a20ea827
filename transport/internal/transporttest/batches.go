package transporttest

import (
	"context"
	"io"
	"strings"

	"github.com/pinpool/pinpool/transport"
)

var batchTests = []test{
	{"StartAllKeepsOrder", startAllKeepsOrder},
	{"StartAllStopsAtARefusal", startAllStopsAtARefusal},
	{"StartAllWakesAParkedPeer", startAllWakesAParkedPeer},
	{"WaitAllOutlastsAFailure", waitAllOutlastsAFailure},
}

// startAllKeepsOrder mixes sizes and connections, with more messages than a link holds.
func startAllKeepsOrder(f *Fixture) {
	a, b := f.Pair()
	sizes := []int{0, 1, 8, 9, 48, 49, 1000, 8, 8, 8, 8, 8, a.EagerLimit() + 1}
	var sends, recvs []transport.Request
	var out, in [][]byte
	for i := range 600 {
		from, to := a, b
		if i%100 > 90 {
			from, to = b, a
		}
		size := sizes[i%len(sizes)]
		out, in = append(out, make([]byte, size)), append(in, make([]byte, size))
		sends = append(sends, f.request(from.NewSend(1, transport.Bytes(out[i]))))
		recvs = append(recvs, f.request(to.NewRecv(1, transport.Bytes(in[i]))))
	}
	all := append(sends, recvs...)
	for round := range 3 {
		for i := range out {
			Fill(out[i], round+i)
		}
		f.Must(transport.StartAll(all))
		f.Must(transport.WaitAll(f.Ctx, all))
		for i := range in {
			f.Must(Verify(in[i], len(in[i]), round+i))
		}
	}
}

func startAllStopsAtARefusal(f *Fixture) {
	a, b := f.Pair()
	before, after := f.request(a.NewSend(1, transport.Bytes(Pattern(8, 1)))), f.request(a.NewSend(1, transport.Buf{}))
	err := transport.StartAll([]transport.Request{before, f.StartRecv(a, 2, nil), after})
	if f.Is("StartAll with an active request", err, transport.ErrActive); !strings.HasPrefix(err.Error(), "request 1: ") {
		f.Errorf("the error does not give the index: %v", err)
	}
	f.Expect(b, 1, 8, 1)
	f.Fails(after, transport.ErrInactive)
	f.Is("StartAll with a zero value", transport.StartAll(make([]transport.Request, 1)), transport.ErrFreed)
	f.Must(transport.StartAll(nil))
	f.Works(a, b)
}

func startAllWakesAParkedPeer(f *Fixture) {
	a, b := f.Pair()
	sends := []transport.Request{f.request(a.NewSend(1, transport.Buf{})), f.request(a.NewSend(2, transport.Bytes(Pattern(8, 1))))}
	received := f.Go(func() error { return Expect(f.Ctx, b, 2, 8, 1) })
	f.GoesIdle()
	f.Must(transport.StartAll(sends))
	f.Must(received())
}

func waitAllOutlastsAFailure(f *Fixture) {
	a, b := f.Pair()
	late := make([]byte, 8)
	recvs := []transport.Request{f.StartRecv(b, 1, make([]byte, 8)), f.StartRecv(b, 1, nil), f.StartRecv(b, 1, late)}
	f.Must(a.Send(f.Ctx, 1, Pattern(8, 1)))
	f.Must(a.Send(f.Ctx, 1, Pattern(8, 2)))
	f.Is("WaitAll with a message missing", transport.WaitAll(f.Briefly(), recvs), context.DeadlineExceeded)
	f.Must(a.Send(f.Ctx, 1, Pattern(8, 3)))
	err := transport.WaitAll(f.Ctx, recvs)
	if f.Is("WaitAll", err, io.ErrShortBuffer); !strings.HasPrefix(err.Error(), "request 1: ") {
		f.Errorf("the error does not give the index: %v", err)
	}
	f.Must(Verify(late, 8, 3))
	f.Must(transport.WaitAll(f.Ctx, nil))
}
