package transporttest

import (
	"context"
	"errors"
	"fmt"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/transport"
)

var queueTests = []test{
	{"QueueCompletions", queueCompletions},
	{"QueueArrivals", queueArrivals},
	{"QueueServesMany", queueServesMany},
	{"QueueIdlesAndWakes", queueIdlesAndWakes},
	{"QueueMisuse", queueMisuse},
	{"QueueClose", queueClose},
}

func (f *Fixture) queue() *transport.Queue {
	q := transport.NewQueue()
	f.Cleanup(func() { _ = q.Close() })
	return q
}

// event returns the next one, which has to have a kind and a key.
func (f *Fixture) event(q *transport.Queue, kind transport.EventKind, key uint64) transport.Event {
	f.Helper()
	events := make([]transport.Event, 1)
	_, err := q.Wait(f.Ctx, events)
	if f.Must(err); events[0].Kind != kind || events[0].Key != key {
		f.Fatalf("the event is %+v, want the kind %d and the key %d", events[0], kind, key)
	}
	return events[0]
}

func (f *Fixture) noEvent(q *transport.Queue) {
	f.Helper()
	_, err := q.Wait(f.Briefly(), make([]transport.Event, 1))
	f.Is("Wait without an event", err, context.DeadlineExceeded)
}

func queueCompletions(f *Fixture) {
	a, b := f.Pair()
	q, got := f.queue(), make([]byte, Large)
	recv := f.StartRecv(b, 5, got)
	f.Must(q.Add(recv, 1))
	f.noEvent(q)
	for seed, size := range []int{Small, Large} {
		f.StartSend(a, 5, Pattern(size, seed))
		e := f.event(q, transport.EventCompleted, 1)
		if f.Must(errors.Join(e.Err, Verify(got[:e.Status.Len], size, seed))); e.Request != recv || e.Status.Tag != 5 {
			f.Errorf("the event is %+v", e)
		}
		f.Must(errors.Join(recv.Start(), q.Add(recv, 1)))
	}
	recv.Free()
	f.Is("the event of a freed request", f.event(q, transport.EventCompleted, 1).Err, transport.ErrCanceled)

	f.Must(q.Add(f.StartSend(a, 6, nil), 2)) // which has completed
	f.Must(f.event(q, transport.EventCompleted, 2).Err)

	w := f.Expose(a, transport.Bytes(Pattern(Large, 3)), access.RemoteRead)
	f.Must(q.Add(f.request(b.StartRead(w.ID(), nil, transport.Bytes(got))), 3))
	f.Must(errors.Join(f.event(q, transport.EventCompleted, 3).Err, Verify(got, Large, 3)))

	f.Must(errors.Join(q.Watch(b, 5), q.Add(f.StartRecv(b, 7, nil), 4), b.Close())) // with the message of tag 6 unreceived
	f.Is("the event after Close", f.event(q, transport.EventCompleted, 4).Err, transport.ErrClosed)
	f.Is("the last event", f.event(q, transport.EventEnded, 5).Err, transport.ErrClosed)
	f.noEvent(q)
}

func queueArrivals(f *Fixture) {
	a, b := f.Pair()
	q := f.queue()
	f.Must(a.Send(f.Ctx, 9, Pattern(Small, 9)))
	f.Sync(a, b)
	f.Must(q.Watch(b, 1))
	taken := f.StartRecv(b, 8, nil)
	f.StartSend(a, 8, nil)
	large := f.StartSend(a, 7, Pattern(Large, 7))
	arrives := func(tag transport.Tag, size int) {
		m, got := f.event(q, transport.EventArrived, 1).Message, make([]byte, size)
		_, err := m.Recv(f.Ctx, got)
		if f.Must(errors.Join(err, Verify(got, m.Len(), int(tag)))); m.Tag() != tag {
			f.Errorf("the tag is %d, want %d", m.Tag(), tag)
		}
	}
	arrives(9, Small)
	arrives(7, Large)
	f.Must(transport.WaitAll(f.Ctx, []transport.Request{taken, large}))

	f.Must(errors.Join(a.Send(f.Ctx, 6, Pattern(Small, 6)), a.Close()))
	f.ends(b, transport.ErrPeerClosed)
	arrives(6, Small)
	f.Is("the end", f.event(q, transport.EventEnded, 1).Err, transport.ErrPeerClosed)
	f.noEvent(q)
}

// queueServesMany is an echo server on one goroutine, which never waits for a single client.
func queueServesMany(f *Fixture) {
	clients, q := scaled(40), f.queue()
	var dialled, accepted []*transport.Conn
	for key := range clients {
		a, b := f.Pair()
		dialled, accepted = append(dialled, a), append(accepted, b)
		f.Must(q.Watch(b, uint64(key)))
	}
	served := f.Go(func() error { return echoThrough(f.Ctx, q, accepted) })
	f.concurrently(clients, func(i int) (err error) {
		for n := i; n < i+scaled(15) && err == nil; n++ {
			if err = dialled[i].Send(f.Ctx, 1, Pattern(mixedSize(n), n)); err == nil {
				err = Expect(f.Ctx, dialled[i], 2, mixedSize(n), n)
			}
		}
		return errors.Join(err, dialled[i].Close())
	})
	f.Must(served())
}

func echoThrough(ctx context.Context, q *transport.Queue, conns []*transport.Conn) error {
	events, buffers := make([]transport.Event, 8), make([][]byte, len(conns))
	for open := len(conns); open > 0; {
		n, err := q.Wait(ctx, events)
		for _, e := range events[:n] {
			var next transport.Request
			switch e.Request.Free(); {
			case e.Kind == transport.EventEnded:
				open--
				continue
			case e.Kind == transport.EventArrived:
				buffers[e.Key] = make([]byte, e.Message.Len())
				next, e.Err = e.Message.StartRecv(transport.Bytes(buffers[e.Key]))
			case e.Err == nil && e.Status.Tag == 1:
				next, e.Err = conns[e.Key].StartSend(2, transport.Bytes(buffers[e.Key]))
			case e.Err == nil:
				continue
			}
			err = errors.Join(err, e.Err, q.Add(next, e.Key))
		}
		if err != nil {
			return fmt.Errorf("the server: %w", err)
		}
	}
	return nil
}

func queueIdlesAndWakes(f *Fixture) {
	a, b := f.Pair()
	late, lateEnd := f.Pair()
	q := f.queue()
	f.Must(q.Watch(b, 0))
	served := f.Go(func() error { return echoThrough(f.Ctx, q, []*transport.Conn{b, lateEnd}) })
	f.GoesIdle()
	f.Must(q.Watch(lateEnd, 1))
	for _, c := range []*transport.Conn{late, a} {
		f.Must(c.Send(f.Ctx, 1, Pattern(Large, 1)))
		f.Expect(c, 2, Large, 1)
		f.GoesIdle()
	}
	f.Must(errors.Join(a.Close(), lateEnd.Close(), served()))
}

func queueMisuse(f *Fixture) {
	a, b := f.Pair()
	q := f.queue()
	f.Is("Add of a zero value", q.Add(transport.Request{}, 0), transport.ErrFreed)
	f.Is("Add before Start", q.Add(f.request(a.NewRecv(1, transport.Buf{})), 0), transport.ErrInactive)
	f.Is("Watch of nil", q.Watch(nil, 0), transport.ErrInvalid)
	f.Must(q.Watch(a, 0))
	f.Is("a second Watch", f.queue().Watch(a, 0), transport.ErrInvalid)
	_, err := q.Wait(f.Ctx, nil)
	f.Is("Wait without room", err, transport.ErrInvalid)
	f.Is("a zero Queue", new(transport.Queue).Watch(b, 0), transport.ErrClosed)

	results := make(chan error, 2)
	for range 2 {
		go func() { _, err := q.Wait(f.Ctx, make([]transport.Event, 1)); results <- err }()
	}
	f.Is("a second Wait at once", <-results, transport.ErrInvalid)
	f.Must(q.Close())
	f.Is("a Wait during Close", <-results, transport.ErrClosed)
}

func queueClose(f *Fixture) {
	a, b := f.Pair()
	q, recv := f.queue(), f.StartRecv(b, 1, nil)
	f.Must(errors.Join(q.Watch(b, 0), q.Add(recv, 0), a.Send(f.Ctx, 2, nil), a.Send(f.Ctx, 3, nil)))
	f.Sync(a, b)
	f.Must(errors.Join(q.Close(), q.Close(), a.Send(f.Ctx, 1, nil)))
	f.Is("Add", q.Add(recv, 0), transport.ErrClosed)
	f.Wait(recv)
	f.Expect(b, 2, 0, 0)

	next := f.queue()
	f.Must(next.Watch(b, 1))
	f.event(next, transport.EventArrived, 1).Message.Discard()
}
