package transporttest

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/transport"
)

// In each round a lessor exposes a buffer, and revokes and overwrites it at a random moment, while a
// lessee reads its first half and writes its second. The lessee checks every read that succeeds. The
// lessor checks that its own bytes are still there when the lessee has gone on to the next round.
const (
	leaseTag transport.Tag = 0x1ea5e + iota
	usingTag
	idleTag
	abandonedTag

	largestLease = 512 << 10
)

// A lease is the message that begins a round. One for no bytes is the last.
type lease struct {
	Window transport.WindowID
	Half   int32
	Seed   int32
	Rights access.Flags
	// Unwanted says that a message follows, for the lessee to abandon.
	Unwanted bool
}

// outcomes is the lessee's answer: what has become of its uses so far.
type outcomes struct{ Read, Written, ReadsRevoked, WritesRevoked int64 }

func sendValue[T lease | outcomes](ctx context.Context, c *transport.Conn, tag transport.Tag, value T) error {
	b, _ := binary.Append(nil, binary.LittleEndian, value) // it fails only for types without a fixed size
	return c.Send(ctx, tag, b)
}

func receiveValue[T lease | outcomes](ctx context.Context, c *transport.Conn, tag transport.Tag, into *T) error {
	b := make([]byte, binary.Size(into))
	_, err := c.Recv(ctx, tag, b)
	if err == nil {
		_, err = binary.Decode(b, binary.LittleEndian, into)
	}
	return err
}

type lessor struct {
	conn     *transport.Conn
	random   *rand.Rand
	memory   []byte // of twice largestLease, used in turns
	rounds   int
	outcomes outcomes

	takenBack []byte // in the last round
}

// run goes on while more says so, and returns the first error.
func (l *lessor) run(ctx context.Context, more func() bool) error {
	idle, err := l.conn.StartRecv(idleTag, transport.Buf{})
	defer idle.Free()
	for err == nil && more() {
		err = l.round(ctx, idle)
	}
	if err == nil {
		err = sendValue(ctx, l.conn, leaseTag, lease{})
	}
	if late := l.checkTakenBack(); late != nil {
		return late
	}
	return err
}

func (l *lessor) round(ctx context.Context, idle transport.Request) error {
	half, seed := 1+l.random.IntN(1<<(6+l.random.IntN(8))), l.rounds+1
	if l.random.IntN(200) == 0 {
		half = 1 + l.random.IntN(largestLease/2)
	}
	b := Fill(l.memory[seed%2*largestLease:][:2*half], seed)
	buf, rights := transport.Bytes(b), [...]access.Flags{access.RemoteRead, access.RemoteWrite, bothRights}[l.random.IntN(3)]
	if l.random.IntN(4) == 0 {
		buf = joined(b[:half/2:half/2], b[half/2:]).Buf
	}
	w, err := l.conn.Expose(buf, rights)
	if err != nil {
		return err
	}
	unwanted := l.random.IntN(100) == 0
	if err = sendValue(ctx, l.conn, leaseTag, lease{w.ID(), int32(half), int32(seed), rights, unwanted}); err == nil && unwanted {
		err = l.conn.Send(ctx, abandonedTag, b)
	}
	if err == nil {
		err = receiveValue(ctx, l.conn, usingTag, &l.outcomes)
	}
	for range l.random.IntN(8 + half/256) {
		_, _, _ = idle.Test() // serves the lessee for a while
	}
	w.Revoke()
	Fill(b, -seed)
	if late := l.checkTakenBack(); late != nil {
		return late
	}
	l.takenBack, l.rounds = b, seed
	return err
}

func (l *lessor) checkTakenBack() error {
	if err := Verify(l.takenBack, len(l.takenBack), -l.rounds); err != nil {
		return fmt.Errorf("a write has landed after Revoke: %w", err)
	}
	return nil
}

type lessee struct {
	conn     *transport.Conn
	random   *rand.Rand
	memory   []byte // of largestLease
	outcomes outcomes
}

func (l *lessee) run(ctx context.Context) error {
	for {
		var next lease
		if err := receiveValue(ctx, l.conn, leaseTag, &next); err != nil {
			return err
		}
		if next.Unwanted {
			l.conn.Abandon(abandonedTag)
		}
		err := sendValue(ctx, l.conn, usingTag, l.outcomes)
		if next.Half == 0 {
			return err
		}
		for uses := 0; err == nil && uses < 4; uses++ {
			err = l.use(ctx, next)
		}
		if err != nil && !errors.Is(err, transport.ErrRevoked) {
			return fmt.Errorf("using %+v: %w", next, err)
		}
	}
}

func (l *lessee) use(ctx context.Context, of lease) error {
	half, reads := int(of.Half), of.Rights == access.RemoteRead || of.Rights == bothRights && l.random.IntN(2) == 0
	b, start, offset, succeeded, revoked := l.memory[:half], l.conn.StartWrite, half, &l.outcomes.Written, &l.outcomes.WritesRevoked
	if clear(b); reads {
		start, offset, succeeded, revoked = l.conn.StartRead, 0, &l.outcomes.Read, &l.outcomes.ReadsRevoked
	}
	first := l.random.IntN(half)
	r, err := start(of.Window, []transport.Extent{{Offset: offset, Len: first}, {Offset: offset + first, Len: half - first}}, transport.Bytes(b))
	if err != nil {
		return err
	}
	defer r.Free()
	if l.random.IntN(16) == 0 {
		r.Cancel()
	}
	switch _, err = r.Wait(ctx); {
	case errors.Is(err, transport.ErrCanceled):
		return nil
	case errors.Is(err, transport.ErrRevoked):
		*revoked++
	case err == nil:
		if *succeeded++; reads {
			err = Verify(b, half, int(of.Seed))
		}
	}
	return err
}
