package transporttest

import (
	"context"
	"errors"
	"os"
	"strings"

	"github.com/pinpool/pinpool/transport"
)

var serverTests = []test{
	{"Abandon", func(f *Fixture) { f.smallAndLarge(abandon) }},
	{"LateRepliesWedgeNothing", lateRepliesWedgeNothing},
	{"AbandonIsBounded", abandonIsBounded},
	{"DoneAndErr", doneAndErr},
	{"MaxLargeMessages", maxLargeMessages},
	{"TimeoutsNameTheirLimit", timeoutsNameTheirLimit},
	{"MaxConns", maxConns},
	{"MaxTotalUnexpectedBytes", maxTotalUnexpectedBytes},
}

func abandon(f *Fixture, size int) {
	a, b := f.Pair()
	here := f.StartSend(a, 1, Pattern(size, 1))
	f.Sync(a, b)
	b.Abandon(1)
	f.Wait(here)

	b.Abandon(1)
	b.Abandon(1)
	got := make([]byte, size)
	recv := f.StartRecv(b, 1, got)
	var sends []transport.Request
	for seed := range 3 {
		sends = append(sends, f.request(a.NewSend(1, transport.Bytes(Pattern(size, seed)))))
	}
	f.Must(errors.Join(transport.StartAll(sends), transport.WaitAll(f.Ctx, append(sends, recv)), Verify(got, size, 2)))
}

func lateRepliesWedgeNothing(f *Fixture) {
	server, client := f.PairWith(transport.Config{}, transport.Config{MaxUnexpectedBytes: 64 << 10, MaxLargeMessages: 2})
	reply := Pattern(server.EagerLimit()+1, 1)
	for tag := range transport.Tag(scaled(400)) {
		client.Abandon(tag)
		f.Must(server.Send(f.Ctx, tag, reply[tag%2:]))
	}
	f.Works(server, client)
}

func abandonIsBounded(f *Fixture) {
	const remembered = 1 << 16
	a, b := f.Pair()
	for tag := range transport.Tag(remembered + 1) {
		b.Abandon(tag)
	}
	for _, tag := range []transport.Tag{1, remembered, 0} {
		f.Must(a.Send(f.Ctx, tag, nil))
	}
	if m, err := b.ProbeAny(f.Ctx); err != nil || m.Tag() != 0 {
		f.Errorf("the first message that is not dropped has the tag %d (%v), want the oldest abandoned one", m.Tag(), err)
	}
}

// ends waits for the end of a connection, for which nobody else waits.
func (f *Fixture) ends(c *transport.Conn, want error) {
	f.Helper()
	select {
	case <-c.Done():
	case <-f.Ctx.Done():
	}
	f.Is("Err", c.Err(), want)
}

func doneAndErr(f *Fixture) {
	a, b := f.Pair()
	early := a.Done()
	f.Works(a, b)
	select {
	case <-early:
		f.Error("an open connection is done")
	default:
	}
	f.Must(errors.Join(a.Err(), a.Send(f.Ctx, 1, nil), a.Close()))
	<-early
	f.ends(a, transport.ErrClosed)
	f.ends(b, transport.ErrPeerClosed)
	f.Expect(b, 1, 0, 0)
	f.Must(b.Close())
	f.ends(b, transport.ErrPeerClosed)
}

func maxLargeMessages(f *Fixture) {
	const count = defaultLargeMessages + 76
	a, b := f.PairWith(transport.Config{}, transport.Config{MaxLargeMessages: count})
	src := f.Buffer(Pool, a.EagerLimit()+1, 1).Bytes
	for tag := range transport.Tag(count) {
		f.StartSend(a, tag, src)
	}
	f.Expect(b, count-1, len(src), 1)
}

// blames checks the error of a call that has timed out behind a limit.
func (f *Fixture) blames(err error, limit string) {
	f.Helper()
	if f.Is("the call", err, context.DeadlineExceeded); !errors.Is(err, transport.ErrLimit) || !os.IsTimeout(err) || !strings.Contains(err.Error(), limit) {
		f.Errorf("the error is %q, want a timeout that names %s", err, limit)
	}
}

func timeoutsNameTheirLimit(f *Fixture) {
	for limit, size := range map[string]int{"MaxLargeMessages": Large, "MaxUnexpectedBytes": 4000} {
		a, b := f.PairWith(transport.Config{}, transport.Config{MaxLargeMessages: 2, MaxUnexpectedBytes: 16 << 10})
		if _, err := b.Recv(f.Briefly(), 2, nil); err != context.DeadlineExceeded { //nolint:errorlint // programs compare it
			f.Errorf("a timeout behind no limit gives %v", err)
		}
		for range 20 {
			f.StartSend(a, 1, Pattern(size, 1))
		}
		f.Eventually(func() error {
			if _, err := b.Recv(f.Briefly(), 2, nil); !errors.Is(err, transport.ErrLimit) {
				return err
			}
			return nil
		})
		_, err := b.Recv(f.Briefly(), 2, nil)
		f.blames(err, limit)
		f.blames(a.Send(f.Briefly(), 2, nil), limit)
	}
}

func maxConns(f *Fixture) {
	l, rejected := f.ListenForRejects(transport.Config{MaxConns: 2})
	first, firstEnd := f.Dial(l, transport.Config{}), f.Accept(l)
	second, secondEnd := f.Dial(l, transport.Config{}), f.Accept(l)
	isFull := func() {
		_, err := f.Transport.Dial(f.Ctx, l.Addr().String(), transport.Config{})
		for _, err := range []error{err, rejected()} {
			if f.Is("a connection too many", err, transport.ErrLimit); !strings.Contains(err.Error(), "MaxConns") {
				f.Errorf("%q does not name the limit", err)
			}
		}
	}
	isFull()
	f.Must(first.Close())
	f.ends(firstEnd, transport.ErrPeerClosed)
	f.Works(f.Dial(l, transport.Config{}), f.Accept(l))

	f.Must(errors.Join(second.Send(f.Ctx, 1, nil), second.Close()))
	f.ends(secondEnd, transport.ErrPeerClosed)
	isFull() // it still holds a message
	f.Must(secondEnd.Close())
	f.Works(f.Dial(l, transport.Config{}), f.Accept(l))
}

func maxTotalUnexpectedBytes(f *Fixture) {
	const clients, budget = 4, 1 << 20
	l := f.Listen(transport.Config{MaxConns: clients + 1, MaxTotalUnexpectedBytes: budget})
	message, total := Pattern(4000, 1), 0
	for range clients {
		c, _ := f.Dial(l, transport.Config{}), f.Accept(l)
		err := error(nil)
		for ; !errors.Is(err, transport.ErrLimit) && total < budget && f.Ctx.Err() == nil; err = c.Send(f.Briefly(), 1, message) {
			if err == nil {
				total += eagerCost(len(message))
			}
		}
		f.blames(err, "MaxTotalUnexpectedBytes")
	}
	if total < budget/4 {
		f.Errorf("only %d bytes of %d could be sent", total, budget)
	}

	// The last connection has its share all the same. It has no room for this list's description, so the list comes as frames.
	const size = 8192 * 256
	src, got := Blocks(f.blank(Pool, size), size, 256).Fill(2), make([]byte, size)
	_, status := f.TransferBuf(f.Dial(l, transport.Config{}), f.Accept(l), src.Buf, transport.Bytes(got))
	if f.Must(Verify(got, size, 2)); status.Path != transport.PathPipelined || f.unexplained(status) {
		f.Errorf("a list beyond the budget has the status %+v", status)
	}
}
