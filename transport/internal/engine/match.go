package engine

import (
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/transport/internal/list"
)

// matcher pairs messages with receives and probes, each in constant time.
type matcher struct {
	// queues has an entry for each tag that something waits under, and for recent.
	queues map[Tag]*tagQueue
	// recent stays in the map while it is empty, so that a run of messages
	// with one tag does not touch the map at all.
	recent *tagQueue
	spares spare.Stack[*tagQueue]

	anyProbes  list.List[receive]
	unexpected list.List[message] // in order of arrival
	posted     int                // receives and probes that wait

	abandoned      list.List[abandonment] // oldest first
	abandonedCount int
}

// tagQueue holds what waits under one tag. If it has unexpected messages, it has nothing else.
type tagQueue struct {
	tag        Tag
	posted     list.List[receive]
	unexpected list.List[message]
	abandoned  list.List[abandonment] // come before the posted
}

func (q *tagQueue) empty() bool {
	return q.posted.Empty() && q.unexpected.Empty() && q.abandoned.Empty()
}

func (m *matcher) reset() {
	*m = matcher{recent: new(tagQueue)}
	m.queues = map[Tag]*tagQueue{0: m.recent}
}

// queue returns the queue for tag, which is valid until the next call.
func (m *matcher) queue(tag Tag) *tagQueue {
	if m.recent.tag != tag {
		m.switchTo(tag)
	}
	return m.recent
}

func (m *matcher) switchTo(tag Tag) {
	if old := m.recent; old.empty() {
		delete(m.queues, old.tag)
		if m.spares.Len() < maxSpare {
			m.spares.Put(old)
		}
	}
	q, ok := m.queues[tag]
	if !ok {
		if q, ok = m.spares.Take(); !ok {
			q = new(tagQueue)
		}
		q.tag, m.queues[tag] = tag, q
	}
	m.recent = q
}

// takeMessage removes and returns the oldest message that r accepts, or nil.
func (m *matcher) takeMessage(r *receive) *message {
	oldest := m.unexpected.First()
	if oldest != nil && r.wants != wantsAny {
		oldest = m.queue(r.tag).unexpected.First()
	}
	if oldest != nil {
		m.removeMessage(oldest)
	}
	return oldest
}

// receiveFor returns the receive that a new message goes to, or nil. One that
// names the tag comes before a probe for any.
func (m *matcher) receiveFor(tag Tag) *receive {
	switch q := m.queue(tag); {
	case !q.abandoned.Empty():
		return nil
	case !q.posted.Empty():
		return q.posted.First()
	}
	return m.anyProbes.First()
}

func (m *matcher) addReceive(r *receive) {
	m.posted++
	if r.wants == wantsAny {
		m.anyProbes.Push(&r.queue)
	} else {
		m.queue(r.tag).posted.Push(&r.queue)
	}
}

func (m *matcher) addMessage(msg *message) {
	m.queue(msg.tag).unexpected.Push(&msg.byTag)
	m.unexpected.Push(&msg.byArrival)
}

// The removals make the queue the recent one, so that it goes once it is empty.

func (m *matcher) removeReceive(r *receive) {
	m.queue(r.tag)
	m.remove(r)
}

// remove is removeReceive for the receive that receiveFor has just returned.
func (m *matcher) remove(r *receive) {
	m.posted--
	r.queue.Unlink()
}

func (m *matcher) removeMessage(msg *message) {
	m.queue(msg.tag)
	msg.byTag.Unlink()
	msg.byArrival.Unlink()
}
