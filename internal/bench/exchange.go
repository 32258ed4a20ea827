package bench

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
)

const (
	// window is how many messages are in flight while bandwidth is measured.
	window = 64

	// Messages that are written or checked one by one each need memory of their own. A window of them is cut
	// to fit in maxWindowBytes, though not below two.
	maxWindowBytes = 16 * MiB

	cacheLine = 64
)

// A shape describes the messages that one process sends in a round.
type shape struct {
	count, size int
	apart       bool // each message has memory of its own
	touch, view bool

	// With a way, count is of blocks, which need not be a message each.
	way    Way
	stride int
}

// largestShape is the shape that c's buffers must hold.
func (c Case) largestShape(verify bool) shape {
	if c.Way != "" {
		return c.blocksShape()
	}
	s := shape{count: window, size: int(c.Size), touch: c.Touch, view: c.View}
	if c.Touch || verify {
		s.count, s.apart = min(window, max(2, int(maxWindowBytes/max(c.Size, 1)))), true
	}
	return s
}

// bufferSizes returns what a process needs to send from, and to receive into.
func (s shape) bufferSizes(leader bool) (out, in int) {
	size := max((s.slots()-1)*s.pitch()+s.size, 1)
	switch {
	case s.way == "":
		return size, size
	case leader: // blocks go only one way
		return size, 1
	}
	return 1, size
}

// pitch is the distance between the slots of a buffer.
func (s shape) pitch() int {
	switch {
	case s.way != "":
		return max(s.stride, s.size)
	case s.apart:
		return (s.size + cacheLine - 1) &^ (cacheLine - 1)
	}
	return 0
}

func (s shape) scattered() bool { return s.way != "" && s.way != Contiguous && s.stride == 0 }

// slots is how many places for a message or a block a buffer has.
func (s shape) slots() int {
	if s.scattered() {
		return 2 * s.count
	}
	return s.count
}

// offsets returns where the sender's messages or blocks lie in their buffer, or the receiver's. Both ends know both.
func (s shape) offsets(sender bool) []int {
	offsets := make([]int, s.slots())
	for i := range offsets {
		offsets[i] = i * s.pitch()
	}
	if s.scattered() {
		var seed [32]byte
		if sender {
			seed[0] = 1
		}
		rand.New(rand.NewChaCha8(seed)).Shuffle(len(offsets), func(i, j int) { offsets[i], offsets[j] = offsets[j], offsets[i] })
	}
	return offsets[:s.count]
}

// An endpoint is one process's half of a case.
type endpoint struct {
	conn    Conn
	mode    Mode
	leader  bool
	out, in buffer
	serial  uint32 // of the latest contents
}

// allocate makes the buffers. The caller must free them, also after an error.
func (e *endpoint) allocate(kind Kind, s shape, push bool) error {
	out, in := s.bufferSizes(e.leader)
	if err := e.out.allocate(kind, out, push); err != nil {
		return err
	}
	if kind != Pool && kind != CUDA {
		kind = Anon
	}
	return e.in.allocate(kind, in, push)
}

// An exchange runs rounds, in which the leader sends the request and the follower the answer.
type exchange struct {
	*endpoint
	request, answer *flow
}

// withExchange calls use with an exchange whose requests have shape s. The answer to a single message is one of
// the same size, and that to a window or to blocks is empty.
func (e *endpoint) withExchange(s shape, use func(exchange) error) error {
	x := exchange{e,
		&flow{shape: s, conn: e.conn, sending: e.leader, mode: e.mode},
		&flow{shape: s, conn: e.conn, sending: !e.leader, mode: e.mode}}
	defer x.request.free()
	defer x.answer.free()
	if s.count > 1 || s.way != "" {
		x.answer.shape = shape{count: 1}
	}
	sends, recvs := x.directions()
	if err := cmp.Or(sends.prepare(e.out.part), recvs.prepare(e.in.part)); err != nil {
		return err
	}
	return use(x)
}

func (x exchange) directions() (sends, recvs *flow) {
	if x.leader {
		return x.request, x.answer
	}
	return x.answer, x.request
}

func (x exchange) run(ctx context.Context, rounds int) error {
	for range rounds {
		if err := x.request.run(ctx); err != nil {
			return err
		}
		if x.request.way.oneSided() {
			continue // Its own last message is the answer.
		}
		if err := x.answer.run(ctx); err != nil {
			return err
		}
	}
	return ctx.Err()
}

var errCorrupt = errors.New("the received bytes differ from those sent")

// pieceSize bounds the memory that a check needs beside the buffers.
const pieceSize = 256 << 10

// checked gives the send buffer new contents, calls transfer, and compares what has arrived with what the peer,
// which does the same, must have sent.
func (x exchange) checked(ctx context.Context, transfer func() error) error {
	x.serial++
	sends, recvs := x.directions()
	scratch := make([]byte, min(x.request.size, pieceSize))
	err := cmp.Or(
		x.eachPiece(recvs, func(p part, contents []byte, _ int) error { return p.write(scratch[:len(contents)]) }),
		x.eachPiece(sends, func(p part, contents []byte, _ int) error { return p.write(contents) }))
	if err == nil {
		err = transfer()
	}
	if err == nil && x.request.view {
		recvs.keepsViews = true // Only so is there something to compare.
		err = x.run(ctx, 1)
		recvs.keepsViews = false
	}
	if err != nil {
		return err
	}
	return x.eachPiece(recvs, func(p part, want []byte, at int) error {
		got := scratch[:len(want)]
		if err := p.read(got); err != nil || bytes.Equal(got, want) {
			return err
		}
		for ; got[0] == want[0]; got, want = got[1:], want[1:] {
			at++
		}
		return fmt.Errorf("%w, from byte %d on", errCorrupt, at)
	})
}

// eachPiece calls do for the memory of f, with the bytes that its sender puts there and their offset in the message.
// They differ by check, direction and message.
func (x exchange) eachPiece(f *flow, do func(p part, contents []byte, at int) error) error {
	var seed [32]byte
	if binary.LittleEndian.PutUint32(seed[1:], x.serial); f == x.answer {
		seed[0] = 1
	}
	random, contents, parts := rand.NewChaCha8(seed), make([]byte, min(f.size, pieceSize)), f.parts
	if !f.apart {
		parts = parts[:1]
	}
	paint(contents)
	for _, p := range parts {
		for at := 0; at < f.size; at += pieceSize {
			piece := contents[:min(f.size-at, pieceSize)]
			if !f.touch {
				_, _ = random.Read(piece) // It never fails.
			}
			if err := do(p.slice(at, len(piece)), piece, at); err != nil {
				return err
			}
		}
	}
	return nil
}
