package bench

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/pinpool/pinpool/internal/bench/worker"
)

// The service is written as Go programs usually are, and is the same over both transports. It must stay free of
// tuning, such as yielding, binding or reusing buffers: it is there to show what a program gets without any.

const (
	maxClients = 10_000

	// A request starts with the numbers of its client and of its call, so no other reply passes for its own.
	minCallSize Size = 8
	maxCallSize      = GiB
)

// ServiceTransports are those that the service runs over.
var ServiceTransports = []Transport{SharedMemory, UnixSocket}

// A ServiceCase is one row of the service benchmark.
type ServiceCase struct {
	Transport Transport     `json:"transport"`
	Clients   int           `json:"clients"`
	Size      Size          `json:"size"` // of a request, and of its reply
	Time      time.Duration `json:"time_ns"`
}

func (c ServiceCase) String() string {
	return fmt.Sprintf("%s, %d clients, %v", c.Transport, c.Clients, c.Size)
}

// A ServiceResult is what was measured for a ServiceCase.
type ServiceResult struct {
	ServiceCase
	CallsPerSecond float64 `json:"calls_per_second"`
	MedianNS       float64 `json:"median_ns"` // of a whole call
	P99NS          float64 `json:"p99_ns"`
}

// Validate returns an error if c cannot run.
func (c ServiceCase) Validate() error {
	switch {
	case c.Clients < 1 || c.Clients > maxClients:
		return fmt.Errorf("cannot run %d clients; use 1 to %d", c.Clients, maxClients)
	case c.Size < minCallSize || c.Size > maxCallSize:
		return fmt.Errorf("cannot make calls of %v; use %v to %v", c.Size, minCallSize, maxCallSize)
	case c.Time <= 0:
		return fmt.Errorf("cannot measure for %v; give a time above zero", c.Time)
	}
	const buffers = 16 // for each client, in both processes, with the garbage
	return cmp.Or(OneOf("transport", c.Transport, ServiceTransports), checkMemory(c, Heap, buffers*c.Clients*int(c.Size)))
}

type serviceSpec struct {
	Case ServiceCase
	Link Link
}

var (
	serviceServer  = worker.Define("service", serveCalls)
	serviceClients = worker.Define("clients", runClients)
)

// Run measures c between two new processes. The program must call worker.Main.
func (c ServiceCase) Run(ctx context.Context, quick bool) (r ServiceResult, err error) {
	if quick {
		c.Time /= 10
	}
	spec := serviceSpec{c, Link{Transport: c.Transport}}
	remove, err := spec.Link.Local()
	if err != nil {
		return r, err
	}
	defer remove()
	server, err := serviceServer.Start(ctx, worker.AnyCPU, spec)
	if err != nil {
		return r, err
	}
	if _, err := server.Next(); err != nil {
		return r, errors.Join(ctx.Err(), server.Stop())
	}
	clients, err := serviceClients.Start(ctx, worker.AnyCPU, spec)
	if err != nil {
		return r, errors.Join(err, server.Stop())
	}
	r, _ = clients.Next() // Wait returns its error.
	return r, errors.Join(clients.Wait(), server.Stop(), ctx.Err())
}

// serveCalls sends each request back as its reply, until ctx ends or a connection fails.
func serveCalls(ctx context.Context, s serviceSpec, listening func(addr string) error) error {
	listener, err := s.Link.Listen()
	if err != nil {
		return err
	}
	defer listener.Close()
	if err := listening(listener.Addr); err != nil {
		return err
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	for {
		conn, err := listener.Accept(ctx)
		if err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		go answerCalls(ctx, framed(conn), s.Case.Size, fail)
	}
}

func answerCalls(ctx context.Context, conn Conn, size Size, fail func(error)) {
	defer conn.Close()
	for {
		request := make([]byte, size)
		n, err := conn.Recv(ctx, dataTag, request)
		if err != nil {
			if !errors.Is(err, io.EOF) {
				fail(err)
			}
			return
		}
		go func() {
			if conn.Send(ctx, dataTag, request[:n]) != nil {
				conn.Close() // The client reports it, unless it has left with all its replies.
			}
		}()
	}
}

func runClients(ctx context.Context, s serviceSpec, report func(ServiceResult) error) error {
	conns := make([]Conn, s.Case.Clients)
	for i := range conns {
		conn, err := s.Link.Dial(ctx)
		if err != nil {
			return fmt.Errorf("connection %d: %w", i+1, err)
		}
		defer conn.Close()
		conns[i] = framed(conn)
	}
	r, err := s.Case.measure(ctx, conns)
	if err != nil {
		return err
	}
	return report(r)
}

// measure runs a client on each connection. The calls that end in a first fifth of c.Time only warm up.
func (c ServiceCase) measure(ctx context.Context, conns []Conn) (ServiceResult, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var callers sync.WaitGroup
	times, start := make([][]time.Duration, len(conns)), time.Now().Add(c.Time/5)
	for i, conn := range conns {
		client := client{id: uint32(i), conn: conn, size: c.Size, replies: make(chan []byte, 1)}
		go func() { fail(client.readReplies(ctx)) }()
		callers.Go(func() {
			var err error
			if times[i], err = client.callFor(ctx, start, c.Time); err != nil {
				fail(err)
			}
		})
	}
	callers.Wait()
	elapsed, all := time.Since(start), slices.Concat(times...)
	if err := context.Cause(ctx); err != nil {
		return ServiceResult{}, err
	}
	slices.Sort(all)
	return ServiceResult{
		ServiceCase:    c,
		CallsPerSecond: math.Round(float64(len(all)) / elapsed.Seconds()),
		MedianNS:       float64(all[len(all)/2]),
		P99NS:          float64(all[len(all)*99/100]),
	}, nil
}

// A client has a goroutine that reads its connection, and one that makes calls.
type client struct {
	id      uint32
	conn    Conn
	size    Size
	replies chan []byte
}

func (c client) readReplies(ctx context.Context) error {
	for {
		reply := make([]byte, c.size)
		n, err := c.conn.Recv(ctx, dataTag, reply)
		if err != nil {
			return fmt.Errorf("waiting for a reply: %w", err)
		}
		select {
		case c.replies <- reply[:n]:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (c client) call(ctx context.Context, request []byte) ([]byte, error) {
	if err := c.conn.Send(ctx, dataTag, request); err != nil {
		return nil, err
	}
	select {
	case reply := <-c.replies:
		return reply, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// callFor makes calls until d after start, and returns the times of those that end after start: at least one.
func (c client) callFor(ctx context.Context, start time.Time, d time.Duration) (times []time.Duration, err error) {
	request := make([]byte, c.size)
	paint(request)
	binary.LittleEndian.PutUint32(request, c.id)
	for serial, now := uint32(0), time.Since(start); len(times) == 0 || now < d; serial++ {
		binary.LittleEndian.PutUint32(request[4:], serial)
		reply, err := c.call(ctx, request)
		if err != nil {
			return nil, err
		}
		if !bytes.Equal(reply, request) {
			return nil, errCorrupt
		}
		began := now
		if now = time.Since(start); now >= 0 {
			times = append(times, now-began)
		}
	}
	return times, nil
}
