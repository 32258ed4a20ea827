package transporttest

import "github.com/pinpool/pinpool/transport"

var creditTests = []test{
	{"SenderWaitsAQuarterAboveTheLimit", senderWaitsAQuarterAboveTheLimit},
}

// The sender waits at 1.25 times MaxUnexpectedBytes, or within one eager message of that.
func senderWaitsAQuarterAboveTheLimit(f *Fixture) {
	const limit, size = 512 << 10, 4000
	const window = limit + limit/4
	a, b := f.PairWith(transport.Config{}, transport.Config{MaxUnexpectedBytes: limit})
	sent := 0
	for ; (sent+1)*eagerCost(size)+eagerCost(0) <= window; sent++ {
		f.Must(a.Send(f.Ctx, 1, Pattern(size, sent)))
	}
	f.Sync(a, b) // so that a full link is not what holds up the rest

	var last transport.Request
	for ; sent*eagerCost(size) <= window+eagerCost(a.EagerLimit())+1; sent++ {
		last = f.StartSend(a, 1, Pattern(size, sent))
	}
	f.StaysActive(last)
	for i := range sent {
		f.Expect(b, 1, size, i)
	}
	f.Wait(last)
}
