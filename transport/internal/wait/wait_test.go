package wait

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/lock"
)

// Package sim shows that no event is missed. These tests are about what waiting
// costs and how long it takes, in the virtual time of package synctest.

// lookTime is what each look at the clock costs, so that spinning takes time.
const lookTime = time.Microsecond

// machine is the Go runtime with a clock that moves while goroutines spin.
type machine struct {
	*system
	processors int
	yieldTime  time.Duration

	mu               sync.Mutex
	spun             time.Duration
	yields           int
	woken            func() // a goroutine that runs only when the processor is yielded
	asked, handovers int
}

func (m *machine) Processors() int { return m.processors }

func (m *machine) Runnable() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.asked++
	return m.woken != nil
}

func (m *machine) YieldProcessor() {
	m.mu.Lock()
	woken := m.woken
	m.woken = nil
	m.handovers++
	m.mu.Unlock()
	if woken != nil {
		woken()
	}
}

func (m *machine) Now() time.Duration {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.spun += lookTime
	return m.system.Now() + m.spun
}

func (m *machine) YieldCore() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.spun += m.yieldTime
	m.yields++
}

// conn is a Worker and its link. Each frame ends its Waiter.
type conn struct {
	link.Link
	mu     lock.Mutex
	watch  Watch
	waiter Waiter
	bell   chan struct{}

	frames              int
	armed               bool
	steps, arms, nudges int
}

func newMachine(processors int) (*machine, *Process) {
	m := &machine{system: newSystem(), processors: processors}
	return m, NewProcess(m)
}

func newConn(t *testing.T, p *Process) *conn {
	c := &conn{bell: make(chan struct{}, 1)}
	c.locked(func() { c.watch.Start(p, &c.mu, c, c) })
	t.Cleanup(func() { close(c.bell) })
	return c
}

func (c *conn) locked(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}

func (c *conn) Step(*Waiter, int) link.Progress {
	if c.steps++; c.frames == 0 || !c.waiter.Pending() {
		return link.Waiting
	}
	c.frames--
	c.waiter.End()
	return link.Working
}

func (c *conn) AwaitsPeer() bool { return false }

func (c *conn) Busy() bool { return false }
func (c *conn) Lost(error) { c.watch.Stop() }
func (c *conn) Arm()       { c.armed, c.arms = true, c.arms+1 }
func (c *conn) Disarm()    { c.armed = false }
func (c *conn) Nudge()     { c.nudges++ }

func (c *conn) Peek() (*link.Frame, error) {
	if c.frames == 0 {
		return nil, nil
	}
	return new(link.Frame), nil
}

func (c *conn) Sleep() error {
	if _, open := <-c.bell; !open {
		return link.ErrPeerLost
	}
	return nil
}

func (c *conn) deliver() {
	c.locked(func() {
		if c.frames++; c.armed {
			c.armed = false
			select {
			case c.bell <- struct{}{}:
			default: // the last ring is still unheard
			}
		}
	})
}

// receive waits for a frame, and returns how often it has looked.
func (c *conn) receive() (steps int) {
	c.locked(func() {
		before := c.steps
		c.waiter.Begin()
		_ = c.watch.Await(context.Background(), &c.waiter)
		c.watch.Leave()
		steps = c.steps - before
	})
	return steps
}

func (c *conn) receiveAfter(d time.Duration) (steps int) {
	time.AfterFunc(d, c.deliver)
	return c.receive()
}

func TestIdleConnectionCostsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, p := newMachine(2)
		c := newConn(t, p)
		c.locked(c.watch.Leave)
		time.Sleep(time.Hour)
		c.locked(func() {
			if !c.armed || c.arms != 1 || c.steps > 3 {
				t.Errorf("an idle hour takes %d steps and %d arms; armed: %t", c.steps, c.arms, c.armed)
			}
		})
	})
}

// Arming would cost the peer a system call for each message.
func TestProgramThatKeepsCallingNeverArms(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, p := newMachine(2)
		c := newConn(t, p)
		for range 1000 {
			c.deliver()
			c.receive()
			time.Sleep(firstTick / 3)
		}
		var arms int
		c.locked(func() { arms = c.arms; c.waiter.Begin() })
		c.deliver()
		time.Sleep(lastTick)
		c.locked(func() {
			if arms != 0 || c.waiter.Pending() {
				t.Errorf("%d arms; a frame after the last call is unnoticed after %v: %t", arms, lastTick, c.waiter.Pending())
			}
		})
	})
}

func TestPatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, p := newMachine(2)
		c := newConn(t, p)
		first := c.receiveAfter(time.Second)
		if most := int(basePatience/lookTime) + 10; first < most/2 || first > most {
			t.Errorf("the first wait looks %d times, want nearly %d", first, most)
		}
		for range maxLongWaits {
			c.receiveAfter(time.Second)
		}
		if late := c.receiveAfter(maxPatience / 4); late > first/4 {
			t.Errorf("after long waits, one looks %d times, and the first %d", late, first)
		}
		if again := c.receiveAfter(maxPatience / 4); again < first*3/4 {
			t.Errorf("after a short wait, one looks %d times, and the first %d", again, first)
		}
		c.locked(func() { c.waiter.CopyTime = time.Hour })
		if long, most := c.receiveAfter(time.Second), int(maxPatience/lookTime)+10; long < most/2 || long > most {
			t.Errorf("a wait for a long copy looks %d times, want nearly %d", long, most)
		}
	})
}

func TestSpinnersParkBesideAThreadThatDoesNotYieldBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, p := newMachine(2)
		m.yieldTime = 2 * yieldLost
		c := newConn(t, p)
		c.receiveAfter(time.Millisecond)
		if steps := c.receiveAfter(time.Millisecond); m.yields != 1 || steps > 2*int(yieldAfter/lookTime) {
			t.Errorf("%d yields, and %d looks in the second wait", m.yields, steps)
		}
		time.Sleep(noYieldFor)
		if c.receiveAfter(time.Millisecond); m.yields != 2 {
			t.Errorf("%d yields after %v, want 2", m.yields, noYieldFor)
		}
	})
}

func TestOnlyAWaitForThePeersEngineNudges(t *testing.T) {
	for _, onPeer := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			_, p := newMachine(2)
			c := newConn(t, p)
			c.waiter.OnPeer = onPeer
			if c.receiveAfter(time.Second); (c.nudges > 0) != onPeer {
				t.Errorf("%d nudges with OnPeer %t", c.nudges, onPeer)
			}
		})
	}
}

// The timer would find the frame too, but up to a tick later.
func TestLeavingDriverHandsTheSleepersToTheLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, p := newMachine(2)
		c := newConn(t, p)
		c.locked(c.watch.Leave)
		began := time.Now()
		go func() {
			synctest.Wait()
			c.locked(func() { // as a driver does
				c.watch.Disarm()
				c.watch.Leave()
			})
			c.deliver()
		}()
		if c.receive(); time.Since(began) > 0 {
			t.Errorf("the sleeper has waited %v for a timer", time.Since(began))
		}
	})
}

func TestOutnumberedWaiterLeavesItToThePoller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, p := newMachine(1)
		p.spinners.Add(1) // another connection's
		c := newConn(t, p)
		// The frame comes at the poller's first look, before which nothing is armed.
		c.watch.link = &comesAtPeek{c}
		if steps := c.receive(); steps > 2 || c.arms != 0 {
			t.Errorf("the waiter has looked %d times, and armed %d times", steps, c.arms)
		}
		if synctest.Wait(); p.poller.running || p.spinners.Load() != 1 {
			t.Errorf("the poller runs on: %t, with %d spinners", p.poller.running, p.spinners.Load())
		}
	})
}

type comesAtPeek struct{ *conn }

func (c *comesAtPeek) Peek() (*link.Frame, error) {
	c.frames = 1
	return c.conn.Peek()
}

func TestWaiterGivesWayToTheGoroutineThatItWoke(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const calls = 1000
		m, p := newMachine(8)
		c := newConn(t, p)
		for call := range calls {
			m.woken = c.deliver
			if steps := c.receive(); call > 0 && steps > 2 {
				t.Fatalf("call %d looks %d times before it gives way", call, steps)
			}
		}
		if m.asked > calls/20 {
			t.Errorf("%d calls ask the runtime %d times", calls, m.asked)
		}
		for range calls {
			c.receiveAfter(0)
		}
		if inVain := m.handovers - calls; inVain > maxTrust {
			t.Errorf("%d waits yield although nobody can run any more", inVain)
		}
	})
}
