package engine

import (
	"math"
	"math/bits"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/wait"
)

// A chooser decides whether to relay the messages of one size and path. Which way is
// faster depends on the cores that the two processes have at the moment, and on what the
// programs do with their buffers, so from time to time it holds a contest.
//
// It times whole cycles: from an offer that finds none in flight to the next such. That
// is one message of a conversation, or one window of a stream. Timing only the copy would
// miss that a fetch leaves the buffer in the receiver's cache, which slows the next writes to it.
type chooser struct {
	relay    bool
	rest     int // messages until the next contest
	inFlight int

	// The contest.
	round int        // which of its cycles is under way, from 1; first those of the way that holds
	best  [2]float64 // nanoseconds for a byte: direct, relayed
	total int        // of its messages
	cycle cycle      // under way
}

type cycle struct {
	began, drained  time.Duration
	messages, bytes int // delivered
}

const (
	// The first contest waits for so many messages or bytes, which spares a short
	// connection the contest, and the contest the first page faults.
	firstRest      = 16
	firstRestBytes = 16 << 20
	cyclesPerWay   = 3
	// A cycle of surelyTimed or longer is little disturbed, so a challenger that loses one by clearLoss gets no other.
	surelyTimed = time.Millisecond
	clearLoss   = 1.25
	// maxCycle ends the cycle of a stream that never drains.
	maxCycle = 256
	// A pause counts for at most maxPause times the cycle's work. The rest is the program's own time.
	maxPause = 3
	// A relay takes a second core, so it has to win by this factor.
	relayHandicap = 1.03
	// The rest after a contest is so long that the slower way costs this part of the time.
	contestCost = 0.01
)

// choosers has one for each kind of transfer, and for each power of two from 32 KiB to 64 MiB.
type choosers [8]*[12]*chooser

// A chooserRole is what the side that chooses does.
type chooserRole uint64

const (
	sending chooserRole = iota
	reading
)

func (all *choosers) of(role chooserRole, path link.Path, length int, scattered bool) *chooser {
	row := &all[uint64(role)<<2|bit(scattered)<<1|bit(path == link.Mapped)]
	if *row == nil {
		*row = new([12]*chooser)
	}
	c := &(*row)[min(bits.Len(uint(length-1)>>15), len(*row)-1)]
	if *c == nil {
		// The kernel pins each piece of a list by itself, so there a relay is the better guess.
		*c = &chooser{relay: scattered && path == link.CrossMemory, rest: min(firstRest, firstRestBytes/length)}
	}
	return *c
}

// choose says whether to relay the next message. If that is then offered, finished must follow.
func (c *chooser) choose(clock wait.Scheduler) (relay bool) {
	if c.rest <= 0 && (c.inFlight == 0 || c.cycle.messages >= maxCycle) {
		c.nextCycle(clock.Now())
	}
	return c.relays()
}

func (c *chooser) relays() bool { return c.relay != c.challenged() }

func (c *chooser) challenged() bool { return c.round > cyclesPerWay }

func (c *chooser) offered() {
	c.inFlight++
	c.rest--
}

// finished counts a message, of which some bytes were delivered.
func (c *chooser) finished(clock wait.Scheduler, bytes int) {
	c.cycle.messages++
	c.cycle.bytes += bytes
	if c.inFlight--; c.inFlight == 0 && c.round > 0 {
		c.cycle.drained = clock.Now()
	}
}

// retire ends all contests.
func (c *chooser) retire() { c.relay, c.round, c.rest = false, 0, math.MaxInt }

func (c *chooser) nextCycle(now time.Duration) {
	switch {
	case c.round == 0:
		c.best, c.total = [2]float64{math.Inf(1), math.Inf(1)}, 0
	case c.cycle.bytes == 0:
		c.round-- // nothing was delivered, so it is repeated
	default:
		took := now - c.cycle.began
		if c.inFlight == 0 {
			took = min(took, (1+maxPause)*(c.cycle.drained-c.cycle.began))
		}
		best := &c.best[bit(c.relays())]
		*best = min(*best, float64(took+1)/float64(c.cycle.bytes))
		c.total += c.cycle.messages
		if c.challenged() && took >= surelyTimed && *best > clearLoss*c.best[bit(c.relay)] {
			c.round = 2 * cyclesPerWay
		}
	}
	c.cycle = cycle{began: now}
	if c.round++; c.round > 2*cyclesPerWay {
		c.judge()
	}
}

func (c *chooser) judge() {
	direct, relayed := c.best[0], c.best[1]*relayHandicap
	// A narrow result may be noise, and even a clear one must not stand for long.
	loss := min(max(max(direct, relayed)/min(direct, relayed)-1, 0.2), 3)
	c.relay, c.round, c.rest = relayed < direct, 0, int(float64(c.total)/2*loss/contestCost)
}
