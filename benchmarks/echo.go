package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/bench"
	"github.com/pinpool/pinpool/internal/bench/worker"
)

// The echo benchmarks have a server with a goroutine for each connection, or with a queue, and a client.

type echoSpec struct {
	Job  job
	Link bench.Link
	Time time.Duration
}

// settleTime lets connections that have just been used go to sleep.
const settleTime = 200 * time.Millisecond

var echoServer = worker.Define("server", func(ctx context.Context, s echoSpec, listening func(addr string) error) error {
	listener, err := s.Link.Listen()
	if err != nil {
		return err
	}
	defer listener.Close()
	if err := listening(listener.Addr); err != nil {
		return err
	}
	if s.Job.Bench == queueBench {
		return s.echoThroughQueue(ctx, listener)
	}
	for {
		conn, err := listener.Accept(ctx)
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close() // The client reports the failure.
			for b := make([]byte, s.Job.Size); ; {
				if _, err := conn.Recv(ctx, 0, b); err != nil || conn.Send(ctx, 0, b) != nil {
					return
				}
			}
		}()
	}
})

// echoClient reports empty figures when its connections are up, and its results after the spec's time.
var echoClient = worker.Define("client", func(ctx context.Context, s echoSpec, report func(figures) error) error {
	conns := make([]bench.Conn, s.Job.Conns)
	b := make([]byte, s.Job.Size)
	for i := range conns {
		conn, err := s.Link.Dial(ctx)
		if err == nil {
			err = roundTrip(ctx, conn, b)
		}
		if err != nil {
			return fmt.Errorf("connection %d: %w", i+1, err)
		}
		conns[i] = conn
	}
	time.Sleep(settleTime)
	if err := report(figures{}); err != nil {
		return err
	}
	f, err := s.call(ctx, conns)
	if err == nil {
		err = report(f)
	}
	if err == nil {
		<-ctx.Done() // The connections stay open while the processes are looked at.
	}
	runtime.KeepAlive(conns)
	return err
})

func roundTrip(ctx context.Context, conn bench.Conn, b []byte) error {
	if err := conn.Send(ctx, 0, b); err != nil {
		return err
	}
	_, err := conn.Recv(ctx, 0, b)
	return err
}

// call has each caller use its share of the connections in turn, until the time is up.
func (s echoSpec) call(ctx context.Context, conns []bench.Conn) (figures, error) {
	switch {
	case s.Job.Bench == queueBench:
		return s.callThroughQueue(ctx, conns)
	case s.Job.Bench == windowsBench:
		return s.timeWindows(ctx, conns[0])
	case s.Job.Callers == 0:
		time.Sleep(s.Time)
		return figures{}, nil
	}
	trips, errs := make([][]float64, s.Job.Callers), make([]error, s.Job.Callers)
	var callers sync.WaitGroup
	start, share := time.Now(), len(conns)/s.Job.Callers
	for i := range s.Job.Callers {
		callers.Go(func() { trips[i], errs[i] = s.callInTurn(ctx, conns[i*share:][:share], start) })
	}
	callers.Wait()
	elapsed, all := time.Since(start), slices.Concat(trips...)
	if err := cmp.Or(errs...); err != nil {
		return figures{}, err
	}
	return figures{
		LatencyNS:      bench.Median(all) / 2,
		BytesPerSecond: 2 * float64(len(all)) * float64(s.Job.Size) / elapsed.Seconds(),
	}, nil
}

// roundsOf is how many rounds of some steps, a microsecond each, make a batch of timeCalls that suits the spec's time.
func (s echoSpec) roundsOf(steps int) int { return 1 + int(s.Time.Microseconds())/40/steps }

// callInTurn returns the nanoseconds of each round trip.
func (s echoSpec) callInTurn(ctx context.Context, conns []bench.Conn, start time.Time) (trips []float64, err error) {
	b := make([]byte, s.Job.Size)
	for now := time.Duration(0); now < s.Time; {
		time.Sleep(time.Duration(s.Job.PauseMS) * time.Millisecond)
		sent := time.Since(start)
		if err := roundTrip(ctx, conns[len(trips)%len(conns)], b); err != nil {
			return nil, err
		}
		now = time.Since(start)
		trips = append(trips, float64(now-sent))
	}
	return trips, nil
}

func measureEcho(ctx context.Context, j job, quick bool) (f figures, err error) {
	spec := echoSpec{Job: j, Link: j.link(), Time: time.Second}
	if quick {
		spec.Time /= 10
	}
	cpus, err := bench.CPUs(j.OneCore)
	if err != nil {
		return f, err
	}
	remove, err := spec.Link.Local()
	if err != nil {
		return f, err
	}
	defer remove()

	server, err := echoServer.Start(ctx, cpus[0], spec)
	if err != nil {
		return f, err
	}
	defer func() { err = errors.Join(err, server.Stop()) }()
	if _, err := server.Next(); err != nil {
		return f, errors.New("the server did not start")
	}
	empty, err := readStatus(server.PID())
	if err != nil {
		return f, err
	}
	client, err := echoClient.Start(ctx, cpus[1], spec)
	if err != nil {
		return f, err
	}
	defer func() { _ = client.Stop() }() // Next returns its errors.
	if _, err := client.Next(); err != nil {
		return f, err
	}

	serverUse, clientUse := meterCPU(server.PID()), meterCPU(client.PID())
	if f, err = client.Next(); err != nil {
		return f, err
	}
	serverShare, serverErr := serverUse()
	clientShare, clientErr := clientUse()
	full, err := readStatus(server.PID())
	f.CPUPercent = 100 * max(serverShare, clientShare)
	f.ServerThreads, f.ConnBytes = full.threads, 1024*(full.residentKiB-empty.residentKiB)/float64(j.Conns)
	return f, errors.Join(serverErr, clientErr, err)
}

// meterCPU returns a function that gives the share of one core that a process has used since.
func meterCPU(pid int) func() (float64, error) {
	clock := int32(^pid<<3 | 2) // as clock_getcpuclockid makes it
	var before, after unix.Timespec
	start, err := time.Now(), unix.ClockGettime(clock, &before)
	return func() (float64, error) {
		err := cmp.Or(err, unix.ClockGettime(clock, &after))
		return float64(after.Nano()-before.Nano()) / float64(time.Since(start)), os.NewSyscallError("clock_gettime", err)
	}
}

type status struct{ residentKiB, threads float64 }

func readStatus(pid int) (s status, err error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return s, err
	}
	for field, value := range map[string]*float64{"VmRSS": &s.residentKiB, "Threads": &s.threads} {
		_, rest, _ := strings.Cut(string(text), "\n"+field+":")
		if _, err := fmt.Sscan(rest, value); err != nil {
			return s, fmt.Errorf("%s of process %d: %w", field, pid, err)
		}
	}
	return s, nil
}
