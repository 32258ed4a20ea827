package standin

import (
	"net/rpc"
	"os"
	"time"
)

// Counts is what a card has done, and what it holds now.
type Counts struct {
	Doorbells, Requests, Fences, Completions int
	Reads, Sends                             int
	NotReady                                 int // sends that found no buffer at first
	ReceivedBytes                            int // of payload
	MostInFlight                             int // bytes of one queue pair's requests

	Contexts, Regions, RelaxedRegions, QueuePairs, CompletionQueues int
	Vectors                                                         int // that those interrupt on
	SharedReceives                                                  int // that are posted
	PinnedBytes                                                     int // of regions and queues
}

// An Event is something that happens to a card.
type Event uint8

// The events.
const (
	PortDown Event = iota
	PortUp
	Reset // all that was open fails for ever, and the card can be opened again
)

// Incident is an Event and the name of its card.
type Incident struct {
	Card  string
	Event Event
}

// Controls is a test's hand on the fabric.
type Controls struct{ client *rpc.Client }

// Dial returns the controls of the fabric that this process was started with.
func Dial() (*Controls, error) {
	client, err := rpc.Dial("unix", os.Getenv(variable)+"/controls")
	return &Controls{client}, err
}

// call panics, since the fabric outlives the test.
func call[Reply, Argument any](c *Controls, method string, argument Argument) (reply Reply) {
	if err := c.client.Call("Operator."+method, argument, &reply); err != nil {
		panic(err)
	}
	return reply
}

// Counts returns those of a card.
func (c *Controls) Counts(card string) Counts { return call[Counts](c, "Count", card) }

// Inject has something happen to a card.
func (c *Controls) Inject(card string, e Event) { call[bool](c, "Inject", Incident{card, e}) }

// StopClock makes requests take time, which passes only in Advance. Until then all happens at once.
// With false, everything catches up.
func (c *Controls) StopClock(stopped bool) { call[bool](c, "StopClock", stopped) }

// Advance lets time pass until the next completion, unless a queue has been used since the
// last call or has completions to poll. So the program's own work takes no time. It returns the time.
func (c *Controls) Advance() time.Duration { return call[time.Duration](c, "Advance", true) }

// Operator is the fabric's end of Controls. Its methods have the form that package rpc wants.
type Operator struct{ f *fabric }

// Count serves Controls.Counts.
func (o *Operator) Count(name string, counts *Counts) error {
	o.f.mu.Lock()
	defer o.f.mu.Unlock()
	c := o.f.card(name)
	*counts = c.counts
	vectors := map[uint64]bool{}
	for s := range c.sessions {
		counts.Contexts++
		for _, object := range s.objects {
			switch counts.PinnedBytes += object.pinned(); object := object.(type) {
			case *region:
				counts.Regions++
				counts.RelaxedRegions += int(object.access / relaxed & 1)
			case *queuePair:
				counts.QueuePairs++
			case *completionQueue:
				counts.CompletionQueues++
				vectors[object.vector] = true
			case *receiveQueue:
				counts.SharedReceives += len(object.posted)
			}
		}
	}
	counts.Vectors = len(vectors)
	return nil
}

// Inject serves Controls.Inject.
func (o *Operator) Inject(i Incident, _ *bool) error {
	const deviceFatal, portActive, portError = 8, 9, 10
	o.f.mu.Lock()
	defer o.f.mu.Unlock()
	c := o.f.card(i.Card)
	c.down = i.Event == PortDown
	for s := range c.sessions {
		s.dead = s.dead || i.Event == Reset
		notify(s.async, [...]uint64{PortDown: portError, PortUp: portActive, Reset: deviceFatal}[i.Event], 1)
		if s.dead {
			s.destroyAll()
		}
	}
	return o.f.writeSysfs()
}

// StopClock serves Controls.StopClock.
func (o *Operator) StopClock(stopped bool, _ *bool) error {
	o.f.mu.Lock()
	defer o.f.mu.Unlock()
	o.f.stopped = stopped
	o.f.catchUp()
	return nil
}

// Advance serves Controls.Advance.
func (o *Operator) Advance(_ bool, now *time.Duration) error {
	f := o.f
	f.mu.Lock()
	defer f.mu.Unlock()
	for !f.used && f.unpolled == 0 && f.step() { //nolint:revive // the step does the work
	}
	f.used, *now = false, time.Duration(f.now)
	return nil
}
