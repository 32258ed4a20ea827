package engine_test

import (
	"errors"
	"testing"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
	"github.com/pinpool/pinpool/transport/internal/wait"
)

const withRelay = 2 // an offer's flag

// piece is the ith data frame of a large message. Its pattern is 2, and that of a fetch is 1.
func piece(i int) link.Frame {
	offset := i * link.MinPayload
	return tt.Frame(tt.FrameData, 0, uint64(offset), tt.Pattern(large, 2)[offset:][:link.MinPayload]...)
}

// newRelayRig has a process of its own, where no other test's waiter takes the processor.
func newRelayRig(t *testing.T, cfg transport.Config) rig {
	r := rig{Fixture: new(tt.Transport).Fixture(t), link: newFakeLink(t)}
	r.conn = r.link.open(cfg, engine.Config{}.Limits(), wait.NewProcess(noTimers{wait.ThisProcess.Scheduler}))
	t.Cleanup(func() {
		r.link.hangUp()
		_ = r.conn.Close()
	})
	return r
}

func TestReceiverFetchesWhatARelayLeaves(t *testing.T) {
	for pieces, path := range []transport.Path{transport.PathMapped, transport.PathPipelined, transport.PathPipelined, transport.PathPipelined} {
		r, got := newRelayRig(t, transport.Config{}), make([]byte, large)
		recv := r.StartRecv(r.conn, 1, got)
		r.link.feed(append([]link.Frame{offerFrom(withRelay, transport.PathMapped)}, piece(0), piece(1), piece(2))[:1+pieces]...)
		status, relayed := r.Wait(recv), pieces*link.MinPayload
		if want := string(tt.Pattern(large, 2)[:relayed]) + string(tt.Pattern(large, 1)[relayed:]); string(got) != want {
			t.Errorf("after %d pieces, the bytes are not theirs and then the fetched ones", pieces)
		}
		if status.Path != path || status.Fallback != nil {
			t.Errorf("after %d pieces the status is %+v, want %v", pieces, status, path)
		}
		if relayed < large {
			r.sends(tt.FrameHalt)
		}
		r.sends(tt.FrameAnswer)
	}
}

func TestRelayAheadOfItsReceiveIsHalted(t *testing.T) {
	r := newRig(t, transport.Config{})
	r.link.feed(offerFrom(withRelay, transport.PathMapped), piece(0), piece(1))
	r.sends(tt.FrameHalt)
	r.Expect(r.conn, 1, large, 1)
	r.sends(tt.FrameAnswer)
}

func TestPullFollowsTheFramesOfAHaltedRelay(t *testing.T) {
	r, got := newRig(t, transport.Config{}), make([]byte, large)
	r.link.change(func() { r.link.fetchErr = errors.ErrUnsupported })
	recv := r.StartRecv(r.conn, 1, got)
	r.link.feed(offerFrom(withRelay, transport.PathMapped), piece(0))
	r.sends(tt.FrameHalt, tt.FramePull)
	r.link.feed(piece(2), piece(0), piece(1), piece(2))
	r.Is("Fallback", r.Wait(recv).Fallback, errors.ErrUnsupported)
	r.Must(tt.Verify(got, large, 2))
}

func TestCancelledReceiveFinishesARelayedMessage(t *testing.T) {
	r := newRelayRig(t, transport.Config{})
	recv := r.StartRecv(r.conn, 1, make([]byte, large))
	r.link.feed(offerFrom(withRelay, transport.PathMapped), piece(0))
	recv.Cancel()
	if status := r.Wait(recv); status.Len != large {
		t.Errorf("the status is %+v", status)
	}
}

// untilRelayed answers sends until one is offered with a relay, and returns that, or false after many.
func (r rig) untilRelayed() (transport.Request, bool) {
	for range 100 {
		send := r.StartSend(r.conn, 1, make([]byte, large))
		unlock := r.link.locked()
		offer := r.link.out[0]
		r.link.out = nil
		if unlock(); offer.Payload[10] == withRelay {
			return send, true
		}
		r.link.feed(tt.Delivered(0, transport.PathMapped))
		r.Wait(send)
	}
	return transport.Request{}, false
}

func TestSenderRelaysOnlyWhileItWaits(t *testing.T) {
	r := newRig(t, transport.Config{})
	send, tried := r.untilRelayed()
	if !tried {
		t.Fatal("a relay is never tried")
	}
	r.isActive(send)
	r.untilIdle()
	r.until("nothing is sent without a waiter", func() bool { return len(r.link.out) == 0 })
	var status transport.Status
	returned := r.Go(func() (err error) {
		status, err = send.Wait(r.Ctx)
		return err
	})
	r.sends(tt.FrameData, tt.FrameData)
	r.link.feed(tt.Frame(tt.FrameHalt, 0, 0), tt.Delivered(0, transport.PathPipelined))
	if r.Must(returned()); status.Path != transport.PathPipelined || status.Fallback != nil {
		t.Errorf("the status is %+v", status)
	}
}

func TestNoRelayWherePipelinedIsForbidden(t *testing.T) {
	if _, tried := newRig(t, transport.Config{Forbid: transport.PathPipelined}).untilRelayed(); tried {
		t.Error("a relay is offered")
	}
}

func TestWithdrawnRelayIsNotDelivered(t *testing.T) {
	r := newRelayRig(t, transport.Config{})
	recv := r.StartRecv(r.conn, 1, make([]byte, large))
	r.link.change(func() { r.link.withdrawn = true })
	r.link.feed(offerFrom(withRelay, transport.PathMapped), piece(0), piece(1), piece(2))
	r.Fails(recv, transport.ErrWithdrawn)
}

func TestFramesWithoutBytesKeepNoRelayAlive(t *testing.T) {
	r := newRelayRig(t, transport.Config{})
	recv := r.StartRecv(r.conn, 1, make([]byte, large))
	r.link.feed(offerFrom(withRelay, transport.PathMapped))
	r.Eventually(func() error {
		r.link.feed(tt.Frame(tt.FrameData, 0, 0))
		if _, done, _ := recv.Test(); !done {
			return errors.New("the receive still waits for the relay")
		}
		return nil
	})
	r.Wait(recv)
}

func TestHaltedRelaysAreFetchedInOrder(t *testing.T) {
	r := newRelayRig(t, transport.Config{})
	for ticket := range link.Ticket(2) {
		offer, data := offerFrom(withRelay, transport.PathMapped), piece(0)
		offer.Ticket, data.Ticket = ticket, ticket
		r.link.feed(offer, data)
	}
	r.isActive(r.StartRecv(r.conn, 2, nil)) // which reads the frames
	first, second := r.StartRecv(r.conn, 1, make([]byte, large)), r.StartRecv(r.conn, 1, make([]byte, large))
	if _, done, _ := first.Test(); !done {
		t.Error("the first step has not fetched the first message")
	}
	r.Wait(second)
}
