package engine

import (
	"errors"
	"math/bits"
	"slices"
	"time"

	"github.com/pinpool/pinpool/internal/link"
)

// Traffic is transport.Traffic.
type Traffic struct{ Messages, Bytes uint64 }

func (t *Traffic) add(messages, bytes int) {
	t.Messages, t.Bytes = t.Messages+uint64(messages), t.Bytes+uint64(bytes)
}

// FallbackReason is transport.FallbackReason.
type FallbackReason string

// The reasons.
const (
	NoDirectPath FallbackReason = "no-direct-path"
	PeerChose    FallbackReason = "peer"
	ShortPieces  FallbackReason = "short-pieces"
	AtLimit      FallbackReason = "limit"
	OwnMemory    FallbackReason = "memory"
)

// FallbackReasons are all of them.
var FallbackReasons = [...]FallbackReason{NoDirectPath, PeerChose, ShortPieces, AtLimit, OwnMemory}

// reasonOf returns an index into FallbackReasons.
func reasonOf(fallback error) int {
	reason := OwnMemory
	switch {
	case errors.Is(fallback, errNoLane):
		reason = NoDirectPath
	case errors.Is(fallback, errSenderChose), errors.Is(fallback, errReceiverChose), errors.Is(fallback, errOwnerServes):
		reason = PeerChose
	case errors.Is(fallback, errFineGrained):
		reason = ShortPieces
	case errors.Is(fallback, ErrLimit):
		reason = AtLimit
	}
	return slices.Index(FallbackReasons[:], reason)
}

// A tally is Stats as a connection keeps it. Eager messages come first, and are counted as they leave and arrive.
type tally struct {
	sent, received [8]Traffic // by the bit of their path
	fallbacks      [len(FallbackReasons)]uint64
	waited         time.Duration
	waiting        bool // for credit
	since          time.Duration
}

// count follows the success of a request that the link has not counted.
func (t *tally) count(sent bool, s *Status) {
	byPath := &t.received
	if sent {
		byPath = &t.sent
	}
	byPath[bits.TrailingZeros16(uint16(s.Path))].add(1, s.Len)
	if s.Fallback != nil {
		t.fallbacks[reasonOf(s.Fallback)]++
	}
}

// noteWait says whether the next send lacks credit.
func (c *Conn) noteWait(waiting bool) {
	if t := &c.tally; waiting != t.waiting {
		now := c.process.Now()
		if t.waiting {
			t.waited += now - t.since
		}
		t.waiting, t.since = waiting, now
	}
}

// Stats has the fields of transport.Stats, which documents them.
type Stats struct {
	Sent, Received map[link.Path]Traffic
	Fallbacks      map[FallbackReason]uint64
	CreditWait     time.Duration
}

// NewStats returns those of nothing.
func NewStats() Stats {
	return Stats{Sent: map[link.Path]Traffic{}, Received: map[link.Path]Traffic{}, Fallbacks: map[FallbackReason]uint64{}}
}

// Add adds others to s.
func (s *Stats) Add(others Stats) {
	add := func(to, from map[link.Path]Traffic) {
		for path, t := range from {
			to[path] = Traffic{to[path].Messages + t.Messages, to[path].Bytes + t.Bytes}
		}
	}
	add(s.Sent, others.Sent)
	add(s.Received, others.Received)
	for reason, n := range others.Fallbacks {
		s.Fallbacks[reason] += n
	}
	s.CreditWait += others.CreditWait
}

// Stats is transport.Conn.Stats. It takes the lock.
func (c *Conn) Stats() Stats {
	c.mu.Lock()
	t, now := c.tally, c.process.Now()
	c.mu.Unlock()
	return t.stats(now)
}

func (t *tally) stats(now time.Duration) Stats {
	s := NewStats()
	for i := range t.sent {
		if t.sent[i].Messages > 0 {
			s.Sent[1<<i] = t.sent[i]
		}
		if t.received[i].Messages > 0 {
			s.Received[1<<i] = t.received[i]
		}
	}
	for i, n := range t.fallbacks {
		if n > 0 {
			s.Fallbacks[FallbackReasons[i]] = n
		}
	}
	if s.CreditWait = t.waited; t.waiting {
		s.CreditWait += now - t.since
	}
	return s
}
