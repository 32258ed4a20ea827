package verbs

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"os"
	"testing"
	"time"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/internal/verbstest/standin"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// A stream is messages between two simulated cards of 400 Gb/s, 5 µs a round trip apart, in the fabric's own time.
// The processors' work takes none of that, so its figures follow from the protocol alone, and do not vary.
type stream struct {
	Size, Block        int // of a message; of its parts at both ends, if it is a list
	Messages, InFlight int
}

const linkGbps = 400

var streams = map[string]stream{
	"1MiB":          {Size: 1 << 20, Messages: 200, InFlight: 8},
	"4096x32KiB":    {Size: 4096 * 32 << 10, Block: 32 << 10, Messages: 3, InFlight: 2},
	"64KiB":         {Size: 64 << 10, Messages: 600, InFlight: 64},
	"1MiB, by ones": {Size: 1 << 20, Messages: 20, InFlight: 1},
}

// figures are for each message, and for both cards together, but for the first two.
type figures struct {
	Busy, InFlightKiB                          float64 // payload, as a part of the link's rate; the most
	Doorbells, Completions, RoundTrips, Fences float64
}

var streamer = testenv.NewChild("stream", func(args []string) error {
	fabric, err := standin.Dial()
	if err != nil {
		return err
	}
	l, err := Listen(loopback, on("to"))
	if err != nil {
		return err
	}
	from, err := Dial(context.Background(), l.Addr().String(), on("from"))
	if err != nil {
		return err
	}
	to, err := l.Accept(context.Background())
	if err != nil {
		return err
	}
	f, err := streams[args[0]].run(fabric, from, to)
	return errors.Join(err, json.NewEncoder(os.Stdout).Encode(f))
})

func (s stream) run(fabric *standin.Controls, from, to *transport.Conn) (f figures, err error) {
	layOut := func() tt.Layout { return tt.Blocks(make([]byte, 2*s.Size), s.Size, cmp.Or(s.Block, s.Size)) }
	src, dst := layOut().Fill(1), layOut()
	var requests []transport.Request
	for range s.InFlight {
		recv, recvErr := to.NewRecv(1, dst.Buf)
		send, sendErr := from.NewSend(1, src.Buf)
		if err := errors.Join(recvErr, sendErr); err != nil {
			return f, err
		}
		requests = append(requests, recv, send)
	}
	fabric.StopClock(true)
	sum := func() (c standin.Counts) {
		a, b := fabric.Counts("from"), fabric.Counts("to")
		return standin.Counts{Doorbells: a.Doorbells + b.Doorbells, Completions: a.Completions + b.Completions, Fences: a.Fences + b.Fences, MostInFlight: b.MostInFlight}
	}
	before, began := sum(), fabric.Advance()
	now, started, active := began, [2]int{}, make([]bool, len(requests))
	for ended := 0; ended < 2*s.Messages; now = fabric.Advance() {
		for i, r := range requests {
			if _, done, err := r.Test(); done && active[i] {
				if active[i], ended = false, ended+1; err != nil {
					return f, err
				}
			}
			if !active[i] && started[i%2] < s.Messages {
				active[i], started[i%2] = true, started[i%2]+1
				if err := r.Start(); err != nil {
					return f, err
				}
			}
		}
	}
	after, took, n := sum(), now-began, float64(s.Messages)
	onWire := time.Duration(8 * s.Size * s.Messages / linkGbps)
	return figures{
		Busy: float64(onWire) / float64(took), InFlightKiB: float64(after.MostInFlight >> 10),
		Doorbells: float64(after.Doorbells-before.Doorbells) / n, Completions: float64(after.Completions-before.Completions) / n,
		RoundTrips: float64(took-onWire) / float64(5*time.Microsecond) / n, Fences: float64(after.Fences-before.Fences) / n,
	}, dst.Verify(s.Size, 1)
}

func simulate(t testing.TB, name string) (f figures) {
	standin.Start(t, standin.Card{Name: "from", Profile: standin.MLX5, Gbps: linkGbps}, standin.Card{Name: "to", Profile: standin.MLX5, Gbps: linkGbps})
	cmd, stderr := streamer.Command(t, testenv.Confinement{}, name), new(bytes.Buffer)
	cmd.Stderr = stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %s", err, stderr)
	}
	check(t, json.Unmarshal(out, &f))
	return f
}

// BenchmarkSimulatedLink fails if a stream keeps the link less than 90% busy. Round trips are the time for which it carried no payload.
func BenchmarkSimulatedLink(b *testing.B) {
	for name, s := range streams {
		b.Run(name, func(b *testing.B) {
			var f figures
			for b.Loop() {
				f = simulate(b, name)
			}
			for unit, value := range map[string]float64{
				"ns/op": 0, "%-busy-simulated": 100 * f.Busy, "KiB-in-flight": f.InFlightKiB,
				"doorbells/msg": f.Doorbells, "completions/msg": f.Completions, "round-trips/msg": f.RoundTrips,
			} {
				b.ReportMetric(value, unit)
			}
			if s.InFlight > 1 && f.Busy < 0.9 {
				b.Errorf("the link is %.0f%% busy", 100*f.Busy)
			}
		})
	}
}

func TestAStreamFillsTheSimulatedLink(t *testing.T) {
	if f := simulate(t, "1MiB"); f.Busy < 0.9 || f.Fences != 0 || f.Doorbells > 8 || f.Completions > 8 {
		t.Errorf("got %+v", f)
	}
}
