package stream_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/transport/shm"
	"github.com/pinpool/pinpool/transport/stream"
)

// A load is what a turn of a benchmark does: it makes some writes of a size, and the
// child answers each batch of them. Both ends write all that they send and check all that they read.
type load struct{ size, batch, batches int }

func BenchmarkRoundTrip(b *testing.B) {
	for _, size := range []int{64, 4 << 10} {
		b.Run(strconv.Itoa(size), func(b *testing.B) {
			l := load{size: size, batch: 1, batches: 2000}
			ours, socket, ratio := l.compare(b)
			b.ReportMetric(1e6*ours, "µs")
			b.ReportMetric(1e6*socket, "unix-µs")
			b.ReportMetric(ratio, "of-unix")
		})
	}
}

func BenchmarkBandwidth(b *testing.B) {
	for _, size := range []int{64, 4 << 10, 64 << 10, 1 << 20} {
		b.Run(strconv.Itoa(size), func(b *testing.B) {
			l := load{size: size, batch: min(128<<20/size, 20_000), batches: 1}
			ours, socket, ratio := l.compare(b)
			b.ReportMetric(float64(size)/ours/1e9, "GB/s")
			b.ReportMetric(float64(size)/socket/1e9, "unix-GB/s")
			b.ReportMetric(1/ratio, "times-unix")
		})
	}
}

// compare takes turns on a stream and on a Unix socket. It returns the medians
// of the seconds for one write, and of the stream's time over the socket's.
func (l load) compare(b *testing.B) (ours, socket, ratio float64) {
	dir := b.TempDir()
	shared, err := shm.Listen(filepath.Join(dir, "shm"), shm.Config{})
	check(err)
	sockets, err := net.Listen("unix", filepath.Join(dir, "unix"))
	check(err)
	ourConn, socketConn := l.connect(b, "shm", stream.NewListener(shared)), l.connect(b, "unix", sockets)

	var ourTimes, socketTimes, ratios []float64
	for b.Loop() {
		ours, socket = l.turn(ourConn), l.turn(socketConn)
		ourTimes, socketTimes, ratios = append(ourTimes, ours), append(socketTimes, socket), append(ratios, ours/socket)
	}
	b.ReportMetric(0, "ns/op")
	return median(ourTimes), median(socketTimes), median(ratios)
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func (l load) connect(b *testing.B, network string, listener net.Listener) net.Conn {
	defer listener.Close()
	cmd := answerer.Command(b, testenv.Confinement{}, network, listener.Addr().String(), fmt.Sprint(l.size, l.batch))
	cmd.Stderr = os.Stderr
	check(cmd.Start())
	c, err := listener.Accept()
	check(err)
	b.Cleanup(func() { _, _ = c.Close(), cmd.Wait() })
	return c
}

func (l load) turn(c net.Conn) float64 {
	buf := make([]byte, l.size)
	start := time.Now()
	for range l.batches {
		for i := range l.batch {
			check(writeFilled(c, buf, byte(i)))
		}
		check(readFilled(c, buf, 0xff))
	}
	return time.Since(start).Seconds() / float64(l.batch*l.batches)
}

var answerer = testenv.NewChild("answerer", func(args []string) error {
	var l load
	_, err := fmt.Sscan(args[2], &l.size, &l.batch)
	check(err)
	c := dialBenchmark(args[0], args[1])
	for buf := make([]byte, l.size); ; {
		for i := range l.batch {
			if err := readFilled(c, buf, byte(i)); errors.Is(err, io.EOF) {
				return c.Close()
			} else if err != nil {
				return err
			}
		}
		check(writeFilled(c, buf, 0xff))
	}
})

func dialBenchmark(network, path string) net.Conn {
	if network == "unix" {
		c, err := net.Dial(network, path)
		check(err)
		return c
	}
	c, err := shm.Dial(context.Background(), path, shm.Config{})
	check(err)
	return stream.New(c)
}

func writeFilled(c net.Conn, buf []byte, value byte) error {
	buf[0] = value
	for n := 1; n < len(buf); n *= 2 {
		copy(buf[n:], buf[:n])
	}
	_, err := c.Write(buf)
	return err
}

func readFilled(c net.Conn, buf []byte, value byte) error {
	if _, err := io.ReadFull(c, buf); err != nil {
		return err
	}
	if bytes.Count(buf, []byte{value}) != len(buf) {
		return errors.New("the bytes have changed on their way")
	}
	return nil
}
