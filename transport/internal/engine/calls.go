package engine

import (
	"context"
	"sync/atomic"
)

// The methods here take the lock. Those with a context touch it first, so that a
// nil one panics while the connection is in order.

// Send is transport.Conn.Send.
func (c *Conn) Send(ctx context.Context, tag Tag, b []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	c.mu.Lock()
	if c.sender.sendAtOnce(tag, b) {
		c.mu.Unlock()
		return nil
	}
	defer c.leave()
	s := c.sender.newSend(tag, b)
	defer s.free()
	err := s.start(s.generation)
	if err == nil {
		_, err = s.finish(ctx)
	}
	return err
}

// Recv is transport.Conn.Recv.
func (c *Conn) Recv(ctx context.Context, tag Tag, b []byte) (int, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	c.mu.Lock()
	if n := c.receiver.catchUnposted(tag, b); n >= 0 {
		c.mu.Unlock()
		return n, nil
	}
	defer c.leave()
	r := c.receiver.newReceive(tag, b)
	defer r.free()
	if !r.startAtOnce() {
		return 0, ErrClosed
	}
	return r.finish(ctx)
}

// Request is transport.Request.
type Request struct {
	request    *request
	generation uint64
	tag        Tag
}

// Direction says whether a request sends or receives.
type Direction bool

// The directions.
const (
	Sending   Direction = true
	Receiving Direction = false
)

// newRequest takes the lock, also when it fails.
func (c *Conn) newRequest(d Direction, tag Tag, b Buf) (*request, error) {
	if !b.plain() {
		return c.newOpenedRequest(d, tag, b)
	}
	c.mu.Lock()
	if d == Sending {
		return c.sender.newSend(tag, b.Host), nil
	}
	return &c.receiver.newReceive(tag, b.Host).request, nil
}

func (c *Conn) newOpenedRequest(d Direction, tag Tag, b Buf) (*request, error) {
	var p payload
	err := p.open(&b, d == Receiving)
	p.ForMessages = p.onDevice()
	r, _ := c.newRequest(d, tag, Buf{})
	r.payload = p
	return r, err
}

// handOut returns the handle of a new request, or frees it after an error.
func (r *request) handOut(err error) (Request, error) {
	if err != nil {
		r.free()
		return Request{}, err
	}
	return Request{r, r.generation, r.tag}, nil
}

// New makes a persistent request.
func (c *Conn) New(d Direction, tag Tag, b Buf) (Request, error) {
	r, err := c.newRequest(d, tag, b)
	defer c.leave()
	if err == nil {
		err = r.machine.admit()
	}
	if r.status, r.err = (Status{}), ErrInactive; err == nil && !r.eager() {
		c.bind(r)
		r.dropBounce()
	}
	return r.handOut(err)
}

// StartSend is transport.Conn.StartSend.
func (c *Conn) StartSend(tag Tag, b Buf) (Request, error) {
	if !b.plain() {
		return c.begin(c.newOpenedRequest(Sending, tag, b))
	}
	c.mu.Lock()
	r := c.sender.newSend(tag, b.Host)
	if !c.sender.sendAtOnce(tag, b.Host) {
		return c.begin(r, nil)
	}
	r.setReceipt(len(b.Host))
	generation := r.generation
	c.mu.Unlock()
	return Request{r, generation, tag}, nil
}

// StartRecv is transport.Conn.StartRecv.
func (c *Conn) StartRecv(tag Tag, b Buf) (Request, error) {
	if !b.plain() {
		return c.begin(c.newOpenedRequest(Receiving, tag, b))
	}
	c.mu.Lock()
	r := c.receiver.newReceive(tag, b.Host)
	if !r.startAtOnce() {
		return c.begin(&r.request, nil)
	}
	generation := r.generation
	c.leave()
	return Request{&r.request, generation, tag}, nil
}

// begin starts a new request unless there is an error, and leaves.
func (c *Conn) begin(r *request, err error) (Request, error) {
	defer c.leave()
	if err == nil {
		err = r.start(r.generation)
	}
	return r.handOut(err)
}

// Start is transport.Request.Start.
func (h Request) Start() (err error) {
	r := h.request
	if r == nil {
		return ErrFreed
	}
	c := r.conn
	if c.mu.Lock(); r.generation != h.generation || r.active() || !r.machine.startAtOnce() {
		err = r.start(h.generation)
	}
	c.leave()
	return err
}

// lock locks the connection if h is still valid.
func (h Request) lock() bool {
	r := h.request
	if r == nil {
		return false
	}
	r.conn.mu.Lock()
	if r.generation != h.generation {
		r.conn.mu.Unlock()
		return false
	}
	return true
}

// Tag is the request's tag.
func (h Request) Tag() Tag { return h.tag }

// Receipt returns the length of the eager message that the request has moved, if it has. It takes no lock.
func (h *Request) Receipt() (length int, ok bool) {
	if h.request == nil {
		return 0, false
	}
	word := atomic.LoadUint64(&h.request.receipt) ^ receiptPrefix(h.generation)
	return int(word), word>>receiptLengthBits == 0
}

// Catch is Receipt for a receive whose message may come in a moment. The two are the short way of Wait.
func (h Request) Catch() (length int, ok bool) {
	if h.request == nil {
		return 0, false
	}
	r, receives := h.request.machine.(*receive)
	if !receives || !h.lock() {
		return 0, false
	}
	r.conn.receiver.catchPosted(r)
	length, ok = h.Receipt()
	r.conn.mu.Unlock()
	return length, ok
}

// Test is transport.Request.Test.
func (h Request) Test() (status Status, done bool, err error) {
	if !h.lock() {
		return status, true, ErrFreed
	}
	r := h.request
	defer r.conn.leave()
	if r.active() {
		r.conn.watch.Step(&r.waiter)
	}
	if done = !r.active(); done {
		status, err = r.result()
	}
	return status, done, err
}

// Wait is transport.Request.Wait.
func (h Request) Wait(ctx context.Context) (Status, error) {
	if !h.lock() {
		return Status{}, ErrFreed
	}
	r := h.request
	defer r.conn.leave()
	for r.active() {
		_ = ctx.Err()
		if err := r.await(ctx); err != nil {
			return Status{}, err
		}
	}
	return r.result()
}

// Cancel is transport.Request.Cancel.
func (h Request) Cancel() {
	if h.lock() {
		h.request.cancel(ErrCanceled)
		h.request.conn.leave()
	}
}

// Free is transport.Request.Free.
func (h Request) Free() {
	r := h.request
	if r == nil {
		return
	}
	r.conn.mu.Lock()
	// Cancelling can let go of the lock, and another goroutine start or free the request.
	for r.generation == h.generation && r.active() {
		r.cancel(ErrCanceled)
		r.conn.watch.Leave()
	}
	if r.generation == h.generation {
		r.free()
	}
	r.conn.mu.Unlock()
}
