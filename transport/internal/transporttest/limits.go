package transporttest

import (
	"context"
	"errors"
	"strings"

	"github.com/pinpool/pinpool/transport"
)

var limitTests = []test{
	{"BadConfig", badConfig},
	{"Forbid", forbid},
	{"MaxMessageBytes", func(f *Fixture) { f.smallAndLarge(maxMessageBytes) }},
	{"MaxUnexpectedBytes", maxUnexpectedBytes},
	{"TinyWindow", tinyWindow},
	{"ManyLargeSends", manyLargeSends},
}

func badConfig(f *Fixture) {
	good := f.Listen(transport.Config{})
	for field, cfg := range map[string]transport.Config{
		"Forbid":             {Forbid: transport.PathEager},
		"MaxMessageBytes":    {MaxMessageBytes: -1},
		"MaxUnexpectedBytes": {MaxUnexpectedBytes: -1},
		"MaxHandshakes":      {MaxHandshakes: -1},
		"HandshakeTimeout":   {HandshakeTimeout: -1},
		"CloseTimeout":       {CloseTimeout: -1},
		"MaxLargeMessages":   {MaxLargeMessages: 16385},
		"MaxConns":           {MaxConns: -1},

		"MaxTotalUnexpectedBytes": {MaxTotalUnexpectedBytes: 1 << 20, MaxConns: 33},
	} {
		_, listenErr := f.Transport.Listen(f.Transport.Address(f.T), cfg)
		_, dialErr := f.Transport.Dial(f.Ctx, good.Addr().String(), cfg)
		for _, err := range []error{listenErr, dialErr} {
			if err == nil || !strings.Contains(err.Error(), field) {
				f.Errorf("a bad %s gives %v", field, err)
			}
		}
	}
}

// forbid takes away one path after another, until none is left.
func forbid(f *Fixture) {
	for _, kind := range []Kind{Heap, Pool} {
		for _, bySender := range []bool{true, false} {
			var cfg transport.Config
			for path := f.pathUnder(cfg, kind, bySender); path != 0; path = f.pathUnder(cfg, kind, bySender) {
				if path&cfg.Forbid != 0 {
					f.Fatalf("%s took the path %v, with %v forbidden", kind, path, cfg.Forbid)
				}
				cfg.Forbid |= path
			}
			if cfg.Forbid&transport.PathPipelined == 0 {
				f.Errorf("%s failed with only %v forbidden", kind, cfg.Forbid)
			}
		}
	}
}

// pathUnder returns the path of a large message if one end has cfg, or zero if
// it fails as forbidden.
func (f *Fixture) pathUnder(cfg transport.Config, kind Kind, bySender bool) transport.Path {
	from, to := f.PairWith(cfg, transport.Config{})
	if !bySender {
		from, to = to, from
	}
	got := make([]byte, Large)
	recv := f.StartRecv(to, 1, got)
	status, err := f.StartSend(from, 1, f.Buffer(kind, Large, 1).Bytes).Wait(f.Ctx)
	if err != nil {
		f.Is("the send", err, transport.ErrForbidden)
		if !bySender {
			f.Fails(recv, transport.ErrForbidden)
		}
		f.Sync(from, to)
		return 0
	}
	received := f.Wait(recv)
	f.Must(Verify(got, Large, 1))
	if cfg.Forbid != 0 && (status.Fallback == nil || received.Fallback == nil) {
		f.Errorf("with %v forbidden, %+v and %+v lack a reason", cfg.Forbid, status, received)
	}
	return status.Path
}

func maxMessageBytes(f *Fixture, size int) {
	a, b := f.PairWith(transport.Config{}, transport.Config{MaxMessageBytes: int64(size)})
	over := Pattern(size+1, 1)
	f.Is("Send", a.Send(f.Ctx, 1, over), transport.ErrTooLarge)
	_, err := a.NewSend(1, transport.Bytes(over))
	f.Is("NewSend", err, transport.ErrTooLarge)
	f.StartSend(a, 1, Pattern(size, 2))
	f.Expect(b, 1, size, 2)
	f.StartSend(b, 1, over) // the limit is the receiver's alone
	f.Expect(a, 1, size+1, 1)
}

func maxUnexpectedBytes(f *Fixture) {
	const limit, size = 256 << 10, 1000
	a, b := f.PairWith(transport.Config{}, transport.Config{MaxUnexpectedBytes: limit})
	sent := 0
	for ; (sent+1)*eagerCost(size) < limit-eagerCost(0); sent++ {
		f.Must(a.Send(f.Ctx, 1, Pattern(size, sent)))
	}
	f.Sync(a, b) // below the limit, other tags pass

	for ; ; sent++ {
		if err := a.Send(f.Briefly(), 1, Pattern(size, sent)); err != nil {
			f.Is("Send", err, context.DeadlineExceeded)
			break
		}
		if sent*eagerCost(size) > 2*limit {
			f.Fatal("the sender does not wait")
		}
	}
	last := f.StartSend(a, 1, Pattern(size, sent))
	f.Sync(b, a) // the other direction is not held up
	for i := range sent + 1 {
		f.Expect(b, 1, size, i)
	}
	f.Wait(last)
}

func tinyWindow(f *Fixture) {
	a, b := f.PairWith(transport.Config{}, transport.Config{MaxUnexpectedBytes: 1})
	sizes := []int{a.EagerLimit(), 0, a.EagerLimit(), Large, a.EagerLimit(), 1}
	for i, size := range sizes {
		f.StartSend(a, 1, Pattern(size, i))
	}
	for i, size := range sizes {
		f.Expect(b, 1, size, i)
	}
}

// manyLargeSends starts more large sends than can be announced at once.
func manyLargeSends(f *Fixture) {
	a, b := f.Pair()
	size := a.EagerLimit() + 1
	src, got := f.Buffer(Pool, size, 1).Bytes, f.Buffer(Pool, size, 0).Bytes
	sends := make([]transport.Request, defaultLargeMessages+10)
	for i := range sends {
		if i == defaultLargeMessages {
			f.Sync(a, b) // up to here, other tags pass
		}
		sends[i] = f.StartSend(a, 1, src)
	}
	for range sends {
		clear(got)
		_, err := b.Recv(f.Ctx, 1, got)
		f.Must(errors.Join(err, Verify(got, size, 1)))
	}
	for _, send := range sends {
		f.Wait(send)
	}
}

const defaultLargeMessages = 1024
