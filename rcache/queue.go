package rcache

import "iter"

// queues has the cached entries that may be idle, in the order in which eviction
// looks at them. Each kind of memory has a ring of its own, so that a search for
// one kind passes no other; each entry's turn gives the order between the rings.
// Cache.mu guards it.
type queues[K any] struct {
	rings [MemoryMixed + 1]ring[K]
	turn  uint32

	// These bound what eviction can gain, so that a hopeless request needs no search.
	len         int
	bytes       int64
	objectBytes int64 // in the Go objects whose entries are all here
}

type ring[K any] struct {
	oldest *entry[K]
	len    int
}

func (e *entry[K]) queued() bool { return e.newer != nil }

// olderThan allows for turns that wrap around.
func (e *entry[K]) olderThan(o *entry[K]) bool { return int32(e.span.Tag-o.span.Tag) < 0 }

func (q *queues[K]) makeNewest(e *entry[K]) {
	q.turn++
	e.span.Tag = q.turn
}

func (q *queues[K]) push(e *entry[K]) {
	q.count(e, 1)
	q.makeNewest(e)
	r := &q.rings[e.memory]
	if r.oldest == nil {
		r.oldest, e.older, e.newer = e, e, e
		return
	}
	e.older, e.newer = r.oldest.older, r.oldest
	e.older.newer, e.newer.older = e, e
}

// remove does nothing for an entry that is parked.
func (q *queues[K]) remove(e *entry[K]) {
	if !e.queued() {
		return
	}
	q.count(e, -1)
	if r := &q.rings[e.memory]; r.len == 0 {
		r.oldest = nil
	} else if r.oldest == e {
		r.oldest = e.newer
	}
	e.older.newer, e.newer.older = e.newer, e.older
	e.older, e.newer = nil, nil
}

func (q *queues[K]) count(e *entry[K], n int) {
	q.rings[e.memory].len += n
	q.len += n
	q.bytes += int64(n) * e.size()
	if o, ok := e.anchor.(*object); ok {
		q.recount(o, 0, int32(n))
	}
}

// recount adds to the counts of o.
func (q *queues[K]) recount(o *object, entries, queued int32) {
	q.objectBytes -= o.evictable()
	o.entries += entries
	o.queued += queued
	q.objectBytes += o.evictable()
}

func (o *object) evictable() int64 {
	if o.entries == 0 || o.queued < o.entries {
		return 0
	}
	return int64(o.size)
}

// round yields each entry of the given kinds once, oldest first, and makes it the
// newest. The queues must not change otherwise meanwhile.
func (q *queues[K]) round(kind func(Memory) bool) iter.Seq[*entry[K]] {
	return func(yield func(*entry[K]) bool) {
		var left [len(q.rings)]int
		for m := range q.rings {
			if kind(Memory(m)) {
				left[m] = q.rings[m].len
			}
		}
		for {
			var e *entry[K]
			for m, n := range left {
				if oldest := q.rings[m].oldest; n > 0 && (e == nil || oldest.olderThan(e)) {
					e = oldest
				}
			}
			if e == nil {
				return
			}
			left[e.memory]--
			q.rings[e.memory].oldest = e.newer
			if q.makeNewest(e); !yield(e) {
				return
			}
		}
	}
}
