package engine_test

import (
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
	"github.com/pinpool/pinpool/transport/internal/wait"
)

var fuzzLimits = engine.Config{MaxUnexpectedBytes: 2048}.Limits()

// FuzzLimits gives the engine a peer with any limits that the handshake lets through.
func FuzzLimits(f *testing.F) {
	f.Add(int64(1), int64(1), uint16(0), uint16(1))
	f.Add(int64(1<<63-1), int64(1<<56), uint16(0xffff), uint16(link.MaxOffers))
	f.Fuzz(func(t *testing.T, maxMessage, maxUnexpected int64, forbid, maxLarge uint16) {
		theirs := engine.Limits{MaxMessageBytes: maxMessage, MaxUnexpectedBytes: maxUnexpected, Forbid: link.Path(forbid), MaxLargeMessages: maxLarge}
		if theirs.Check() == nil {
			p := newPlayer(t, theirs)
			for i := range byte(16) {
				p.step(stepSend, i/8, 0, 0)
			}
			p.play([]byte{stepRecv, 1, 1, 0, stepOffer, 0, 1, 1, stepRecv, 0, 0, 0, stepEager, 0, 0, 0})
		}
	})
}

// FuzzFrame gives the engine any frame, while it has a large message under way in each direction.
func FuzzFrame(f *testing.F) {
	for _, frame := range []link.Frame{
		tt.Offer(1, large, transport.PathMapped), tt.Delivered(0, transport.PathMapped), tt.Pull(0),
		tt.Frame(tt.FrameData, 0, 0, 1), tt.Frame(tt.FrameInvite, 0, 1), tt.Frame(tt.FrameEager, 0, 1, 1),
		tt.Frame(tt.FrameBundle, 0, 1, 2, 5, 6, 0, 1, 7),
	} {
		f.Add(false, frame.Kind, uint16(frame.Ticket), frame.Word, frame.Payload)
		f.Add(true, frame.Kind, uint16(frame.Ticket), frame.Word, frame.Payload)
	}
	f.Fuzz(func(t *testing.T, catch bool, kind uint8, ticket uint16, word uint64, payload []byte) {
		p := newPlayer(t, fuzzLimits)
		p.step(stepSend, 1, 0, 0)
		p.step(stepRecv, 1, 1, 0)
		p.step(stepRecv, 1, 1, 0)
		p.step(stepOffer, 0, 1, 1)
		p.feed(tt.Frame(kind, link.Ticket(ticket), word, payload[:min(len(payload), link.MinPayload)]...))
		if catch {
			p.step(stepWait, 2, 0, 0)
		}
		p.play(nil)
	})
}

// The scripts in which every message is caught, by Wait and by Recv, until credit is due.
var caughtScripts = [][]byte{
	{stepRecv, 1, 0, 0, stepRecv, 1, 0, 0, stepEager, 0, 0, 255, stepEager, 0, 0, 255, stepWait, 0, 0, 0},
	{stepEager, 0, 1, 255, stepEager, 0, 1, 255, stepCall, 1, 1, 255, stepCall, 1, 1, 0},
}

func TestScriptsReachTheShortWay(t *testing.T) {
	for i, script := range caughtScripts {
		p := newPlayer(t, fuzzLimits)
		if p.play(script); p.link.catches != 2 {
			t.Errorf("script %d catches %d frames, want 2", i, p.link.catches)
		}
	}
}

// FuzzExchange mixes calls with frames that are well formed, but may be out of turn.
func FuzzExchange(f *testing.F) {
	f.Add(false, []byte{stepRecv, 1, 1, 0, stepOffer, 0, 1, 1, stepData, 0, 0, 0, stepCancel, 0, 0, 0, stepData, 0, 1, 0})
	f.Add(false, []byte{stepRecv, 1, 1, 0, stepOffer, 0, 1, 1, stepData, 0, 0, 0, stepData, 0, 1, 0, stepData, 0, 2, 0})
	f.Add(false, []byte{stepSend, 1, 0, 0, stepFrame, tt.FramePull, 0, 8, stepFree, 0, 0, 0, stepFrame, tt.FrameAnswer, 0, 2})
	f.Add(false, []byte{stepOffer, 0, 1, 0, stepProbe, 0, 0, 0, stepFrame, tt.FrameWithdraw, 0, 0, stepTake, 0, 1, 0})
	f.Add(true, []byte{stepLink, 1, 0, 0, stepRecv, 1, 1, 0, stepOffer, 0, 1, 0, stepFrame, tt.FramePushed, 0, 0, stepLink, 0, 0, 0})
	f.Add(true, []byte{stepSend, 1, 0, 0, stepFrame, tt.FrameInvite, 0, 1, stepCancel, 0, 0, 0, stepStart, 0, 0, 0})
	f.Add(false, []byte{stepRecv, 1, 1, 0, stepOffer, 0, 1, 130, stepData, 0, 0, 0, stepCancel, 0, 0, 0, stepData, 0, 1, 0})
	f.Add(false, []byte{stepSend, 1, 0, 0, stepCancel, 0, 0, 0, stepFrame, tt.FrameAnswer, 0, 128 + 3})
	// The peer uses up its credit, and then overdraws it with a frame that a Recv waits for.
	f.Add(false, []byte{stepEager, 250, 0, 0, stepEager, 250, 0, 0, stepEager, 250, 0, 0, stepEager, 250, 1, 255, stepCall, 1, 1, 0})
	for _, script := range caughtScripts {
		f.Add(false, script)
	}
	f.Fuzz(func(t *testing.T, invites bool, script []byte) {
		p := newPlayer(t, fuzzLimits)
		p.invites = invites
		p.step(stepLink, 0, 0, 0)
		p.play(script[:min(len(script), 4*maxSteps)])
	})
}

// A step of a script is one of these and three bytes of arguments.
const (
	stepSend byte = iota
	stepRecv
	stepCall // a blocking Recv
	stepStart
	stepWait
	stepCancel
	stepFree
	stepProbe
	stepTake
	stepEager
	stepOffer
	stepData
	stepFrame
	stepLink
	stepKinds

	maxSteps = 256
)

// player runs a script. The engine must not panic or hang, must keep the link's contract
// and its buffers' bounds, must end every request with a documented result, and must satisfy the ledger.
type player struct {
	ledger
	link     *fakeLink
	conn     *transport.Conn
	invites  bool
	requests []*played
	claims   []claimed
}

type played struct {
	transport.Request
	last *entry
}

type claimed struct {
	transport.Message
	entry *entry
}

// noTimers leaves all work to the script's calls, so that the short way stays open and a failure repeats.
type noTimers struct{ wait.Scheduler }

func (t noTimers) NewTimer(func()) wait.Timer { return t }
func (noTimers) Reset(time.Duration) bool     { return false }
func (noTimers) Stop() bool                   { return false }

func newPlayer(t *testing.T, theirs engine.Limits) *player {
	l := newFakeLink(t)
	c := l.open(transport.Config{MaxUnexpectedBytes: fuzzLimits.MaxUnexpectedBytes}, theirs, wait.NewProcess(noTimers{wait.ThisProcess.Scheduler}))
	return &player{ledger: ledger{t: t, theirs: theirs}, link: l, conn: c}
}

func (p *player) play(script []byte) {
	for ; len(script) >= 4; script = script[4:] {
		p.step(script[0]%stepKinds, script[1], script[2], script[3])
	}
	p.step(stepLink, 0, 0, 0)
	for range 2 * len(p.requests) { // a step ends one transfer
		p.poll()
	}
	for _, r := range p.requests {
		p.test(r)
	}
	unlock := p.link.locked()
	if !p.link.stopped && len(p.link.in) == 0 {
		p.checkCreditReturned(p.link.out)
	}
	unlock()

	p.link.hangUp()
	ctx, cancel := context.WithTimeout(p.t.Context(), tt.Patience)
	defer cancel()
	for _, r := range p.requests {
		if !r.last.done {
			p.record(r.last)(r.Wait(ctx))
		}
		r.Free()
	}
	var end error
	for end == nil {
		end = p.claim(p.conn.ProbeAny(ctx))
	}
	p.check(end)
	p.check(p.conn.Close())
	defer p.link.locked()()
	if !p.link.closed {
		p.t.Error("the link was not closed")
	}
	p.balance(p.link.out, errors.Is(end, transport.ErrPeerLost))
}

func (p *player) check(err error) {
	for _, known := range []error{
		nil, io.ErrShortBuffer, context.Canceled, transport.ErrProtocol, transport.ErrPeerLost, transport.ErrCanceled,
		transport.ErrWithdrawn, transport.ErrRefused, transport.ErrForbidden, transport.ErrTooLarge, transport.ErrFreed,
	} {
		if errors.Is(err, known) {
			return
		}
	}
	p.t.Fatal(err)
}

func (p *player) record(e *entry) func(transport.Status, error) {
	return func(status transport.Status, err error) {
		p.check(err)
		e.done, e.err = true, err
		if e.bytes = append([]byte(nil), e.buffer...); !e.claimed {
			e.length, e.hasMessage = status.Len, err == nil || status.Len > 0
		}
	}
}

// poll lets the engine see what has happened.
func (p *player) poll() { _ = p.claim(p.conn.Probe(tt.Ended(), 1<<40)) }

func (p *player) feed(f link.Frame) {
	p.note(f)
	p.link.feed(f)
}

func buffer(choice byte) []byte { return make([]byte, []int{64, large}[choice%2]) }

func (p *player) step(kind, a, b, c byte) {
	switch ticket, serial := link.Ticket(a%4), len(p.messages); kind {
	case stepEager:
		p.feed(tt.Frame(tt.FrameEager, 0, uint64(b%2), tt.Pattern(4*int(a), serial)...))
	case stepOffer:
		offer := tt.Offer(ticket, uint64(large-serial), []transport.Path{transport.PathMapped, transport.PathPipelined}[c%2])
		if offer.Word = uint64(b % 2); c%4 == 2 {
			offer.Payload[10] = withRelay
		}
		p.feed(offer)
	case stepData:
		if m, offset := p.offered(ticket), int(b%3)*link.MinPayload; m != nil {
			p.feed(tt.Frame(tt.FrameData, ticket, uint64(offset), m.bytes[offset:min(m.length, offset+link.MinPayload)]...))
		}
	case stepFrame:
		word := uint64(c%16) | uint64(c/16)<<16
		if a%(tt.FrameHalt+1) == tt.FrameCredit {
			word = uint64(c) * 8
		}
		p.feed(tt.Frame(a%(tt.FrameHalt+1), link.Ticket(b%4), word))
	case stepLink:
		p.link.change(func() {
			p.link.behaviour = behaviour{invites: p.invites, pushes: true, full: a&1 != 0, withdrawn: a&2 != 0}
			if a&4 != 0 {
				p.link.fetchErr = errors.New("no direct way")
			}
		})
	default:
		p.call(kind, a, b)
	}
	if c < 128 { // the rest pile up
		p.poll()
	}
}

func (p *player) call(kind, a, b byte) {
	switch tag := transport.Tag(b % 2); {
	case kind == stepSend:
		e := p.add(entry{sends: true, tag: tag, buffer: buffer(a)})
		tt.Fill(e.buffer, len(p.entries))
		p.keep(e)(p.conn.StartSend(tag, transport.Bytes(e.buffer)))
	case kind == stepRecv:
		e := p.add(entry{tag: tag, buffer: buffer(a)})
		p.keep(e)(p.conn.StartRecv(tag, transport.Bytes(e.buffer)))
	case kind == stepCall && !p.invites: // cancelling would wait for the peer
		e := p.add(entry{tag: tag, buffer: buffer(a), blocking: true})
		n, err := p.conn.Recv(&briefContext{Context: tt.Ended()}, tag, e.buffer)
		if long := new(transport.TooLongError); errors.As(err, &long) {
			n = long.Len
		}
		p.record(e)(transport.Status{Len: n}, err)
	case kind == stepProbe:
		p.check(p.claim(p.conn.ProbeAny(tt.Ended())))
	case kind == stepTake && len(p.claims) > 0:
		m := p.claims[0]
		if p.claims, m.entry.kept = p.claims[1:], false; b < 128 && m.Len() <= large {
			m.entry.buffer = buffer(1)
			p.keep(m.entry)(m.StartRecv(transport.Bytes(m.entry.buffer)))
		} else {
			m.Discard()
		}
	case len(p.requests) > 0:
		p.use(kind, p.requests[int(a)%len(p.requests)])
	}
}

func (p *player) keep(e *entry) func(transport.Request, error) {
	return func(r transport.Request, err error) {
		if err != nil {
			p.record(e)(transport.Status{}, err)
		}
		p.requests = append(p.requests, &played{r, e})
	}
}

func (p *player) claim(m transport.Message, err error) error {
	if err == nil {
		p.claims = append(p.claims, claimed{m, p.add(entry{tag: m.Tag(), claimed: true, kept: true, hasMessage: true, length: m.Len()})})
	}
	return err
}

func (p *player) test(r *played) {
	if status, done, err := r.Test(); done && !r.last.done {
		p.record(r.last)(status, err)
	}
}

func (p *player) use(kind byte, r *played) {
	switch e := r.last; {
	case kind == stepWait && !e.done:
		if status, err := r.Wait(tt.Ended()); !errors.Is(err, context.Canceled) {
			p.record(e)(status, err)
		}
	case kind == stepStart && e.done:
		r.last = p.add(entry{sends: e.sends, tag: e.tag, buffer: e.buffer})
		if err := r.Start(); err != nil {
			p.record(r.last)(transport.Status{}, err)
		}
	case !e.sends && p.invites: // cancelling would wait for the peer
	case kind == stepCancel || kind == stepFree:
		r.Cancel()
		if p.test(r); kind == stepFree {
			r.Free()
		}
	}
}

// briefContext ends just after a call has begun.
type briefContext struct {
	context.Context
	asked bool
}

func (c *briefContext) Err() error {
	if c.asked {
		return c.Context.Err()
	}
	c.asked = true
	return nil
}
