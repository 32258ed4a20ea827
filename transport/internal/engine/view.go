package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/cgroup"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/spare"
)

// View is transport.View.
type View struct {
	bytes      []byte
	state      *viewState
	generation uint64
	Borrowed   bool
}

// viewState has either a loan and the claim of its message, or a copy.
type viewState struct {
	generation atomic.Uint64 // rises at Release, which disowns the handles
	loan       link.Loan
	message    Message
	copy       []byte
}

// spareViews holds them by the power of two of their copy's size. Those of loans are with the smallest.
var spareViews [64]spare.Pool[viewState]

// View is transport.Message.View. It takes the lock.
func (m Message) View(ctx context.Context) (View, error) {
	if err := ctx.Err(); err != nil {
		return View{}, err
	}
	if m.probe == nil {
		return View{}, ErrFreed
	}
	if v, err := m.borrow(); v.Borrowed || err != nil {
		return v, err
	}
	// An allocation that the kernel refuses would end the process.
	if limit := hostMemory() / 2; int64(m.Len) > limit {
		return View{}, fmt.Errorf("%w: a View would copy a message of %d bytes, and may take %d, half of the memory; Recv or Discard it",
			ErrLimit, m.Len, limit)
	}
	class := sizeClass(m.Len)
	s := spareViews[class].Take()
	if s.copy == nil {
		s.copy = make([]byte, 1<<class)
	}
	if _, err := m.Recv(ctx, s.copy[:m.Len]); err != nil {
		spareViews[class].Put(s)
		return View{}, err
	}
	return View{s.copy[:m.Len:m.Len], s, s.generation.Load(), false}, nil
}

var hostMemory = sync.OnceValue(func() int64 {
	var machine unix.Sysinfo_t
	if unix.Sysinfo(&machine) != nil {
		return math.MaxInt64
	}
	return cgroup.Cap(int64(machine.Totalram) * int64(machine.Unit))
})

// borrow returns the zero View if the message has to be copied. It takes the lock.
func (m Message) borrow() (View, error) {
	c := m.probe.conn
	c.mu.Lock()
	defer c.leave()
	if err := m.check(); err != nil {
		return View{}, err
	}
	lender, lends := c.link.(link.Lender)
	offered := m.probe.message
	if !lends || c.life.ended() || !offered.large() || offered.withdrawn || offered.flags&listed != 0 || c.lane.Withdrawn(offered.ticket) {
		return View{}, nil
	}
	c.watch.Disarm()
	bytes, loan, err := lender.Borrow(offered.offer)
	if err != nil {
		return View{}, nil //nolint:nilerr // a copy meets whatever is serious
	}
	c.receiver.halt(offered)
	m.probe.generation++
	m.generation++
	s := spareViews[sizeClass(0)].Take()
	s.loan, s.message = loan, m
	return View{bytes, s, s.generation.Load(), true}, nil
}

// Bytes is transport.View.Bytes.
func (v View) Bytes() []byte {
	if v.state == nil || v.state.generation.Load() != v.generation {
		return nil
	}
	return v.bytes
}

// Release is transport.View.Release. It takes the lock.
func (v View) Release() (err error) {
	s := v.state
	if s == nil || !s.generation.CompareAndSwap(v.generation, v.generation+1) {
		return ErrFreed
	}
	if v.Borrowed {
		err = s.message.giveBack()
		s.loan.Return()
		s.loan, s.message = nil, Message{}
	}
	spareViews[sizeClass(len(s.copy))].Put(s)
	return err
}

// giveBack ends a borrowed message, and says why its bytes may not have been the sender's throughout.
func (m Message) giveBack() (err error) {
	c := m.probe.conn
	c.mu.Lock()
	defer c.leave()
	offered, result := m.probe.message, delivered
	switch {
	case c.life.closedHere:
		return ErrClosed
	case c.life.ended() && !errors.Is(c.life.err, io.EOF):
		result, err = refused, c.life.err
	case c.life.ended() || offered.withdrawn || c.lane.Withdrawn(offered.ticket):
		result, err = withdrawn, ErrWithdrawn
	}
	if err == nil {
		c.tally.count(false, &Status{Len: m.Len, Path: link.Mapped})
	}
	c.receiver.dispose(m.probe.unclaim(), answer{outcome: result, path: link.Mapped})
	return err
}
