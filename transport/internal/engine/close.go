package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/wait"
)

// A connection's phase only rises.
type phase uint8

const (
	open     phase = iota
	draining       // Close waits for the pushes to end, and for its answers to leave
	flushing       // it waits until the peer has all frames; no more are sent
	stopped        // the link is stopped, but some goroutine is outside with it
	closed
)

// life is how far a connection is from its end.
type life struct {
	phase phase
	// fault is an error of the link that was met too deep to end the connection there.
	fault error
	err   error // why it has ended
	// closedHere says that Close was called, which also drops the messages that have arrived.
	closedHere bool
	closing    wait.Waiter
	outside    int         // goroutines that use the lane without the lock
	releases   int         // those of them that releaseAside has started
	releasing  wait.Waiter // pending while there are any
}

func (l *life) ended() bool { return l.phase >= stopped }

// Close is transport.Conn.Close.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.leave()
	defer c.awaitReleases()
	if c.life.closedHere {
		// Whoever returns from Close may free the buffers, so wait for the first.
		c.awaitEnd(context.Background())
		return nil
	}
	c.life.closedHere = true
	defer c.receiver.match.reset() // nobody can receive those messages any more
	if c.life.ended() {
		c.abortRequests()
		return nil
	}
	c.life.phase, c.sender.eagerLimit = draining, -1
	c.life.closing.Begin()
	for r := range c.requests.All {
		if r.active() {
			r.machine.cancel(ErrClosed)
		}
	}
	for !c.closeInTime() {
		// Nothing but the peer's word or death makes a pushed buffer safe.
		if c.pushes == 0 {
			return c.giveUpClosing()
		}
	}
	return nil
}

func (c *Conn) awaitEnd(ctx context.Context) {
	if !c.life.ended() {
		_ = c.watch.Await(ctx, &c.life.closing)
	}
}

func (c *Conn) closeInTime() bool {
	ctx, cancel := context.WithCancel(context.Background())
	timer := c.process.NewTimer(cancel)
	defer timer.Stop()
	timer.Reset(c.cfg.CloseTimeout)
	c.awaitEnd(ctx)
	return c.life.ended()
}

// continueClosing ends a closing connection as soon as that loses nothing.
func (c *Conn) continueClosing() {
	isAnswer := func(h link.Header) bool { return h.Kind == kindAnswer }
	if c.pushes == 0 && !slices.ContainsFunc(c.control, isAnswer) && c.flush() {
		c.life.fault = ErrClosed // so that the step reports work, and its caller looks again
	}
}

func (c *Conn) giveUpClosing() (err error) {
	if !c.flush() {
		err = fmt.Errorf("transport: the peer did not take the last messages within %v, so they may be lost; "+
			"raise Config.CloseTimeout if it is only slow: %w", c.cfg.CloseTimeout, os.ErrDeadlineExceeded)
	}
	c.end(ErrClosed)
	return err
}

func (c *Conn) flush() (flushed bool) {
	c.life.phase, c.control = flushing, nil
	flushed, err := c.link.Shutdown()
	if err != nil {
		c.life.fault = err
	}
	return flushed
}

// maxFramesLeft is more than any link holds when its peer has gone.
const maxFramesLeft = 1 << 16

// hangUp ends the connection. If the peer has gone it first reads the frames
// that the peer left, the last of which may say that it closed in good order.
func (c *Conn) hangUp(err error) {
	if c.life.ended() {
		return
	}
	for range maxFramesLeft / framesPerStep {
		if errors.Is(c.life.fault, link.ErrPeerLost) {
			err, c.life.fault = c.life.fault, nil
		}
		if c.life.fault != nil || !c.readFrames(nil, 0) {
			break
		}
	}
	c.end(cmp.Or(c.life.fault, err))
}

// end stops the link, and ends the requests that need it.
func (c *Conn) end(err error) {
	c.life.phase, c.life.err, c.sender.eagerLimit = stopped, err, -1
	c.sender.withdrawAll()
	c.link.Stop()
	c.watch.Stop()

	c.control = nil
	c.sender.forgetOffers()
	c.receiver.forgetOffers(errors.Is(err, io.EOF))
	c.abortRequests()
	if c.life.closing.Pending() {
		c.life.closing.End()
	}
	c.closeLink()
}

func (c *Conn) abortRequests() {
	for r := range c.requests.All {
		r.copying.Unlink()
		if r.transfer = nil; r.active() {
			r.machine.abort()
		}
		if b := r.unbind(); b != nil {
			b.Release()
		}
	}
}

// closeLink frees a stopped link once nobody is outside with it.
func (c *Conn) closeLink() {
	if c.life.phase == stopped && c.life.outside == 0 {
		c.life.phase = closed
		_ = c.link.Close() // it only frees its own resources, and no caller could act on a failure
	}
}

// sendError is what a send gets from a connection that is not open.
func (c *Conn) sendError() error {
	if err := c.receiveError(); !errors.Is(err, io.EOF) {
		return err
	}
	return ErrPeerClosed
}

// receiveError is what a receive gets from a connection that is not open.
func (c *Conn) receiveError() error {
	if c.life.closedHere {
		return ErrClosed
	}
	return c.life.err
}
