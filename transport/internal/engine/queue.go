package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/transport/internal/list"
	"github.com/pinpool/pinpool/transport/internal/wait"
)

// Queue is transport.Queue. Its lock comes after a connection's.
type Queue struct {
	group   wait.Group
	closed  atomic.Bool
	waiting atomic.Bool // a goroutine is in Wait

	mu    sync.Mutex
	ready list.List[entry] // guarded by mu
}

// EventKind is transport.EventKind.
type EventKind uint8

// The kinds of event.
const (
	Completed EventKind = iota + 1
	Arrived
	Ended
)

// Event has the fields of transport.Event, which documents them.
type Event struct {
	Kind    EventKind
	Key     uint64
	Request Request
	Status  Status
	Message Message
	Err     error
}

// An entry is a request's completion, or stands for whatever a watched connection has to report.
type entry struct {
	node   list.Node[entry] // in Queue.ready
	member *member
	event  Event
	wait.Subscription
}

var spareEntries spare.Pool[entry]

// A member is a connection as one queue knows it. The connection's lock guards it.
type member struct {
	wait.Member
	queue   *Queue
	conn    *Conn
	watched bool
	news    entry
}

// NewQueue is transport.NewQueue.
func NewQueue(p *wait.Process) *Queue {
	q := new(Queue)
	q.group.Init(p)
	return q
}

var (
	errQueueClosed = fmt.Errorf("the Queue is closed, or is not from NewQueue: %w", ErrClosed)
	errWatched     = fmt.Errorf("%w: a Queue watches the connection already; Watch it once", ErrInvalid)
	errTwoWaiters  = fmt.Errorf("%w: another goroutine is in this Queue's Wait; give each a Queue of its own", ErrInvalid)
)

func (q *Queue) usable() bool { return q.group.Ready() && !q.closed.Load() }

// memberOf also drops the members of closed queues.
func (c *Conn) memberOf(q *Queue) *member {
	c.members = slices.DeleteFunc(c.members, func(m *member) bool {
		closed := m.queue.closed.Load()
		if closed {
			m.Leave()
		}
		return closed
	})
	if i := slices.IndexFunc(c.members, func(m *member) bool { return m.queue == q }); i >= 0 {
		return c.members[i]
	}
	m := &member{queue: q, conn: c}
	m.news.node.Owner, m.news.member = &m.news, m
	m.Join(&q.group, &c.watch)
	c.members = append(c.members, m)
	return m
}

// Add is transport.Queue.Add. It takes the connection's lock.
func (q *Queue) Add(h Request, key uint64) error {
	if !q.usable() {
		return errQueueClosed
	}
	if !h.lock() {
		return ErrFreed
	}
	r := h.request
	defer r.conn.leave()
	if _, err := r.result(); !r.active() && errors.Is(err, ErrInactive) {
		return err
	}
	e := spareEntries.Take()
	e.node.Owner, e.member, e.event = e, r.conn.memberOf(q), Event{Kind: Completed, Key: key, Request: h}
	if e.member.Expect(1); r.active() {
		r.waiter.Subscribe(&e.Subscription, e)
	} else {
		e.Ended()
	}
	return nil
}

// Ended implements wait.Subscriber. It keeps the result, since the request may be started again or freed.
func (e *entry) Ended() {
	e.event.Status, e.event.Err = e.event.Request.request.result()
	e.member.Expect(-1)
	e.member.queue.post(e)
}

func (q *Queue) post(e *entry) {
	q.mu.Lock()
	if e.member.conn.life.ended() {
		e.node.Unlink() // the end goes behind the completions that it has caused
	}
	if !q.ready.Has(&e.node) && !q.closed.Load() {
		q.ready.Push(&e.node)
	}
	q.mu.Unlock()
	q.group.Signal()
}

// Watch is transport.Queue.Watch. It takes the connection's lock.
func (q *Queue) Watch(c *Conn, key uint64) error {
	switch {
	case !q.usable():
		return errQueueClosed
	case c == nil:
		return fmt.Errorf("%w: Watch of a nil connection; give one from Dial or Accept", ErrInvalid)
	}
	c.mu.Lock()
	defer c.leave()
	m := c.memberOf(q)
	if c.watcher() != nil {
		return errWatched
	}
	m.watched, m.news.event.Key = true, key
	m.Expect(1)
	c.tellWatcher()
	return nil
}

func (c *Conn) watcher() *member {
	for _, m := range c.members {
		if m.watched {
			return m
		}
	}
	return nil
}

// tellWatcher follows a message that nothing has taken, and the connection's end.
func (c *Conn) tellWatcher() {
	if m := c.watcher(); m != nil && (c.life.ended() || !c.receiver.match.unexpected.Empty()) {
		m.Stir()
		m.queue.post(&m.news)
	}
}

// Next returns an event, if one is ready. Connections take turns, with a message each.
func (q *Queue) Next() (Event, bool) {
	for {
		q.mu.Lock()
		e := q.ready.First()
		if e != nil {
			e.node.Unlink()
		}
		q.mu.Unlock()
		if e == nil {
			return Event{}, false
		}
		if e != &e.member.news {
			event := e.event
			e.event, e.member = Event{}, nil
			spareEntries.Put(e)
			return event, true
		}
		if event, ok := e.member.report(); ok {
			return event, true
		}
	}
}

// report claims the connection's oldest message, or else tells of its end. It takes the lock.
func (m *member) report() (e Event, ok bool) {
	c := m.conn
	c.mu.Lock()
	defer c.leave()
	switch e.Key = m.news.event.Key; {
	case !m.watched:
	case !c.receiver.match.unexpected.Empty() && !c.life.closedHere:
		e.Kind = Arrived
		e.Message, e.Err = c.claim(context.Background(), wantsAny, 0)
		c.tellWatcher()
	case c.life.ended():
		e.Kind, e.Err, m.watched = Ended, c.life.doneErr, false
		m.Expect(-1)
	}
	return e, e.Kind != 0
}

// Await works on the connections until Next may have an event.
func (q *Queue) Await(ctx context.Context) error {
	if _ = ctx.Err(); !q.usable() {
		return errQueueClosed
	}
	if q.waiting.Swap(true) {
		return errTwoWaiters
	}
	defer q.waiting.Store(false)
	return q.group.Await(ctx)
}

// Close is transport.Queue.Close.
func (q *Queue) Close() {
	q.mu.Lock()
	q.closed.Store(true)
	for e := range q.ready.All {
		e.node.Unlink()
	}
	q.mu.Unlock()
	q.group.Signal()
}
