package transporttest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/pinpool/pinpool/transport"
)

var messageTests = []test{
	{"Sizes", sizes},
	{"OrderWithinATag", orderWithinATag},
	{"TagsAreIndependent", tagsAreIndependent},
	{"ManyGoroutines", manyGoroutines},
	{"ParkedWaitersWake", parkedWaitersWake},
	{"TooLong", func(f *Fixture) { f.smallAndLarge(tooLong) }},
	{"OnABusyConnection", onABusyConnection},
	{"SmallSendCopies", smallSendCopies},
	{"LargeSendWaits", largeSendWaits},
	{"BothSendFirst", bothSendFirst},
	{"EndedContext", endedContext},
	{"Peer", peer},
}

// thresholds returns sizes on both sides of everything that could be a limit.
func thresholds(eagerLimit, largest int) []int {
	var sizes []int
	for size := range 130 {
		sizes = append(sizes, size)
	}
	for size := 256; size <= largest; size *= 2 {
		sizes = append(sizes, size-1, size, size+1)
	}
	return append(sizes, eagerLimit-1, eagerLimit, eagerLimit+1, 2*eagerLimit, 3*eagerLimit+1)
}

func sizes(f *Fixture) {
	largest := 4 << 20
	if testing.Short() {
		largest = 1 << 20
	}
	const margin = 67 // also puts both buffers off every alignment
	a, b := f.Pair()
	for _, kind := range []Kind{Anonymous, Pool} {
		src, dst := f.Buffer(kind, largest+3*margin, 0).Bytes, f.Buffer(kind, largest+3*margin, 0).Bytes
		for seed, size := range thresholds(a.EagerLimit(), largest) {
			before, room, after := dst[:margin], dst[margin:2*margin+size], dst[margin+size:2*margin+size]
			Fill(before, -1)
			Fill(after, -2)
			sent, received := f.Transfer(a, b, Fill(src[3:3+size], seed), room)
			f.Must(errors.Join(Verify(room[:received.Len], size, seed), Verify(before, margin, -1), Verify(after, margin, -2)))
			if sent.Len != size || sent.Path != received.Path || (sent.Path == transport.PathEager) != (size <= a.EagerLimit()) {
				f.Fatalf("%d bytes from %s: sent %+v, received %+v", size, kind, sent, received)
			}
			a, b = b, a
		}
	}
}

// mixedSize makes small messages follow large ones, which they could overtake.
func mixedSize(i int) int { return []int{Large, 0, Small, 70_000, 1, 1000, 8}[i%7] }

func orderWithinATag(f *Fixture) {
	const count = 42
	a, b := f.Pair()
	for _, receivesFirst := range []bool{true, false} {
		var sends, recvs [count]transport.Request
		var got [count][]byte
		post := func() {
			for i := range recvs {
				got[i] = make([]byte, Large)
				recvs[i] = f.StartRecv(b, 1, got[i])
			}
		}
		if receivesFirst {
			post()
		}
		for i := range sends {
			sends[i] = f.StartSend(a, 1, Pattern(mixedSize(i), i))
		}
		if !receivesFirst {
			f.Sync(a, b)
			post()
		}
		for i := range count {
			f.Must(Verify(got[i][:f.Wait(recvs[i]).Len], mixedSize(i), i))
			f.Wait(sends[i])
		}
	}
}

func tagsAreIndependent(f *Fixture) {
	tags := []transport.Tag{0, 1, 1 << 8, 1 << 16, 1 << 32, 1<<32 | 1, 1 << 63, math.MaxUint64}
	a, b := f.Pair()
	for i, tag := range tags {
		f.StartSend(a, tag, Pattern(mixedSize(i), i))
	}
	for i := len(tags) - 1; i >= 0; i-- {
		got := make([]byte, Large)
		status := f.Wait(f.StartRecv(b, tags[i], got))
		f.Must(Verify(got[:status.Len], mixedSize(i), i))
		if status.Tag != tags[i] {
			f.Errorf("Status.Tag is %#x, want %#x", status.Tag, tags[i])
		}
	}
}

// concurrently runs n calls at once, which all have to succeed.
func (f *Fixture) concurrently(n int, call func(i int) error) {
	f.Helper()
	errs := make([]error, n)
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() { errs[i] = call(i) })
	}
	calls.Wait()
	f.Must(errors.Join(errs...))
}

func manyGoroutines(f *Fixture) {
	const streams = 16
	a, b := f.Pair()
	ends := [2]*transport.Conn{a, b}
	f.concurrently(2*streams, func(i int) (err error) {
		stream := i / 2
		c, tag := ends[(stream+i)%2], transport.Tag(stream)
		for n := stream; n < stream+scaled(35) && err == nil; n++ {
			if i%2 == 0 {
				err = c.Send(f.Ctx, tag, Pattern(mixedSize(n), n))
			} else {
				err = Expect(f.Ctx, c, tag, mixedSize(n), n)
			}
		}
		return err
	})
}

// parkedWaitersWake sends after pauses that end around the times at which a
// waiter stops spinning and a connection goes idle. Nothing else comes that
// could make up for a lost wake-up.
func parkedWaitersWake(f *Fixture) {
	a, b := f.Pair()
	bystander := f.Go(func() error { return Expect(f.Ctx, b, 2, 0, 0) })
	for i := range scaled(150) {
		if i == scaled(75) { // a parked bystander changes who keeps watch
			f.Must(a.Send(f.Ctx, 2, nil))
			f.Must(bystander())
		}
		size := []int{Small, a.EagerLimit() + 1}[i%2]
		received := f.Go(func() error { return Expect(f.Ctx, b, 1, size, i) })
		pause := time.Duration(i*i%173) * time.Microsecond
		if i%15 == 0 {
			time.Sleep(pause * 40)
		}
		spin(pause)
		f.Must(a.Send(f.Ctx, 1, Pattern(size, i)))
		f.Must(received())
	}
}

func tooLong(f *Fixture, size int) {
	a, b := f.Pair()
	check := func(err error) {
		var tooLong *transport.TooLongError
		if !errors.As(err, &tooLong) || tooLong.Len != size || tooLong.BufferLen != size-1 || !errors.Is(err, io.ErrShortBuffer) {
			f.Fatalf("got %v, want a TooLongError for %d bytes in %d", err, size, size-1)
		}
	}
	short := Pattern(size, 9)
	early := f.StartRecv(b, 1, short[:size-1])
	sends := []transport.Request{
		f.StartSend(a, 1, Pattern(size, 1)), f.StartSend(a, 1, Pattern(size, 2)), f.StartSend(a, 1, Pattern(size, 3)),
	}
	status, err := early.Wait(f.Ctx)
	check(err)
	if status.Len != size {
		f.Errorf("Status.Len is %d, want %d", status.Len, size)
	}
	f.Sync(a, b)
	_, err = b.Recv(f.Ctx, 1, short[:size-1])
	check(err)
	f.Must(Verify(short, size, 9))
	f.Expect(b, 1, size, 3)
	for _, send := range sends {
		f.Wait(send)
	}
}

// onABusyConnection has each receive follow its message at once, on a connection
// that has no time to go idle. That is when a transport takes its short cuts.
func onABusyConnection(f *Fixture) {
	a, b := f.Pair()
	readOnly, got := f.Buffer(ShmReadOnly, Small, -1).Bytes, make([]byte, Small)
	blocking := func(dst []byte) (int, error) { return b.Recv(f.Ctx, 1, dst) }
	nonBlocking := func(dst []byte) (int, error) {
		r := f.StartRecv(b, 1, dst)
		defer r.Free()
		status, err := r.Wait(f.Ctx)
		return status.Len, err
	}
	for round := range scaled(200) {
		receive, size := []func([]byte) (int, error){blocking, nonBlocking}[round%2], 1+round%Small
		send := func(tag transport.Tag, seed int) { f.Must(a.Send(f.Ctx, tag, Pattern(size, seed))) }
		expect := func(seed int) {
			n, err := receive(got)
			f.Must(errors.Join(err, Verify(got[:n], size, seed)))
		}
		send(1, 1)
		_, err := receive(got[:size-1])
		f.Is("a receive that is too short", err, io.ErrShortBuffer)
		send(1, 2)
		_, err = receive(readOnly)
		f.Is("a receive into read-only memory", err, transport.ErrFault)

		send(2, 3) // another tag's message is in front
		send(1, 4)
		expect(4)
		send(2, 5) // an older message is waiting
		f.Expect(b, 2, size, 3)
		f.Expect(b, 2, size, 5)

		first := make([]byte, size)
		earlier := f.StartRecv(b, 1, first) // an older receive is waiting
		send(1, 6)
		send(1, 7)
		expect(7)
		f.Must(Verify(first[:f.Wait(earlier).Len], size, 6))
		earlier.Free()
	}
}

func smallSendCopies(f *Fixture) {
	a, b := f.Pair()
	buf := make([]byte, a.EagerLimit())
	for seed := range 3 {
		f.Must(a.Send(f.Ctx, 1, Fill(buf, seed)))
	}
	clear(buf)
	for seed := range 3 {
		f.Expect(b, 1, len(buf), seed)
	}
}

func largeSendWaits(f *Fixture) {
	a, b := f.Pair()
	send := f.StartSend(a, 1, Pattern(a.EagerLimit()+1, 1))
	f.StaysActive(send)
	f.Works(a, b)
	f.Expect(b, 1, a.EagerLimit()+1, 1)
	f.Wait(send)
}

// eagerCost is what Config.MaxUnexpectedBytes counts for a message.
func eagerCost(size int) int { return size + 256 }

func bothSendFirst(f *Fixture) {
	const limit = 1 << 20
	cfg := transport.Config{MaxUnexpectedBytes: limit}
	a, b := f.PairWith(cfg, cfg)
	size := a.EagerLimit()
	for range 3 { // the limit holds whatever credit is on its way back
		f.concurrently(2, func(i int) (err error) {
			c := []*transport.Conn{a, b}[i]
			for n := 0; n < limit/eagerCost(size) && err == nil; n++ {
				err = c.Send(f.Ctx, 1, Pattern(size, n))
			}
			for n := 0; n < limit/eagerCost(size) && err == nil; n++ {
				err = Expect(f.Ctx, c, 1, size, n)
			}
			return err
		})
	}
}

func endedContext(f *Fixture) {
	a, b := f.Pair()
	ended := Ended()
	f.Is("Send", a.Send(ended, 1, Pattern(Small, 1)), context.Canceled)
	f.Is("a large Send that nobody receives", a.Send(f.Briefly(), 1, Pattern(Large, 2)), context.DeadlineExceeded)
	_, err := b.Recv(f.Briefly(), 2, nil)
	f.Is("Recv", err, context.DeadlineExceeded)

	// None of them has left anything that could match.
	f.Must(a.Send(f.Ctx, 1, Pattern(Small, 3)))
	f.Must(a.Send(f.Ctx, 2, Pattern(Small, 4)))
	f.Sync(a, b)
	_, err = b.Recv(ended, 1, make([]byte, Small))
	f.Is("Recv", err, context.Canceled)
	f.Expect(b, 1, Small, 3)
	f.Expect(b, 2, Small, 4)
}

var tellPeer = NewClient("tell peer", func(a *Actor, c *transport.Conn) error {
	a.Say(c.Peer().PID, c.Peer().UID, c.Peer().GID)
	a.AwaitCue()
	return nil
})

func peer(f *Fixture) {
	child, c := f.Connect(tellPeer, Script{})
	want, parent := transport.Peer{Addr: c.Peer().Addr, PID: -1, UID: -1, GID: -1}, -1
	if f.Transport.SameMachine {
		want.PID, want.UID, want.GID, parent = child.PID(), os.Geteuid(), os.Getegid(), os.Getpid()
	}
	if got := c.Peer(); got != want || got.Addr == "" {
		f.Errorf("Peer is %+v, want %+v with an address", got, want)
	}
	child.Says(fmt.Sprint(parent, want.UID, want.GID))
	child.Cue()
	child.Succeeds()
}
