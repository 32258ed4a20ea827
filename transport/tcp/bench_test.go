package tcp

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/pinpool/pinpool/transport"
)

// An end moves some messages of b's size, all at once as far as it can.
type end func(b []byte, count int, sending bool) error

func bare(c net.Conn) end {
	return func(b []byte, count int, sending bool) (err error) {
		for ; count > 0 && err == nil; count-- {
			if sending {
				_, err = c.Write(b)
			} else {
				_, err = io.ReadFull(c, b)
			}
		}
		return err
	}
}

func messages(c *transport.Conn) end {
	var requests []transport.Request
	return func(b []byte, count int, sending bool) (err error) {
		start := c.StartRecv
		if requests = requests[:0]; sending {
			start = c.StartSend
		}
		for range count {
			r, startErr := start(1, transport.Bytes(b))
			requests, err = append(requests, r), errors.Join(err, startErr)
		}
		err = errors.Join(err, transport.WaitAll(context.Background(), requests))
		for _, r := range requests {
			r.Free()
		}
		return err
	}
}

// turn times rounds of some messages and a short reply.
func turn(b *testing.B, ends [2]end, size, count, rounds int) float64 {
	run := func(e end, leads bool) (err error) {
		for data, i := make([]byte, size), 0; i < rounds && err == nil; i++ {
			err = errors.Join(e(data, count, leads), e(data[:8], 1, !leads))
		}
		return err
	}
	began, followed := time.Now(), make(chan error)
	go func() { followed <- run(ends[1], false) }()
	if err := errors.Join(run(ends[0], true), <-followed); err != nil {
		b.Fatal(err)
	}
	return time.Since(began).Seconds()
}

// compare returns the median of pinpool's time over that of a bare connection, in alternating turns on loopback.
func compare(b *testing.B, size, count, rounds int) float64 {
	must := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	sockets, err := net.Listen("tcp", loopback)
	must(err)
	x, err := net.Dial("tcp", sockets.Addr().String())
	must(err)
	defer x.Close()
	y, err := sockets.Accept()
	must(err)
	defer y.Close()
	l, err := NewListener(sockets, Config{})
	must(err)
	defer l.Close()
	client, err := Dial(b.Context(), l.Addr().String(), Config{})
	must(err)
	defer client.Close()
	server, err := l.Accept(b.Context())
	must(err)
	defer server.Close()

	var ratios []float64
	for b.Loop() {
		ratios = append(ratios, turn(b, [2]end{messages(client), messages(server)}, size, count, rounds)/turn(b, [2]end{bare(x), bare(y)}, size, count, rounds))
	}
	b.ReportMetric(0, "ns/op")
	return slices.Sorted(slices.Values(ratios))[len(ratios)/2]
}

func BenchmarkLatency8B(b *testing.B)     { b.ReportMetric(compare(b, 8, 1, 3000), "of-bare") }
func BenchmarkBandwidth1MiB(b *testing.B) { b.ReportMetric(1/compare(b, 1<<20, 16, 10), "of-bare") }
