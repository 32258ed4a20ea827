package engine

import (
	"testing"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/wait"
)

type clock struct {
	wait.Scheduler
	now time.Duration
}

func (c *clock) Now() time.Duration { return c.now }

// A program sends windows of messages, or keeps some in flight, and pauses after each window.
type program struct {
	window, depth   int
	direct, relayed time.Duration // for a message
	pause           func(relayed bool) time.Duration
}

// run returns the part of the messages that were relayed.
func (p program) run(c *chooser, time *clock, messages int) float64 {
	var inFlight []bool
	count := 0
	for sent := 1; sent <= messages; sent++ {
		relay := c.choose(time)
		c.offered()
		if inFlight = append(inFlight, relay); relay {
			count++
		}
		if sent%p.window != 0 {
			continue
		}
		for ; len(inFlight) > p.depth; inFlight = inFlight[1:] {
			if time.now += p.direct; inFlight[0] {
				time.now += p.relayed - p.direct
			}
			c.finished(time, 1<<16)
		}
		if p.pause != nil {
			time.now += p.pause(relay)
		}
	}
	return float64(count) / float64(messages)
}

func TestChooserFindsTheFasterWay(t *testing.T) {
	calls := 0
	for name, c := range map[string]struct {
		program
		relays bool
	}{
		"conversation, relay wins":  {program{window: 1, direct: 20000, relayed: 10000}, true},
		"conversation, direct wins": {program{window: 1, direct: 3000, relayed: 9000}, false},
		"a tie":                     {program{window: 1, direct: 9000, relayed: 9000}, false},
		"windows, relay wins":       {program{window: 64, direct: 20000, relayed: 10000}, true},
		"windows, direct wins":      {program{window: 64, direct: 3000, relayed: 9000}, false},
		"a stream that never ends":  {program{window: 1, depth: 16, direct: 20000, relayed: 10000}, true},
		"a fetch slows the next writes": {program{window: 1, direct: 6000, relayed: 8000, pause: func(relayed bool) time.Duration {
			return map[bool]time.Duration{false: 9000, true: 2000}[relayed]
		}}, true},
		"long pauses that vary": {program{window: 1, direct: 20000, relayed: 10000, pause: func(bool) time.Duration {
			calls++
			return time.Duration(1+calls*7%11) * time.Millisecond
		}}, true},
	} {
		part := c.run(new(choosers).of(sending, link.Mapped, 1<<16, false), new(clock), 200_000)
		if c.relays && part < 0.9 || !c.relays && part > 0.1 {
			t.Errorf("%s: %.3f of the messages are relayed", name, part)
		}
	}
}

func TestChooserFollowsAChange(t *testing.T) {
	c, time := new(choosers).of(sending, link.CrossMemory, 1<<16, false), new(clock)
	program{window: 1, direct: 1000, relayed: 100_000}.run(c, time, 5000)
	after := program{window: 1, direct: 20000, relayed: 10000}
	if after.run(c, time, 1000); after.run(c, time, 1000) < 0.9 {
		t.Error("the old choice stands for more than 1,000 messages")
	}
}

func TestAClearLoserOfALongCycleGetsOneMessage(t *testing.T) {
	c := new(choosers).of(reading, link.CrossMemory, 128<<20, true)
	if part := (program{window: 1, direct: 50 * time.Millisecond, relayed: 25 * time.Millisecond}).run(c, new(clock), 20); part != 0.95 {
		t.Errorf("%.2f of 20 messages are relayed", part)
	}
}
