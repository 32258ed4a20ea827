package transporttest

import (
	"errors"
	"runtime"
	"time"

	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/transport"
)

var requestTests = []test{
	{"Persistent", func(f *Fixture) { f.smallAndLarge(persistent) }},
	{"RequestStates", requestStates},
	{"TestMakesProgress", func(f *Fixture) { f.smallAndLarge(testMakesProgress) }},
	{"FinishesUnattended", finishesUnattended},
	{"StaysAwakeAfterAQuickReceive", staysAwakeAfterAQuickReceive},
	{"FreeUnderARestartingWaiter", freeUnderARestartingWaiter},
	{"SeveralWaiters", severalWaiters},
	{"CancelReceive", func(f *Fixture) { f.smallAndLarge(cancelReceive) }},
	{"CancelSend", cancelSend},
	{"CancelRaces", cancelRaces},
	{"StaleBuffer", staleBuffer},
}

func persistent(f *Fixture, size int) {
	a, b := f.Pair()
	for _, kind := range []Kind{Heap, Anonymous, Pool, Shm} {
		src, dst := f.Buffer(kind, size, 0).Bytes, f.Buffer(kind, size, 0).Bytes
		send, recv := f.request(a.NewSend(1, transport.Bytes(src))), f.request(b.NewRecv(1, transport.Bytes(dst)))
		for round := 1; round <= 4; round++ {
			Fill(src, round)
			f.Must(errors.Join(send.Start(), recv.Start()))
			f.Must(Verify(dst[:f.Wait(recv).Len], size, round))
			if first, again := f.Wait(send), f.Wait(send); first != again || first.Len != size {
				f.Fatalf("Wait gave %+v, then %+v", first, again)
			}
		}
		send.Free()
		recv.Free()
	}
}

func requestStates(f *Fixture) {
	a, b := f.Pair()
	r := f.request(b.NewRecv(1, transport.Buf{}))
	f.Fails(r, transport.ErrInactive)
	r.Cancel()
	f.Must(r.Start())
	f.Is("a second Start", r.Start(), transport.ErrActive)
	f.StaysActive(r)
	if _, done, err := r.Test(); done || err != nil {
		f.Fatalf("after a Wait that timed out, Test gives %v, %v", done, err)
	}
	f.Must(a.Send(f.Ctx, 1, nil))
	f.Wait(r)
	r.Cancel()
	f.Wait(r) // it was too late to cancel

	r.Free()
	next := f.StartRecv(b, 1, nil) // may well reuse what r had
	for _, gone := range []transport.Request{r, {}} {
		gone.Cancel()
		gone.Free()
		f.Is("Start", gone.Start(), transport.ErrFreed)
		f.Fails(gone, transport.ErrFreed)
		_, _, err := gone.Test()
		f.Is("Test", err, transport.ErrFreed)
	}
	f.Must(a.Send(f.Ctx, 1, nil))
	f.Wait(next)
}

func testMakesProgress(f *Fixture, size int) {
	a, b := f.Pair()
	got := make([]byte, size)
	for _, r := range []transport.Request{f.StartRecv(b, 1, got), f.StartSend(a, 1, Pattern(size, 1))} {
		f.Eventually(func() error {
			status, done, err := r.Test()
			f.Must(err)
			if !done || status.Len != size {
				return errors.New("the request never tests as done")
			}
			return nil
		})
	}
	f.Must(Verify(got, size, 1))
}

// finishesUnattended makes no call at one end while the other waits for it.
func finishesUnattended(f *Fixture) {
	const count = 300 // more than a link holds
	for _, idle := range []time.Duration{0, Moment} {
		a, b := f.Pair()
		time.Sleep(idle)
		for i := range count {
			f.StartSend(a, 1, Pattern(a.EagerLimit(), i))
		}
		f.StartSend(a, 1, Pattern(Large, count))
		for i := range count {
			f.Expect(b, 1, a.EagerLimit(), i)
		}
		f.Expect(b, 1, Large, count)

		time.Sleep(idle)
		got := make([]byte, Large)
		recv := f.StartRecv(a, 2, got)
		time.Sleep(idle)
		f.Must(b.Send(f.Ctx, 2, Pattern(Large, 1)))
		f.Must(Verify(got[:f.Wait(recv).Len], Large, 1))
	}
}

// staysAwakeAfterAQuickReceive has a call on an idle connection take a message
// before the wake-up for it is seen. The next message needs a wake-up of its own.
func staysAwakeAfterAQuickReceive(f *Fixture) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	for _, kind := range []Kind{Heap, Pool} {
		a, b := f.Pair()
		size := a.EagerLimit() + 1
		src, got := f.Buffer(kind, size, 1).Bytes, make([]byte, size)
		time.Sleep(Moment)
		f.StartSend(a, 1, src)
		_, err := b.Recv(f.Ctx, 1, got)
		f.Must(err)
		f.StartRecv(b, 1, got)
		f.Must(a.Send(f.Ctx, 1, src))
	}
}

// freeUnderARestartingWaiter stops a receive loop from outside while a message
// is arriving. No further message comes, so Free must not wait for one.
func freeUnderARestartingWaiter(f *Fixture) {
	const size = 24 << 20
	a, b := f.Pair()
	src, dst := f.Buffer(Anonymous, size, 1).Bytes, f.Buffer(Anonymous, size, 0).Bytes
	for round := range scaled(10) {
		tag := transport.Tag(round)
		r := f.StartRecv(b, tag, dst)
		loop := f.Go(func() (err error) {
			for err == nil {
				if _, err = r.Wait(f.Ctx); givenUp(err) {
					err = r.Start()
				}
			}
			return err
		})
		send := f.StartSend(a, tag, src)
		spin(time.Duration(round) * 100 * time.Microsecond)
		f.Must(f.Go(func() error { r.Free(); return nil })())
		f.Is("the loop", loop(), transport.ErrFreed)
		send.Free()
	}
}

func severalWaiters(f *Fixture) {
	a, b := f.Pair()
	r := f.request(b.NewRecv(1, transport.Buf{}))
	for _, end := range []struct {
		by   func()
		want error
	}{
		{func() { f.Must(a.Send(f.Ctx, 1, nil)) }, nil},
		{r.Cancel, transport.ErrCanceled},
	} {
		f.Must(r.Start())
		var waiters []func() error
		for range 5 {
			waiters = append(waiters, f.Go(func() error {
				_, err := r.Wait(f.Ctx)
				return err
			}))
		}
		f.StaysActive(r)
		end.by()
		for _, result := range waiters {
			f.Is("Wait", result(), end.want)
		}
	}
}

func cancelReceive(f *Fixture, size int) {
	a, b := f.Pair()
	untouched, got := Pattern(size, -1), make([]byte, size)
	cancelled, freed, kept := f.StartRecv(b, 1, untouched), f.StartRecv(b, 1, untouched), f.StartRecv(b, 1, got)
	cancelled.Cancel()
	freed.Free()
	f.Fails(cancelled, transport.ErrCanceled)
	f.Must(a.Send(f.Ctx, 1, Pattern(size, 1)))
	f.Must(Verify(got[:f.Wait(kept).Len], size, 1))
	f.Must(Verify(untouched, size, -1))

	f.Must(cancelled.Start())
	f.Must(a.Send(f.Ctx, 1, Pattern(size, 2)))
	f.Must(Verify(untouched[:f.Wait(cancelled).Len], size, 2))
}

func cancelSend(f *Fixture) {
	a, b := f.Pair()
	src := Pattern(Large, 1)
	send := f.request(a.NewSend(1, transport.Bytes(src)))
	for range scaled(1500) { // more than can be announced at once
		f.Must(send.Start())
		send.Cancel()
		f.Fails(send, transport.ErrCanceled)
	}
	Fill(src, 2)
	f.Must(send.Start())
	f.Sync(a, b)
	f.Expect(b, 1, Large, 2)
	f.Wait(send)
}

// cancelRaces cancels one end or both at every stage of a transfer, and takes
// the buffers back at once.
func cancelRaces(f *Fixture) {
	const size = 4 * Large
	a, b := f.Pair()
	for _, kind := range []Kind{Anonymous, Pool} {
		src, dst := f.Buffer(kind, size, 0).Bytes, f.Buffer(kind, size, 0).Bytes
		for round := range scaled(60) {
			tag := transport.Tag(round)
			recv, send := f.StartRecv(b, tag, dst), f.StartSend(a, tag, Fill(src, round))
			for range round / 2 {
				_, _, _ = recv.Test()
				_, _, _ = send.Test()
			}
			if round%2 == 0 {
				send.Cancel()
				Fill(src, -1)
				f.Sync(a, b)
			}
			recv.Cancel()
			_, received := recv.Wait(f.Ctx)
			if received == nil {
				f.Must(Verify(dst, size, round))
			}
			Fill(dst, -2)
			send.Cancel()
			_, sent := send.Wait(f.Ctx)
			if sent == nil && received != nil || !givenUp(sent) || !givenUp(received) {
				f.Fatalf("round %d: the send ended with %v, and the receive with %v", round, sent, received)
			}
			send.Free()
			recv.Free()
			f.Sync(a, b)
			f.Must(Verify(dst, size, -2))
		}
	}
}

// givenUp reports whether err is nil or one that cancelling can cause.
func givenUp(err error) bool {
	return err == nil || errors.Is(err, transport.ErrCanceled) ||
		errors.Is(err, transport.ErrWithdrawn) || errors.Is(err, transport.ErrRefused)
}

func staleBuffer(f *Fixture) {
	if f.Transport.Path(Pool)&transport.PathPipelined != 0 {
		f.Skip("the transport may copy a pool's buffers, and then keeps no entry that could go stale")
	}
	a, b := f.Pair()
	pool, err := mpool.New(mpool.Config{})
	f.Must(err)
	src, err := pool.Alloc(Large)
	f.Must(err)
	send := f.request(a.NewSend(1, transport.Bytes(Fill(src.Bytes(), 1))))
	f.Must(send.Start())
	f.Expect(b, 1, Large, 1)
	f.Wait(send)
	src.Free()
	f.Must(pool.Close())
	f.Is("Start", send.Start(), transport.ErrStale)
	send.Free()
	f.Works(a, b)
}
