package engine_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
	"github.com/pinpool/pinpool/transport/internal/wait"
)

// These tests force the orders of events that real links produce only by chance.
// What holds with a real peer is in package transporttest.

type rig struct {
	*tt.Fixture
	link *fakeLink
	conn *transport.Conn
}

func newRig(t *testing.T, cfg transport.Config) rig {
	r := rig{Fixture: new(tt.Transport).Fixture(t), link: newFakeLink(t)}
	r.conn = r.link.open(cfg, engine.Config{}.Limits(), wait.ThisProcess)
	t.Cleanup(func() {
		r.link.hangUp()
		_ = r.conn.Close()
	})
	return r
}

// until waits for a state of the link.
func (r rig) until(what string, state func() bool) {
	r.Helper()
	r.Eventually(func() error {
		defer r.link.locked()()
		if !state() {
			return errors.New("it never happens that " + what)
		}
		return nil
	})
}

// sends checks the kinds of the engine's next frames.
func (r rig) sends(kinds ...uint8) {
	r.Helper()
	var got []uint8
	r.until(fmt.Sprintf("the engine sends %v", kinds), func() bool {
		for ; len(got) < len(kinds) && len(r.link.out) > 0; r.link.out = r.link.out[1:] {
			got = append(got, r.link.out[0].Kind)
		}
		return len(got) == len(kinds)
	})
	if !slices.Equal(got, kinds) {
		r.Fatalf("the engine sends frames of the kinds %v, want %v", got, kinds)
	}
}

func (r rig) untilIdle() {
	r.Helper()
	r.until("the link is armed", func() bool { return r.link.armed && len(r.link.in) == 0 })
}

func TestBadLimits(t *testing.T) {
	for name, limits := range map[string]engine.Limits{
		"no window":        {MaxMessageBytes: 1, MaxLargeMessages: 1},
		"vast window":      {MaxMessageBytes: 1, MaxUnexpectedBytes: 1 << 62, MaxLargeMessages: 1},
		"negative limit":   {MaxMessageBytes: -1 << 63, MaxUnexpectedBytes: 1, MaxLargeMessages: 1},
		"no tickets":       {MaxMessageBytes: 1, MaxUnexpectedBytes: 1},
		"too many tickets": {MaxMessageBytes: 1, MaxUnexpectedBytes: 1, MaxLargeMessages: link.MaxOffers + 1},
	} {
		if err := limits.Check(); !errors.Is(err, transport.ErrProtocol) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestViolations(t *testing.T) {
	const maxMessage, window = 1 << 20, 1 << 16
	frames := func(f ...link.Frame) []link.Frame { return f }
	pulled := tt.Offer(0, large, transport.PathPipelined)
	var manyOffers []link.Frame
	for ticket := range link.Ticket(1024) {
		offer := tt.Offer(ticket, large, transport.PathMapped)
		offer.Word = 9
		manyOffers = append(manyOffers, offer)
	}
	// The engine has a large send out under ticket 0, and a large receive posted for tag 1.
	for name, lies := range map[string][]link.Frame{
		"unknown kind":             frames(tt.Frame(200, 0, 0)),
		"kind zero":                frames(tt.Frame(0, 0, 0)),
		"eager flood":              slices.Repeat(frames(tt.Frame(tt.FrameEager, 0, 9)), 2*window/256),
		"offer flood":              manyOffers,
		"credit never spent":       frames(tt.Frame(tt.FrameCredit, 0, 1<<20)),
		"negative credit":          frames(tt.Frame(tt.FrameCredit, 0, 1<<64-1)),
		"short offer":              frames(tt.Frame(tt.FrameOffer, 0, 1, 1, 2, 3)),
		"long descriptor":          frames(tt.Offer(0, large, transport.PathMapped, make([]byte, link.MaxDescriptor+1)...)),
		"empty offer":              frames(tt.Offer(0, 0, transport.PathMapped)),
		"negative offer":           frames(tt.Offer(0, 1<<63, transport.PathMapped)),
		"offer over the limit":     frames(tt.Offer(0, maxMessage+1, transport.PathMapped)),
		"offer by two paths":       frames(tt.Offer(0, large, transport.PathMapped|transport.PathStaged)),
		"offer by eager":           frames(tt.Offer(0, large, transport.PathEager)),
		"ticket out of range":      frames(tt.Offer(1024, large, transport.PathMapped)),
		"ticket in use":            frames(pulled, pulled),
		"data not asked for":       frames(manyOffers[0], tt.Frame(tt.FrameData, 0, 0, 1)),
		"data at a wrong offset":   frames(pulled, tt.Frame(tt.FrameData, 0, 1, 1)),
		"data beyond the end":      frames(tt.Offer(0, 2, transport.PathPipelined), tt.Frame(tt.FrameData, 0, 0, 1, 2, 3)),
		"push not invited":         frames(pulled, tt.Frame(tt.FramePushed, 0, 1)),
		"answer to nothing":        frames(tt.Delivered(1, transport.PathMapped)),
		"answer twice":             frames(tt.Delivered(0, transport.PathMapped), tt.Delivered(0, transport.PathMapped)),
		"answer without a path":    frames(tt.Delivered(0, 0)),
		"unknown outcome":          frames(tt.Frame(tt.FrameAnswer, 0, 99)),
		"pull twice":               frames(tt.Pull(0), tt.Pull(0)),
		"pull without a path":      frames(tt.Frame(tt.FramePull, 0, 0)),
		"pull by a direct path":    frames(tt.Frame(tt.FramePull, 0, uint64(transport.PathMapped))),
		"pull by a forbidden path": frames(tt.Frame(tt.FramePull, 0, uint64(transport.PathStaged))),
		"unknown flag":             frames(offerFrom(8, transport.PathMapped)),
		"relay from a device":      frames(offerFrom(1|withRelay, transport.PathMapped)),
		"relay beside no copy":     frames(offerFrom(withRelay, transport.PathPipelined)),
		"relay at a wrong offset":  frames(offerFrom(withRelay, transport.PathMapped), piece(1)),
		"bundle cut short":         frames(tt.Frame(tt.FrameBundle, 0, 1, 1, 7, 2, 7)),
		"bundle beyond the credit": slices.Repeat(frames(tt.Frame(tt.FrameBundle, 0, 9, make([]byte, 100)...)), 4),
		"halt without a relay":     frames(tt.Frame(tt.FrameHalt, 0, 0)),
		"invitation beyond end":    frames(tt.Frame(tt.FrameInvite, 0, large)),
		"invitation twice":         frames(tt.Frame(tt.FrameInvite, 0, 1), tt.Frame(tt.FrameInvite, 0, 1)),
		"invitation after pull":    frames(tt.Pull(0), tt.Frame(tt.FrameInvite, 0, 1)),
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, transport.Config{MaxMessageBytes: maxMessage, MaxUnexpectedBytes: window, Forbid: transport.PathStaged})
			r.StartSend(r.conn, 1, make([]byte, large))
			r.StartRecv(r.conn, 1, make([]byte, large))
			r.link.feed(lies...)
			r.Is("Recv", tt.Expect(r.Ctx, r.conn, 2, 0, 0), transport.ErrProtocol)
			r.until("the link is closed", func() bool { return r.link.closed })
		})
	}
}

func TestEagerMessageOverTheLimit(t *testing.T) {
	r := newRig(t, transport.Config{MaxMessageBytes: 2})
	r.link.feed(tt.Frame(tt.FrameEager, 0, 1, tt.Pattern(3, 1)...))
	r.Is("Recv", tt.Expect(r.Ctx, r.conn, 1, 3, 1), transport.ErrProtocol)
}

// A peer that has closed and exited can make a send or a fetch fail before the
// engine has read the peer's last frames.
func TestLastFramesOutliveAFailingLink(t *testing.T) {
	const count = 200
	for name, provoke := range map[string]func(rig){
		"send": func(r rig) { _ = r.conn.Send(r.Ctx, 1, nil) },
		"fetch": func(r rig) {
			r.Is("the large receive", tt.Expect(r.Ctx, r.conn, 1, large, 1), transport.ErrWithdrawn)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, transport.Config{})
			r.link.feed(tt.Offer(0, large, transport.PathMapped))
			r.untilIdle()
			unlock := r.link.locked() // the wake-up is still on its way
			for i := range count {
				r.link.in = append(r.link.in, tt.Frame(tt.FrameEager, 0, 2, tt.Pattern(8, i)...))
			}
			r.link.ended, r.link.sendErr, r.link.fetchErr = true, link.ErrPeerLost, link.ErrPeerLost
			unlock()
			provoke(r)
			for i := range count {
				r.Expect(r.conn, 2, 8, i)
			}
			r.Is("the next Recv", tt.Expect(r.Ctx, r.conn, 2, 8, 0), io.EOF)
		})
	}
}

// Starting a transfer may use up the link's wake-up. Here a Test does so on an idle connection.
func TestArmsAgainAfterATransfer(t *testing.T) {
	for name, c := range map[string]struct {
		first link.Frame
		reply uint8
	}{
		"fetch": {tt.Offer(0, large, transport.PathMapped), tt.FrameAnswer},
		"push":  {tt.Frame(tt.FrameInvite, 0, 1), tt.FramePushed},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, transport.Config{})
			send := r.StartSend(r.conn, 1, make([]byte, large))
			r.StartRecv(r.conn, 1, make([]byte, large))
			r.StartRecv(r.conn, 1, make([]byte, large))
			r.untilIdle()
			r.link.change(func() { r.link.usesUpBell, r.link.in = true, []link.Frame{c.first} })
			_, _, _ = send.Test()
			r.sends(tt.FrameOffer, c.reply)
			r.link.feed(tt.Offer(1, large, transport.PathMapped))
			r.sends(tt.FrameAnswer)
		})
	}
}

func TestWithdrawalFlag(t *testing.T) {
	r := newRig(t, transport.Config{})
	send := r.StartSend(r.conn, 1, make([]byte, large))
	r.link.change(func() { r.link.full = true })
	send.Free()
	unlock := r.link.locked()
	if !r.link.flags[0] || r.link.holdings != 1 {
		t.Errorf("after Free the flag is %v, and %d bindings are kept for the peer", r.link.flags[0], r.link.holdings)
	}
	unlock()

	// The answer crosses the withdrawal, which must still go before the ticket's next offer.
	r.link.feed(tt.Delivered(0, transport.PathMapped))
	r.until("the ticket is free", func() bool { return !r.link.flags[0] && r.link.holdings == 0 })
	r.StartSend(r.conn, 1, make([]byte, large))
	r.link.change(func() { r.link.full = false })
	r.sends(tt.FrameOffer, tt.FrameWithdraw, tt.FrameOffer)

	r.link.change(func() { r.link.withdrawn = true })
	r.link.feed(tt.Offer(0, large, transport.PathMapped))
	r.Is("a fetch under the peer's flag", tt.Expect(r.Ctx, r.conn, 1, large, 1), transport.ErrWithdrawn)
}

func TestCancelLetsADirectFetchFinish(t *testing.T) {
	r := newRig(t, transport.Config{})
	got := make([]byte, large)
	recv := r.StartRecv(r.conn, 1, got)
	r.link.change(func() { r.link.stalled = large })
	r.link.feed(tt.Offer(0, large, transport.PathMapped))
	r.untilIdle()
	cancelled := r.Go(func() error { recv.Cancel(); return nil })
	r.StaysActive(recv)
	r.link.change(func() { r.link.stalled = 0 })
	r.Must(cancelled())
	r.Must(tt.Verify(got[:r.Wait(recv).Len], large, 1))
}

func TestInvitedPeerHoldsTheBuffer(t *testing.T) {
	for name, takeBack := range map[string]func(rig, transport.Request){
		"Free":  func(_ rig, recv transport.Request) { recv.Free() },
		"Close": func(r rig, _ transport.Request) { _ = r.conn.Close() },
	} {
		for end, stopWriting := range map[string]func(*fakeLink){
			"pushed":    func(l *fakeLink) { l.feed(tt.Frame(tt.FramePushed, 0, 1)) },
			"withdrawn": func(l *fakeLink) { l.feed(tt.Frame(tt.FrameWithdraw, 0, 0)) },
			"dead":      (*fakeLink).hangUp,
		} {
			t.Run(name+" until "+end, func(t *testing.T) {
				r := newRig(t, transport.Config{CloseTimeout: time.Millisecond})
				recv := r.StartRecv(r.conn, 1, make([]byte, large))
				r.link.change(func() { r.link.invites = true })
				r.link.feed(tt.Offer(0, large, transport.PathMapped))
				r.sends(tt.FrameInvite)
				back := make(chan struct{})
				returned := r.Go(func() error { takeBack(r, recv); close(back); return nil })
				select {
				case <-back:
					t.Fatal("it returned while the peer may write")
				case <-time.After(tt.Moment):
				}
				stopWriting(r.link)
				r.Must(returned())
			})
		}
	}
}

func TestFailedPushIsFetched(t *testing.T) {
	r := newRig(t, transport.Config{})
	got := make([]byte, large)
	recv := r.StartRecv(r.conn, 1, got)
	r.link.change(func() { r.link.invites = true })
	r.link.feed(tt.Offer(0, large, transport.PathMapped), tt.Frame(tt.FramePushed, 0, 0))
	if r.Wait(recv).Pushed {
		t.Error("the status says that the message was pushed")
	}
	r.Must(tt.Verify(got, large, 1))
}

func TestCloseReportsLostMessages(t *testing.T) {
	t.Run("slow peer", func(t *testing.T) {
		r := newRig(t, transport.Config{CloseTimeout: tt.Moment})
		r.link.change(func() { r.link.unflushed = true })
		r.Is("Close", r.Go(r.conn.Close)(), os.ErrDeadlineExceeded)
		r.Must(r.conn.Close())
	})
	t.Run("peer that catches up", func(t *testing.T) {
		r := newRig(t, transport.Config{CloseTimeout: tt.Patience})
		r.link.change(func() { r.link.unflushed = true })
		closed := r.Go(r.conn.Close)
		time.Sleep(tt.Moment)
		r.link.change(func() { r.link.unflushed = false })
		r.Must(closed())
	})
}

// Frames that cost no credit can come for ever. They must not keep a call from its context, or Close from returning.
func TestEndlessFrames(t *testing.T) {
	r := newRig(t, transport.Config{})
	flooding, stop := context.WithCancel(r.Ctx)
	defer stop()
	noise := slices.Repeat([]link.Frame{tt.Frame(tt.FrameCredit, 0, 0), tt.Frame(tt.FrameWithdraw, 5, 0)}, 1<<16)
	go func() {
		for flooding.Err() == nil {
			r.link.change(func() { r.link.in = noise })
			time.Sleep(100 * time.Microsecond)
		}
	}()
	ctx := r.Briefly()
	r.Is("Recv", r.Go(func() error { return tt.Expect(ctx, r.conn, 1, 0, 0) })(), context.DeadlineExceeded)
	r.Must(r.Go(r.conn.Close)())
}
