package engine

import (
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// Most waits are for small messages on a connection with nothing else to do.
// They are tried here first, past the general step. A fault in the receive buffer,
// or a frame that breaks a limit, only ends the attempt: the step meets it again, and reports it.

// canCatch reports whether a waiter may take the next frames for itself. It then
// leaves the connection with the timer, which also sends any credit that becomes due.
func (in *receiver) canCatch() bool {
	c := in.conn
	return c.catcher != nil && c.watch.OnTimer() && !c.busy()
}

// roomIn is the length of the longest eager message that b and the limits allow now. It can be negative.
func (in *receiver) roomIn(b []byte) int64 {
	return min(int64(len(b)), in.conn.cfg.MaxMessageBytes, in.account.left-messageOverhead)
}

// catch receives the next frame into b, if that is an eager message with the
// tag and comes within polls. It returns its length, or -1.
func (in *receiver) catch(tag Tag, b []byte, polls int) int {
	c := in.conn
	room := in.roomIn(b)
	if room < 0 {
		return -1
	}
	n := c.catcher.Catch(link.Header{Kind: kindEager, Word: uint64(tag)}, b[:room], polls, &c.mu)
	if n >= 0 {
		in.settle(n)
		c.watch.Attend()
	}
	return n
}

// catchUnposted is catch for a receive that has no request, and so must be the only one in line.
func (in *receiver) catchUnposted(tag Tag, b []byte) (n int) {
	n = -1
	if in.match.queue(tag).empty() && in.canCatch() {
		var fault error
		defer safecopy.End(safecopy.Begin(), &fault)
		n = in.catch(tag, b, in.conn.watch.Polls())
	}
	return n
}

// catchPosted is catch for a receive that is first in line. It completes that
// one, and those behind it whose messages have come too.
func (in *receiver) catchPosted(r *receive) {
	if r.state != receivePosted || !in.canCatch() {
		return
	}
	q := in.match.queue(r.tag)
	line := &q.posted
	if line.First() != r || !q.abandoned.Empty() {
		return
	}
	var fault error
	defer safecopy.End(safecopy.Begin(), &fault)
	for polls := in.conn.watch.Polls(); r != nil && r.takesFrames(); r, polls = line.First(), 0 {
		n := in.catch(r.tag, r.payload.Host, polls)
		if n < 0 {
			return
		}
		r.takeEager(n)
	}
}
