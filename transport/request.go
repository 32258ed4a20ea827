package transport

import (
	"context"

	"github.com/pinpool/pinpool/transport/internal/engine"
)

// Request is a send, a receive, or a read or write of a window. It runs while the caller
// does something else, and can be started again once it has completed. Free it when done.
//
// It is a small handle: its copies are the same request, any goroutine may use
// them, and making one allocates nothing in the steady state.
type Request struct{ r engine.Request }

// NewSend makes a persistent send, without starting it. It finds out what b is,
// registers it and chooses its path now, so that Start does that only if the answer
// may no longer hold. b has to stay mapped until the request is freed.
func (c *Conn) NewSend(tag Tag, b Buf) (Request, error) {
	r, err := c.engine().New(engine.Sending, engine.Tag(tag), b.b)
	return Request{r}, err
}

// NewRecv makes a persistent receive, as NewSend makes a send.
func (c *Conn) NewRecv(tag Tag, b Buf) (Request, error) {
	r, err := c.engine().New(engine.Receiving, engine.Tag(tag), b.b)
	return Request{r}, err
}

// StartSend makes a send and starts it.
func (c *Conn) StartSend(tag Tag, b Buf) (Request, error) {
	r, err := c.engine().StartSend(engine.Tag(tag), b.b)
	return Request{r}, err
}

// StartRecv makes a receive and starts it.
func (c *Conn) StartRecv(tag Tag, b Buf) (Request, error) {
	r, err := c.engine().StartRecv(engine.Tag(tag), b.b)
	return Request{r}, err
}

// Start starts the request, and never waits for the peer. Until the request
// completes the caller must not write to its buffer, nor read that of a receive.
// Start refuses with ErrStale if the buffer is known to have lost its memory.
func (r Request) Start() error { return r.r.Start() }

// Test does some of the connection's work without waiting. If the request has
// completed it reports done, with what Wait would return.
func (r Request) Test() (status Status, done bool, err error) {
	s, done, err := r.r.Test()
	return statusOf(&s), done, err
}

// Wait waits until the request has completed and returns its result, which
// stays the same until the next Start. If ctx ends first, only the waiting ends:
// the request stays active, and the buffer is not the caller's yet.
func (r Request) Wait(ctx context.Context) (status Status, err error) {
	length, ok := r.r.Receipt()
	if !ok {
		length, ok = r.r.Catch()
	}
	if ok {
		status.Tag, status.Len, status.Path = Tag(r.r.Tag()), length, PathEager
		return status, nil
	}
	s, err := r.r.Wait(ctx)
	return statusOf(&s), err
}

// Cancel makes an active request complete, and returns when it has. Its result
// is ErrCanceled, unless it was too late: a receive that has begun to fetch its
// message directly finishes, so that the message is not lost.
//
// Cancel does not wait for the peer, except for a receive that the peer is
// writing into under shm.Config.AllowPush.
func (r Request) Cancel() { r.r.Cancel() }

// Free cancels the request if it is active, and releases what it holds.
// A second Free does nothing.
func (r Request) Free() { r.r.Free() }
