package engine_test

import (
	"testing"

	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// What holds up one message must not hold up others, nor the same request's next.

// othersGoOn has another goroutine send and receive with a tag of its own.
func (r rig) othersGoOn() {
	r.Helper()
	r.link.feed(tt.Frame(tt.FrameEager, 0, 2, tt.Pattern(8, 5)...))
	r.Must(r.Go(func() error { return r.conn.Send(r.Ctx, 2, nil) })())
	r.Must(r.Go(func() error { return tt.Expect(r.Ctx, r.conn, 2, 8, 5) })())
	r.sends(tt.FrameEager)
}

func (r rig) isActive(requests ...transport.Request) {
	r.Helper()
	for i, request := range requests {
		if _, done, err := request.Test(); done {
			r.Errorf("request %d has completed early, with %v", i, err)
		}
	}
}

func TestSlowBindHoldsUpNobodyElse(t *testing.T) {
	for name, c := range map[string]struct {
		call  func(rig) error
		frame uint8 // that follows the binding
	}{
		"send": {func(r rig) error { return r.conn.Send(r.Ctx, 1, make([]byte, large)) }, tt.FrameOffer},
		"receive": {func(r rig) error {
			r.link.feed(tt.Offer(0, large, transport.PathMapped))
			return tt.Expect(r.Ctx, r.conn, 1, large, 1)
		}, tt.FrameAnswer},
	} {
		t.Run(name, func(t *testing.T) {
			r, slow := newRig(t, transport.Config{}), make(chan struct{})
			r.link.change(func() { r.link.slowBind = slow })
			returned := r.Go(func() error { return c.call(r) })
			r.until("Bind is called", func() bool { return r.link.binds == 1 })
			r.othersGoOn()
			close(slow)
			if r.sends(c.frame); c.frame == tt.FrameOffer {
				r.link.feed(tt.Delivered(0, transport.PathMapped))
			}
			r.Must(returned())
		})
	}
}

func TestTransfersFinishInAnyOrder(t *testing.T) {
	r := newRig(t, transport.Config{})
	first, second := make([]byte, large), make([]byte, large)
	older, newer := r.StartRecv(r.conn, 1, first), r.StartRecv(r.conn, 1, second)
	r.link.change(func() { r.link.stalled = large })
	r.link.feed(tt.Offer(0, large, transport.PathMapped), tt.Offer(1, large-1, transport.PathMapped))
	r.Must(tt.Verify(second[:r.Wait(newer).Len], large-1, 1))
	r.isActive(older)
	r.link.change(func() { r.link.stalled = 0 })
	r.Must(tt.Verify(first[:r.Wait(older).Len], large, 1))
}

func TestSendTakesTheShortWayAgainAfterAFullRing(t *testing.T) {
	r := newRig(t, transport.Config{})
	send, err := (*engine.Conn)(r.conn).New(engine.Sending, 1, engine.Buf{Host: make([]byte, 8)})
	r.Must(err)
	shortWays := func(starts int, full bool) (count int) {
		for range starts {
			r.link.change(func() { r.link.full = full })
			short, err := send.StartsTheShortWay()
			r.Must(err)
			r.link.change(func() { r.link.full = false })
			_, err = send.Wait(r.Ctx)
			if r.Must(err); short {
				count++
			}
		}
		return count
	}
	if before, queued, after := shortWays(100, false), shortWays(1, true), shortWays(100, false); before != 100 || queued != 0 || after != 100 {
		t.Errorf("the short way is taken by %d of 100 starts, by %d behind a full ring, and then by %d of 100", before, queued, after)
	}
}
