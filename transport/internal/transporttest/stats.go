package transporttest

import (
	"maps"
	"testing"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/transport"
)

var statsTests = []test{{"StatsCountEveryForm", statsCountEveryForm}, {"StatsOfWaiting", statsOfWaiting}}

func statsCountEveryForm(f *Fixture) {
	l := f.Listen(f.unrelayed(Pool))
	a, err := f.Transport.Dial(f.Ctx, l.Addr().String(), transport.Config{})
	f.Must(err)
	defer a.Close()
	b := f.Accept(l)
	sent, received := map[transport.Path]transport.Traffic{}, map[transport.Path]transport.Traffic{}
	var fallbacks uint64
	count := func(in map[transport.Path]transport.Traffic, s transport.Status) {
		if in[s.Path] = (transport.Traffic{Messages: in[s.Path].Messages + 1, Bytes: in[s.Path].Bytes + uint64(s.Len)}); s.Fallback != nil {
			fallbacks++
		}
	}
	memory, got := f.Buffer(Pool, Large, 1).Bytes, transport.Bytes(make([]byte, Large))
	for _, src := range []transport.Buf{{}, transport.Bytes(memory[:Small]), transport.Bytes(memory), transport.Strided(transport.Bytes(memory), Large/16, 8, 16)} {
		status, _ := f.TransferBuf(a, b, src, got)
		count(sent, status)
	}
	var batch []transport.Request
	for range 5 {
		batch = append(batch, f.request(a.NewSend(1, transport.Bytes(Pattern(9, 1)))))
		count(sent, transport.Status{Path: transport.PathEager, Len: 9})
	}
	f.Must(transport.StartAll(batch))
	for range batch {
		f.Expect(b, 1, 9, 1)
	}
	count(received, f.Uses(a.StartRead, f.Expose(b, transport.Bytes(memory), access.RemoteRead).ID(), nil, got))

	ours := a.Stats()
	for _, n := range ours.Fallbacks {
		fallbacks -= n
	}
	if !maps.Equal(ours.Sent, sent) || !maps.Equal(ours.Received, received) || fallbacks != 0 || ours.CreditWait != 0 {
		f.Errorf("got %+v, want %v sent and %v received", ours, sent, received)
	}
	for _, conns := range []int{1, 0} {
		if all := l.Stats(); !maps.Equal(all.Total.Received, sent) || len(all.Total.Sent) != 0 || all.Conns != conns || all.Admitted != 1 {
			f.Errorf("the listener has %+v, want %v received and %d connections", all, sent, conns)
		}
		f.Must(b.Close())
	}
}

func statsOfWaiting(f *Fixture) {
	if testing.Short() {
		f.Skip("it waits")
	}
	a, b := f.PairWith(transport.Config{}, transport.Config{MaxUnexpectedBytes: 1})
	for a.Send(f.Briefly(), 1, Pattern(4000, 1)) == nil { //nolint:revive // the condition does the work
	}
	waited := a.Stats().CreditWait
	if f.Expect(b, 1, 4000, 1); waited <= 0 || a.Stats().CreditWait != waited {
		f.Errorf("it has waited %v, and after giving up %v", waited, a.Stats().CreditWait)
	}
}
