package tcp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/pinpool/pinpool/internal/testenv"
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

// A load is a turn: some rounds, each of some messages and a short reply.
type load struct{ size, count, rounds int }

func (l load) run(e end, leads bool) (err error) {
	for data, i := make([]byte, l.size), 0; i < l.rounds && err == nil; i++ {
		err = errors.Join(e(data, l.count, leads), e(data[:8], 1, !leads))
	}
	return err
}

// follow takes turns on a bare connection and on pinpool's, until the first is closed.
func (l load) follow(bareAddress, address string) error {
	socket, err := net.Dial("tcp", bareAddress)
	if err != nil {
		return err
	}
	defer socket.Close()
	conn, err := Dial(context.Background(), address, Config{})
	if err != nil {
		return err
	}
	defer conn.Close()
	for theirs, ours := bare(socket), messages(conn); err == nil; {
		if err = l.run(theirs, false); err == nil {
			err = l.run(ours, false)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

var follower = testenv.NewChild("follower", func(args []string) error {
	var l load
	if _, err := fmt.Sscan(args[2], &l.size, &l.count, &l.rounds); err != nil {
		return err
	}
	return l.follow(args[0], args[1])
})

// compare returns the median of pinpool's time over that of a bare connection, in alternating turns on loopback.
func (l load) compare(b *testing.B, processes int) float64 {
	must := func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	sockets, err := net.Listen("tcp", loopback)
	must(err)
	defer sockets.Close()
	listener, err := Listen(loopback, Config{})
	must(err)
	defer listener.Close()

	follow := func() error { return l.follow(sockets.Addr().String(), listener.Addr().String()) }
	if processes == 2 {
		cmd := follower.Command(b, testenv.Confinement{}, sockets.Addr().String(), listener.Addr().String(), fmt.Sprint(l.size, l.count, l.rounds))
		cmd.Stderr, follow = os.Stderr, cmd.Run
	}
	followed := make(chan error, 1)
	go func() { followed <- follow() }()
	socket, err := sockets.Accept()
	must(err)
	conn, err := listener.Accept(b.Context())
	must(err)

	seconds := func(e end) float64 {
		began := time.Now()
		must(l.run(e, true))
		return time.Since(began).Seconds()
	}
	var ratios []float64
	for theirs, ours := bare(socket), messages(conn); b.Loop(); {
		bareTime := seconds(theirs)
		ratios = append(ratios, seconds(ours)/bareTime)
	}
	must(errors.Join(socket.Close(), <-followed, conn.Close()))
	b.ReportMetric(0, "ns/op")
	return slices.Sorted(slices.Values(ratios))[len(ratios)/2]
}

func inOneProcessAndTwo(b *testing.B, ratio func(b *testing.B, processes int) float64) {
	for _, processes := range []int{1, 2} {
		b.Run(fmt.Sprint("processes=", processes), func(b *testing.B) { b.ReportMetric(ratio(b, processes), "of-bare") })
	}
}

func BenchmarkLatency8B(b *testing.B) { inOneProcessAndTwo(b, load{8, 1, 3000}.compare) }

func BenchmarkBandwidth1MiB(b *testing.B) {
	inOneProcessAndTwo(b, func(b *testing.B, processes int) float64 { return 1 / load{1 << 20, 16, 10}.compare(b, processes) })
}
