package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/pinpool/pinpool/transport"
)

func TestParseSizes(t *testing.T) {
	got, err := ParseSizes([]string{"0", "8", "4096B", "4KiB", "1m", "2 GiB", "3B .. 13B "})
	if want := []Size{0, 8, 4096, 4096, MiB, 2 * GiB, 3, 6, 12}; err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
	for _, bad := range []string{"", "KiB", "-1", "1.5M", "1MB", "8..4", "0..8", "1..", "9999999999GiB"} {
		if got, err := ParseSizes([]string{bad}); err == nil {
			t.Errorf("%q gave %v", bad, got)
		}
	}
}

func TestFormat(t *testing.T) {
	got := fmt.Sprintln(Size(0), Size(1025), 3*MiB, FormatTime(67), FormatTime(999.7), FormatTime(2.5e6), FormatRate(123.4e9))
	if want := "0 B 1025 B 3 MiB 67.0 ns 1.00 µs 2.50 ms 123 GB/s\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestRounds(t *testing.T) {
	sh := shape{size: 1000, count: 64}
	// Every round takes perRound, but for those of the warm-up batch.
	run := func(p Plan, perRound float64) (rounds []int, total float64) {
		got, err := p.timeRounds(sh, func(n int) (float64, error) {
			seconds := perRound * float64(n)
			if rounds = append(rounds, n); len(rounds) == 1 {
				seconds *= 2
			}
			total += seconds
			return seconds, nil
		})
		if err != nil || got != perRound {
			t.Errorf("%+v: a round takes %v, %v; want %v", p, got, err, perRound)
		}
		return rounds, total
	}
	if rounds, _ := run(Plan{}, 1); !slices.Equal(rounds, slices.Repeat([]int{627}, 10)) {
		t.Errorf("in full, the batches are %v; the peers' are ten of 627", rounds)
	}
	if rounds, _ := run(Plan{Quick: true}, 1); !slices.Equal(rounds, slices.Repeat([]int{5}, 10)) {
		t.Errorf("quickly, the batches are %v; the peers' are ten of 5", rounds)
	}
	if rounds, total := run(Plan{MaxTime: 2 * time.Second}, 1.0/1024); total > 1.1 || len(rounds) < batches {
		t.Errorf("under a limit, the batches %v take %v s", rounds, total)
	}
	if rounds, _ := run(Plan{MaxTime: time.Second}, 4); !slices.Equal(rounds, []int{1, 1}) {
		t.Errorf("with rounds above the limit, the batches are %v", rounds)
	}
	sh.touch = true
	if rounds, _ := run(Plan{}, 1); !slices.Equal(rounds, slices.Repeat([]int{158}, 10)) {
		t.Errorf("touched, the batches are %v; the peers' are ten of 158", rounds)
	}
}

func TestUsualPathIsReported(t *testing.T) {
	var f flow
	for _, path := range []transport.Path{transport.PathMapped, transport.PathPipelined, transport.PathPipelined, transport.PathPipelined, transport.PathMapped} {
		f.paths.add(transport.Status{Path: path})
	}
	var r SendResult
	if r.noteReceiver(f.usualStatus()); r.Path != "pipelined" || r.Fallback != "" || !strings.Contains(r.explain(), "measured") {
		t.Errorf("%+v: %s", r, r.explain())
	}
}

// A faultyConn damages the last byte of one of the data messages that it receives.
type faultyConn struct {
	Conn
	countdown int
}

func (c *faultyConn) Recv(ctx context.Context, tag transport.Tag, b []byte) (int, error) {
	n, err := c.Conn.Recv(ctx, tag, b)
	if tag == dataTag && n > 0 {
		if c.countdown--; c.countdown == 0 {
			b[n-1] ^= ink[0]
		}
	}
	return n, err
}

// followerError runs plan over a socket whose follower damages a message.
func followerError(t *testing.T, plan Plan, message int) error {
	link := Link{Transport: UnixSocket}
	remove, err := link.Local()
	if err != nil {
		t.Fatal(err)
	}
	defer remove()
	listener, err := link.Listen()
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	results := make(chan SendResult, 1)
	go func() {
		defer close(results)
		_ = Connect(t.Context(), link, plan, func(r SendResult) error { results <- r; return nil }) // It sees a hang-up.
	}()
	conn, err := listener.Accept(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	err = follow(t.Context(), &faultyConn{conn, message}, link)
	conn.Close()
	if _, reported := <-results; reported != (err == nil) {
		t.Errorf("the follower returned %v, and the leader reported: %v", err, reported)
	}
	return err
}

func TestDamageIsFound(t *testing.T) {
	const size, pingPongs = 90_001, 10 * 12 // ten batches of a quick run
	plain, touched := []Case{{Buffer: Anon, Mode: Plain, Size: size}}, []Case{{Buffer: Anon, Mode: Plain, Size: size, Touch: true}}
	if err := followerError(t, Plan{Cases: plain, MaxTime: 1}, 0); err != nil {
		t.Errorf("without damage: %v", err)
	}
	for name, err := range map[string]error{
		"last message":     followerError(t, Plan{Cases: plain, Quick: true}, pingPongs),
		"verified window":  followerError(t, Plan{Cases: plain, Quick: true, Verify: true}, verifyRounds+window/2),
		"touched messages": followerError(t, Plan{Cases: touched, Quick: true}, 5),
	} {
		if !errors.Is(err, errCorrupt) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestVerdict(t *testing.T) {
	result := func(kind Kind, size Size, rate float64, path, fallback string) SendResult {
		return SendResult{Case: Case{Buffer: kind, Size: size}, BytesPerSecond: rate, Path: path, Fallback: fallback}
	}
	results := []SendResult{
		result(Anon, MiB, 10, "cross-memory", ""), result(ShmRO, MiB, 5, "pipelined", "refused"),
		result(Anon, 8, 1, "eager", ""), result(ShmRO, 8, 1, "eager", ""),
	}
	if got := strings.Join(Verdict(results), "\n"); !strings.Contains(got, "Yes: at 1 MiB it has 0.50") || !strings.Contains(got, "refused") {
		t.Error(got)
	}
	if got := strings.Join(Verdict(results[1:]), "\n"); !strings.Contains(got, "No: at 8 B it has 1.00") {
		t.Error(got)
	}
	if got := Verdict(results[:1]); got != nil {
		t.Error(got)
	}
}

func TestCheckNeedsLittleMemory(t *testing.T) {
	const size = 8 * MiB
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	err := followerError(t, Plan{Cases: []Case{{Buffer: Anon, Mode: Plain, Size: size, Touch: true}}, MaxTime: 1}, 0)
	runtime.ReadMemStats(&after)
	if taken := Size(after.TotalAlloc - before.TotalAlloc); err != nil || taken > size {
		t.Errorf("got %v, and both ends took %v of Go heap", err, taken)
	}
}

func TestDamageIsLocated(t *testing.T) {
	const size = 2*pieceSize + 5
	err := followerError(t, Plan{Cases: []Case{{Buffer: Anon, Mode: Plain, Size: size}}, Verify: true}, 1)
	if want := fmt.Sprint("from byte ", size-1); !strings.Contains(fmt.Sprint(err), want) {
		t.Errorf("got %v, want damage %s", err, want)
	}
}

func TestFallbackOfTheEndThatChoseIsKept(t *testing.T) {
	cause, pointer := fmt.Errorf("mapping: %w", os.ErrPermission), errors.New("the other end says why")
	for _, c := range []struct{ receiver, sender error }{{cause, pointer}, {pointer, cause}} {
		var r SendResult
		r.noteReceiver(transport.Status{Fallback: c.receiver})
		if r.noteSender(transport.Status{Fallback: c.sender}); r.Fallback != cause.Error() {
			t.Errorf("%+v gave %q", c, r.Fallback)
		}
	}
}
