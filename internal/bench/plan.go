package bench

import (
	"errors"
	"fmt"
	"time"
)

// A Kind is a kind of send buffer. The receive buffer is Anon, except that Pool and CUDA receive into their own kind.
type Kind string

// The kinds of buffer.
const (
	Anon  Kind = "anon"   // a private anonymous mapping, as malloc makes for large blocks
	Heap  Kind = "heap"   // a Go slice
	Pool  Kind = "pool"   // a buffer from mpool
	Shm   Kind = "shm"    // a read-write mapping of a file in /dev/shm
	ShmRO Kind = "shm-ro" // a PROT_READ mapping of such a file, opened O_RDONLY
	CUDA  Kind = "cuda"   // a buffer from mpool/cuda
)

// A Mode is a way to send.
type Mode string

// The modes.
const (
	Plain      Mode = "plain"      // Send and Recv for one message, StartSend and StartRecv for a window
	Persistent Mode = "persistent" // requests that are made once
	Batch      Mode = "batch"      // the same, with one StartAll and one WaitAll for a window
)

// A Transport joins the two processes.
type Transport string

// The transports.
const (
	SharedMemory Transport = "shm"
	Verbs        Transport = "verbs"
	TCP          Transport = "tcp"
	UnixSocket   Transport = "unix" // a plain stream socket, as a baseline
)

// The choices.
var (
	Kinds      = []Kind{Anon, Heap, Pool, Shm, ShmRO, CUDA}
	Modes      = []Mode{Plain, Persistent, Batch}
	Transports = []Transport{SharedMemory, Verbs, TCP, UnixSocket}
)

// Networked reports whether its address is a host:port.
func (t Transport) Networked() bool { return t == Verbs || t == TCP }

// A Case is one row of the send benchmark or, if it has a Way, of the blocks benchmark.
type Case struct {
	Buffer Kind `json:"buffer"`
	Mode   Mode `json:"mode"`
	Size   Size `json:"size"`
	// Touch has the sender write, and the receiver read, every byte of every message.
	Touch bool `json:"touch,omitempty"`
	// View has the receiver read each message through Message.View. It needs Touch.
	View bool `json:"view,omitempty"`
	Blocks
}

func (c Case) String() string {
	if c.Way != "" {
		return fmt.Sprintf("%s, %s, %d blocks of %v", c.Buffer, c.Way, c.Count, c.Size)
	}
	return fmt.Sprintf("%s, %s, %v", c.Buffer, c.Mode, c.Size)
}

// Cases returns every combination.
func Cases(kinds []Kind, modes []Mode, sizes []Size, touch bool) (cases []Case) {
	for _, kind := range kinds {
		for _, mode := range modes {
			for _, size := range sizes {
				cases = append(cases, Case{Buffer: kind, Mode: mode, Size: size, Touch: touch})
			}
		}
	}
	return cases
}

// A Plan is a run of cases between two processes.
type Plan struct {
	Cases []Case
	// Verify adds untimed rounds in which each message is different and is compared in full.
	// Without it, only the last message in each direction is compared.
	Verify bool
	// Quick makes 200 times fewer rounds.
	Quick bool
	// MaxTime, if not zero, cuts the rounds and batches of a case so that it takes about that long at most.
	MaxTime time.Duration
}

// Validate returns an error if p cannot run over link.
func (p Plan) Validate(link Link) error {
	if err := OneOf("transport", link.Transport, Transports); err != nil {
		return err
	}
	switch {
	case len(p.Cases) == 0:
		return errors.New("there is nothing to measure; give each list at least one item")
	case p.MaxTime < 0:
		return errors.New("the time limit is negative")
	case link.Push && link.Transport != SharedMemory:
		return errors.New("only the shm transport can push")
	}
	processes := 2
	if link.Transport.Networked() {
		processes = 1 // The peer may be on another machine.
	}
	for _, c := range p.Cases {
		if err := c.validate(link.Transport); err != nil {
			return err
		}
		out, in := c.largestShape(p.Verify).bufferSizes(true)
		if err := checkMemory(c, c.Buffer, processes*(out+in)); err != nil {
			return err
		}
	}
	return nil
}

func (c Case) validate(over Transport) error {
	if err := errors.Join(OneOf("buffer", c.Buffer, Kinds), OneOf("mode", c.Mode, Modes)); err != nil {
		return err
	}
	switch {
	case c.Size < 0 || c.Size > maxSize:
		return fmt.Errorf("a size of %v is out of range", c.Size)
	case c.View && (c.Buffer == CUDA || c.Mode != Plain):
		return errors.New("only plain sends of host buffers can be viewed")
	case c.View && !c.Touch:
		return errors.New("a view that is not read moves no bytes; let the messages be touched")
	case c.Buffer == CUDA && c.Touch:
		return errors.New("only host buffers can be touched")
	case over == UnixSocket && (c.Buffer == CUDA || c.Mode != Plain || c.View || c.Way != ""):
		return errors.New("a Unix socket has only plain sends of host buffers")
	case c.Blocks != Blocks{}:
		return c.validateBlocks()
	}
	return nil
}

// A SendResult is what was measured for a Case.
type SendResult struct {
	Case
	LatencyNS      float64 `json:"latency_ns,omitempty"` // of a send: half a round trip
	RoundNS        float64 `json:"round_ns,omitempty"`   // of blocks: to move them all, and hear that they have come
	BytesPerSecond float64 `json:"bytes_per_second"`

	Transport Transport `json:"transport,omitempty"`
	Push      bool      `json:"push,omitempty"`     // pushing was allowed
	Path      string    `json:"path,omitempty"`     // that most messages took while bandwidth was measured
	Pushed    bool      `json:"pushed,omitempty"`   // and it took place
	Borrowed  bool      `json:"borrowed,omitempty"` // the views showed the sender's own memory
	Fallback  string    `json:"fallback,omitempty"`
	Node      string    `json:"node,omitempty"`      // of the send buffer
	RecvNode  string    `json:"recv_node,omitempty"` // of the peer's receive buffer
}
