package bench

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/pinpool/pinpool/internal/bench/worker"
)

// dialPatience is how long a leader tries to reach a follower that was started at about the same time.
const dialPatience = 30 * time.Second

// Serve waits at link.Addr for one leader and follows its plan. It calls listening with the address.
func Serve(ctx context.Context, link Link, listening func(addr string) error) error {
	listener, err := link.Listen()
	if err != nil {
		return err
	}
	defer listener.Close()
	if err := listening(listener.Addr); err != nil {
		return err
	}
	conn, err := listener.Accept(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	listener.Close()
	return follow(ctx, conn, link)
}

// Connect leads plan against the process that serves link.Addr.
func Connect(ctx context.Context, link Link, plan Plan, report func(SendResult) error) error {
	return lead(ctx, link, plan, dialPatience, report)
}

type leaderSpec struct {
	Link Link
	Plan Plan
}

var (
	follower = worker.Define("receiver", Serve)
	leader   = worker.Define("sender", func(ctx context.Context, s leaderSpec, report func(SendResult) error) error {
		return lead(ctx, s.Link, s.Plan, 0, report)
	})
)

// Local runs plan between two new processes, which are bound to cpus. The program must call worker.Main.
func Local(ctx context.Context, link Link, plan Plan, cpus [2]worker.CPU, report func(SendResult) error) error {
	remove, err := link.Local()
	if err != nil {
		return err
	}
	defer remove()
	receiver, err := follower.Start(ctx, cpus[1], link)
	if err != nil {
		return err
	}
	if link.Addr, err = receiver.Next(); err != nil {
		return errors.Join(ctx.Err(), receiver.Stop())
	}
	sender, err := leader.Start(ctx, cpus[0], leaderSpec{link, plan})
	if err != nil {
		return errors.Join(err, receiver.Stop())
	}

	var result SendResult
	for err == nil {
		if result, err = sender.Next(); err == nil {
			remove()
			err = report(result)
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	_ = sender.Stop() // Next has returned its error, unless report's came first.

	if err != nil {
		// When one end fails, the other only sees it hang up. So give the receiver a moment to tell its side.
		defer time.AfterFunc(time.Second, receiver.Cancel).Stop()
	}
	other := receiver.Wait()
	if other != nil && errors.Is(other, errors.Unwrap(err)) {
		return errors.Join(ctx.Err(), errors.Unwrap(err)) // Both had the same trouble.
	}
	return errors.Join(ctx.Err(), err, other)
}

// CPUs returns the CPUs for Local: the first two cores if bind is set, and otherwise any.
func CPUs(bind bool) ([2]worker.CPU, error) {
	if !bind {
		return [2]worker.CPU{worker.AnyCPU, worker.AnyCPU}, nil
	}
	cores, err := worker.Cores()
	if err != nil {
		return [2]worker.CPU{}, err
	}
	return [2]worker.CPU{cores[0], cores[min(1, len(cores)-1)]}, nil
}
