package transporttest

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"time"

	"github.com/pinpool/pinpool/transport"
)

// exchange is one end of the soak test's traffic: several streams each way, each
// with its own tag and a goroutine at either end.
type exchange struct {
	conn  *transport.Conn
	store *Store
	seed  int
	side  int // 0 or 1
	tally *tally
	// enough makes each stream end with its next message.
	enough atomic.Bool
}

// largestOf holds each stream's largest message.
var largestOf = []int{5 << 20, 300 << 10, 70 << 10, 20 << 10}

// run returns the gravest error of any stream.
func (x *exchange) run(ctx context.Context) (err error) {
	results := make(chan error)
	for tag, largest := range largestOf {
		for i, half := range []func(*stream, context.Context) error{(*stream).sendAll, (*stream).receiveAll} {
			random := rand.New(rand.NewPCG(uint64(x.seed), uint64(tag<<2|i<<1|x.side)))
			s := &stream{exchange: x, tag: transport.Tag(tag), largest: largest, random: random, buffer: Buffer{Free: func() {}}}
			go func() {
				err := half(s, ctx)
				s.buffer.Free()
				results <- err
			}()
		}
	}
	go func() { results <- x.lease(ctx, true) }()
	go func() { results <- x.lease(ctx, false) }()
	var lost error
	for range 2*len(largestOf) + 2 {
		switch result := <-results; {
		case errors.Is(result, transport.ErrPeerLost):
			lost = result
		case result != nil && err == nil:
			err = result
			x.enough.Store(true)
			_ = x.conn.Close() // ends the other streams
		}
	}
	return cmp.Or(err, lost)
}

// lease is the lessor or the lessee of windows, beside the streams.
func (x *exchange) lease(ctx context.Context, owns bool) error {
	random := rand.New(rand.NewPCG(uint64(x.seed), uint64(x.side)))
	b, err := x.store.Alloc([]Kind{Pool, Anonymous, Shm}[random.IntN(3)], 2*largestLease, 0)
	if err != nil {
		return err
	}
	defer b.Free()
	if !owns {
		return (&lessee{conn: x.conn, random: random, memory: b.Bytes}).run(ctx)
	}
	l := lessor{conn: x.conn, random: random, memory: b.Bytes}
	defer func() { x.tally.windows.Add(int64(l.rounds)) }()
	if err := l.run(ctx, func() bool { return !x.enough.Load() }); err != nil {
		return err
	}
	return receiveValue(ctx, x.conn, usingTag, &l.outcomes) // so that Close does not cut the last use short
}

// header begins each message, and the pattern of its number fills the rest.
type header struct {
	Number uint32 // rises with each send, whatever its result
	Sure   uint32 // the last one whose send succeeded, and so must have arrived
	Size   uint32
	Last   bool
}

const headerSize = 13

// stream is the sending or the receiving half of one.
type stream struct {
	*exchange
	tag     transport.Tag
	largest int
	random  *rand.Rand
	buffer  Buffer
	kind    Kind
}

// size is near a power of two half of the time, since that is where limits are.
func (s *stream) size() int {
	size := 1 << s.random.IntN(23)
	if s.random.IntN(2) == 0 {
		size += s.random.IntN(3) - 1
	} else {
		size += s.random.IntN(size)
	}
	return max(size%(s.largest+1), headerSize)
}

// remap replaces the buffer with one of any kind, or of a writable one.
func (s *stream) remap(size, seed int, writable bool) (err error) {
	s.buffer.Free()
	for {
		s.kind = Kinds[s.random.IntN(len(Kinds))]
		// A child that is killed while it makes a System V segment would leave it behind.
		if writable && !s.kind.Writable() || s.kind == SystemV && s.side == 1 || s.kind == Disk && s.store.DiskDir == "" {
			continue
		}
		if s.buffer, err = s.store.Alloc(s.kind, size, seed); err != nil {
			s.buffer.Free = func() {}
		}
		return err
	}
}

// compose returns the message for h, in the last buffer or a new one.
func (s *stream) compose(h header) ([]byte, error) {
	size, seed := int(h.Size), int(h.Number)
	if size > len(s.buffer.Bytes) || !s.kind.Writable() || s.random.IntN(16) == 0 {
		if err := s.remap(size, seed, false); err != nil {
			return nil, err
		}
	}
	b := s.buffer.Bytes[:size]
	if s.kind.Writable() {
		_, err := binary.Encode(Fill(b, seed), binary.LittleEndian, h)
		return b, err
	}
	file, err := os.OpenFile(s.buffer.Path, os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	return b, errors.Join(binary.Write(file, binary.LittleEndian, h), file.Close())
}

func (s *stream) sendAll(ctx context.Context) error {
	for h := (header{Number: 1}); ; h.Number++ {
		h.Size, h.Last = uint32(s.size()), s.enough.Load()
		b, err := s.compose(h)
		if err != nil {
			return err
		}
		err = s.send(ctx, b, h.Last)
		if s.kind.Writable() {
			clear(b) // the buffer is ours again
		}
		switch {
		case err == nil && h.Last:
			return nil
		case err == nil:
			h.Sure = h.Number
		case !s.cancelled(ctx, err):
			return fmt.Errorf("tag %d: sending %+v from %s: %w", s.tag, h, s.kind, err)
		}
	}
}

func (s *stream) receiveAll(ctx context.Context) error {
	var previous header
	for !previous.Last {
		if s.buffer.Bytes == nil || s.random.IntN(64) == 0 {
			if err := s.remap(s.largest, 0, true); err != nil {
				return err
			}
		}
		n, err := s.receive(ctx, s.buffer.Bytes)
		if err == nil {
			previous, err = check(s.buffer.Bytes[:n], previous)
			s.tally.messages.Add(1)
			s.tally.bytes.Add(int64(n))
		}
		if err != nil && !s.cancelled(ctx, err) {
			return fmt.Errorf("tag %d: receiving into %s: %w", s.tag, s.kind, err)
		}
	}
	s.enough.Store(true)
	return nil
}

// check returns the header of a message that is whole and rightly follows previous.
func check(b []byte, previous header) (h header, err error) {
	if _, err := binary.Decode(b, binary.LittleEndian, &h); err != nil {
		return h, err
	}
	switch {
	case h.Number <= previous.Number:
		return h, fmt.Errorf("%+v is repeated or out of order after %+v", h, previous)
	case h.Sure > previous.Number:
		return h, fmt.Errorf("a message is lost between %+v and %+v", previous, h)
	}
	Fill(b[:headerSize], int(h.Number))
	return h, Verify(b, int(h.Size), int(h.Number))
}

func (s *stream) cancelled(ctx context.Context, err error) bool {
	if ctx.Err() != nil || !givenUp(err) && !errors.Is(err, context.DeadlineExceeded) {
		return false
	}
	s.tally.cancelled.Add(1)
	return true
}

// perhapsBrief returns a context that ends early one time in eight.
func (s *stream) perhapsBrief(ctx context.Context) (context.Context, context.CancelFunc) {
	if s.random.IntN(8) != 0 {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, time.Microsecond<<s.random.IntN(12))
}

// send takes one of the three forms. A stream's last send is not cancelled, as
// it might arrive all the same, and then nobody would receive its repetition.
func (s *stream) send(ctx context.Context, b []byte, last bool) error {
	if last {
		return s.conn.Send(ctx, s.tag, b)
	}
	ctx, cancel := s.perhapsBrief(ctx)
	defer cancel()
	if s.random.IntN(3) == 0 {
		return s.conn.Send(ctx, s.tag, b)
	}
	_, err := s.request(ctx, b, s.conn.NewSend, s.conn.StartSend)
	return err
}

func (s *stream) receive(patient context.Context, b []byte) (int, error) {
	ctx, cancel := s.perhapsBrief(patient)
	defer cancel()
	form := s.random.IntN(5)
	if form == 0 {
		return s.conn.Recv(ctx, s.tag, b)
	}
	if form > 2 {
		return s.request(ctx, b, s.conn.NewRecv, s.conn.StartRecv)
	}
	m, err := s.conn.Probe(ctx, s.tag)
	if err != nil {
		return 0, err
	}
	if form == 1 {
		return m.Recv(patient, b)
	}
	v, err := m.View(patient)
	if err != nil {
		return 0, err
	}
	return copy(b, v.Bytes()), v.Release()
}

// perhapsCut returns b as it is, or as a list of parts that cannot be joined again.
func (s *stream) perhapsCut(b []byte) transport.Buf {
	if s.random.IntN(2) == 0 {
		return transport.Bytes(b)
	}
	var pieces [][]byte
	for longest := max(len(b)>>s.random.IntN(8), 1); len(b) > 0; {
		n := min(1+s.random.IntN(longest), len(b))
		pieces, b = append(pieces, b[:n:n]), b[n:]
	}
	return joined(pieces...).Buf
}

type requestMaker func(transport.Tag, transport.Buf) (transport.Request, error)

func (s *stream) request(ctx context.Context, b []byte, persistent, started requestMaker) (int, error) {
	var r transport.Request
	var err error
	if s.random.IntN(2) == 0 {
		r, err = started(s.tag, s.perhapsCut(b))
	} else if r, err = persistent(s.tag, s.perhapsCut(b)); err == nil {
		err = r.Start()
	}
	defer r.Free()
	if err != nil {
		return 0, err
	}
	if s.random.IntN(2) == 0 {
		_, _ = r.Wait(ctx)
	} else {
		q := transport.NewQueue()
		defer q.Close()
		if err := q.Add(r, 0); err != nil {
			return 0, err
		}
		_, _ = q.Wait(ctx, make([]transport.Event, 1))
	}
	r.Cancel() // does nothing unless ctx has ended
	status, _, err := r.Test()
	return status.Len, err
}
