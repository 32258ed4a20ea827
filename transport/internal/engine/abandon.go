package engine

import (
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/transport/internal/list"
)

// maxAbandoned bounds the messages that are still to come and be dropped. Many never come, so the oldest is forgotten.
const maxAbandoned = 1 << 16

// An abandonment stands for a message that is to be dropped.
type abandonment struct {
	byTag, byAge list.Node[abandonment]
	tag          Tag
}

var spareAbandonments spare.Pool[abandonment]

// Abandon is transport.Conn.Abandon. It takes the lock.
func (c *Conn) Abandon(tag Tag) {
	c.mu.Lock()
	defer c.leave()
	match := &c.receiver.match
	if m := match.queue(tag).unexpected.First(); m != nil {
		match.removeMessage(m)
		c.receiver.dispose(m, answer{outcome: dropped})
	} else if !c.life.ended() {
		match.abandon(tag)
	}
}

func (m *matcher) abandon(tag Tag) {
	if m.abandonedCount == maxAbandoned {
		m.takeAbandonment(m.abandoned.First().tag)
	}
	a := spareAbandonments.Take()
	a.tag, a.byTag.Owner, a.byAge.Owner = tag, a, a
	m.queue(tag).abandoned.Push(&a.byTag)
	m.abandoned.Push(&a.byAge)
	m.abandonedCount++
}

// takeAbandonment removes the tag's oldest, and reports whether there was one.
func (m *matcher) takeAbandonment(tag Tag) bool {
	a := m.queue(tag).abandoned.First()
	if a == nil {
		return false
	}
	a.byTag.Unlink()
	a.byAge.Unlink()
	m.abandonedCount--
	spareAbandonments.Put(a)
	return true
}
