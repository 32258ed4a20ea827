package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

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

	done     chan struct{} // made when it is asked for
	doneErr  error
	whenGone func(Stats) // see Conn.WhenGone
}

func (l *life) ended() bool { return l.phase >= stopped }

// Close is transport.Conn.Close.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.leave()
	defer c.awaitReleases()
	if c.life.closedHere {
		// Whoever returns from Close may free the buffers, so wait for the first.
		if !c.life.ended() {
			_ = c.watch.Await(context.Background(), &c.life.closing)
		}
		return nil
	}
	c.life.closedHere = true
	defer c.dropMessages()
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
	c.owner.revokeAll()
	for !c.awaitInTime(&c.life.closing) {
		// Nothing but the peer's word or death makes a pushed buffer safe.
		if c.pushes == 0 {
			return c.giveUpClosing()
		}
	}
	return nil
}

// dropMessages drops those that nobody can receive any more.
func (c *Conn) dropMessages() {
	c.receiver.match.reset()
	c.tellIfGone()
}

// awaitInTime reports whether a pending waiter ends within CloseTimeout.
func (c *Conn) awaitInTime(w *wait.Waiter) bool {
	ctx, cancel := context.WithCancel(context.Background())
	timer := c.process.NewTimer(cancel)
	defer timer.Stop()
	timer.Reset(c.cfg.CloseTimeout)
	return c.watch.Await(ctx, w) == nil
}

// continueClosing ends a closing connection as soon as that loses nothing.
func (c *Conn) continueClosing() {
	if c.pushes == 0 && !c.owesAnswer() && c.flush() {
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
	c.life.phase = flushing
	c.dropControl()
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
	c.owner.revokeAll()
	c.link.Stop()
	c.watch.Stop()

	c.dropControl()
	c.owner.retireAll()
	c.sender.forgetOffers()
	c.receiver.forgetOffers(errors.Is(err, io.EOF))
	c.abortRequests()
	if c.life.closing.Pending() {
		c.life.closing.End()
	}
	c.closeLink()
	if c.life.doneErr = c.sendError(); c.life.done != nil {
		close(c.life.done)
	}
	c.tellWatcher()
	c.tellIfGone()
}

// Done is transport.Conn.Done. It takes the lock.
func (c *Conn) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.done == nil {
		if c.life.done = make(chan struct{}); c.life.ended() {
			close(c.life.done)
		}
	}
	return c.life.done
}

// Err is transport.Conn.Err. It takes the lock.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.life.doneErr
}

// WhenGone has f called once, under the lock, when the connection has ended and either
// has no messages left at that moment, or is closed. It takes the lock.
func (c *Conn) WhenGone(f func(Stats)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.life.whenGone = f
	c.tellIfGone()
}

func (c *Conn) tellIfGone() {
	if f := c.life.whenGone; f != nil && c.life.ended() && c.receiver.match.unexpected.Empty() {
		c.life.whenGone = nil
		f(c.tally.stats(c.process.Now()))
	}
}

func (c *Conn) abortRequests() {
	for r := range c.requests.All {
		if r.dropTransfer(); r.active() {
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
