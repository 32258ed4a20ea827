package transport

import (
	"context"
	"fmt"

	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/wait"
)

// Queue gathers the completions and arrivals of many connections, for one goroutine to
// wait for. Any goroutine may call its other methods. Silent connections cost it nothing.
type Queue engine.Queue

// NewQueue returns an empty queue.
func NewQueue() *Queue { return (*Queue)(engine.NewQueue(wait.ThisProcess)) }

func (q *Queue) engine() *engine.Queue { return (*engine.Queue)(q) }

// EventKind says what an Event reports.
type EventKind uint8

// The kinds of event.
const (
	// EventCompleted has a Request, with the Status and the Err that Wait would return.
	EventCompleted = EventKind(engine.Completed)
	// EventArrived has a Message, which is claimed: receive, view or discard it.
	EventArrived = EventKind(engine.Arrived)
	// EventEnded is the last of a watched connection, and follows its messages. Err is that of [Conn.Err].
	EventEnded = EventKind(engine.Ended)
)

// Event is something that has happened to a request or a connection.
type Event struct {
	Kind    EventKind
	Key     uint64 // as given to Add or Watch
	Request Request
	Status  Status
	Message Message
	Err     error
}

// Add asks for one event when a started request completes, or at once if it has. Add
// it again after each Start. The request stays the caller's to free.
func (q *Queue) Add(r Request, key uint64) error { return q.engine().Add(r.r, key) }

// Watch asks for an event for each message of c that no receive or probe takes, in the order of
// their arrival, and for one when c has ended. One queue at a time can watch a connection.
func (q *Queue) Watch(c *Conn, key uint64) error { return q.engine().Watch(c.engine(), key) }

// Wait puts events into a slice that is not empty, and returns their number. If there is none it
// waits, and does the connections' work meanwhile. It also looks when ctx has already ended, so
// such a context makes it a poll.
func (q *Queue) Wait(ctx context.Context, into []Event) (n int, err error) {
	if len(into) == 0 {
		return 0, fmt.Errorf("%w: Queue.Wait has no room for an event; pass a slice whose length is not 0", ErrInvalid)
	}
	for n < len(into) && err == nil {
		if e, ok := q.engine().Next(); ok {
			into[n] = Event{EventKind(e.Kind), e.Key, Request{e.Request}, statusOf(&e.Status), Message{e.Message}, e.Err}
			n++
		} else if n > 0 {
			break
		} else {
			err = q.engine().Await(ctx)
		}
	}
	return n, err
}

// Close drops the events, and makes Wait and the other methods return [ErrClosed]. The requests
// and connections go on, with the messages that Wait has not returned. It returns nil.
func (q *Queue) Close() error {
	q.engine().Close()
	return nil
}
