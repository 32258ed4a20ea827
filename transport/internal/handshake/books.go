package handshake

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pinpool/pinpool/transport/internal/engine"
)

// books is what a listener counts.
type books struct {
	rejected atomic.Uint64

	mu       sync.Mutex // comes after a connection's lock
	live     map[*engine.Conn]bool
	gone     engine.Stats
	admitted uint64
}

// open counts c until it has gone, and then calls left.
func (b *books) open(c *engine.Conn, left func()) {
	b.mu.Lock()
	if b.admitted++; b.live == nil {
		b.live, b.gone = map[*engine.Conn]bool{}, engine.NewStats()
	}
	b.live[c] = true
	b.mu.Unlock()
	c.WhenGone(func(last engine.Stats) {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.live, c)
		b.gone.Add(last)
		left()
	})
}

// Stats has the fields of transport.ListenerStats.
type Stats struct {
	Conns              int
	Admitted, Rejected uint64
	Total              engine.Stats
}

// Stats is transport.Listener.Stats.
func (l *Listener) Stats() Stats {
	b := &l.books
	b.mu.Lock()
	s, live := Stats{len(b.live), b.admitted, b.rejected.Load(), engine.NewStats()}, slices.Collect(maps.Keys(b.live))
	s.Total.Add(b.gone)
	b.mu.Unlock()
	for _, c := range live {
		s.Total.Add(c.Stats())
	}
	return s
}
