package main

import (
	"context"
	"errors"

	"github.com/pinpool/pinpool/internal/bench"
	"github.com/pinpool/pinpool/transport"
)

// echoThroughQueue answers all connections from one goroutine.
func (s echoSpec) echoThroughQueue(ctx context.Context, listener *bench.Listener) error {
	queue, conns := transport.NewQueue(), make([]*transport.Conn, s.Job.Conns)
	defer queue.Close()
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	go func() {
		for key := range conns {
			conn, err := listener.Accept(ctx)
			if err == nil {
				conns[key] = conn.(*transport.Conn)
				err = queue.Watch(conns[key], uint64(key))
			}
			if err != nil {
				fail(err)
				return
			}
		}
	}()
	for b, events := make([]byte, s.Job.Size), make([]transport.Event, 64); ; {
		n, err := queue.Wait(ctx, events)
		if err != nil {
			return errors.Join(err, context.Cause(ctx))
		}
		for _, e := range events[:n] {
			if e.Kind == transport.EventEnded {
				return nil // The client reports a failure.
			}
			if _, err := e.Message.Recv(ctx, b); err != nil {
				return err
			}
			if err := conns[e.Key].Send(ctx, 0, b); err != nil {
				return err
			}
		}
	}
}

// callThroughQueue times rounds in which one goroutine makes a call on each connection, and then takes the replies as they come.
func (s echoSpec) callThroughQueue(ctx context.Context, conns []bench.Conn) (f figures, err error) {
	queue := transport.NewQueue()
	defer queue.Close()
	for key, conn := range conns {
		if err := queue.Watch(conn.(*transport.Conn), uint64(key)); err != nil {
			return f, err
		}
	}
	b, events := make([]byte, s.Job.Size), make([]transport.Event, 64)
	f.RoundNS, err = timeCalls(s.roundsOf(len(conns)), func() error {
		for _, conn := range conns {
			if err := conn.Send(ctx, 0, b); err != nil {
				return err
			}
		}
		for left := len(conns); left > 0; {
			n, err := queue.Wait(ctx, events)
			for i := 0; i < n && err == nil; i++ {
				if err = events[i].Err; err == nil {
					_, err = events[i].Message.Recv(ctx, b)
				}
			}
			if left -= n; err != nil {
				return err
			}
		}
		return nil
	})
	return f, err
}
