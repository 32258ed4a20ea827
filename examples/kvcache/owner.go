package main

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"time"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/transport"
)

type leaseID struct {
	conn *transport.Conn
	tag  transport.Tag
}

type lease struct {
	id      leaseID
	window  transport.Window
	slots   []*slot
	expires time.Time
}

// An owner serves all readers from one goroutine, so its blocks need no lock.
type owner struct {
	blocks *blocks
	term   time.Duration
	queue  *transport.Queue
	leases map[leaseID]*lease
	byAge  []*lease // also those that have ended early

	mu    sync.Mutex
	conns map[uint64]*transport.Conn // by their key in the queue; guarded by mu
}

// own serves a cache of some slots until ctx ends. Each lease lasts for term.
func own(ctx context.Context, listener *transport.Listener, slots int, term time.Duration) (err error) {
	pool, err := mpool.New(mpool.Config{})
	if err != nil {
		return err
	}
	memory, err := pool.Alloc(slots * blockSize)
	defer func() { memory.Free(); err = errors.Join(err, pool.Close()) }()
	if err != nil {
		return err
	}
	o := &owner{
		blocks: newBlocks(memory.Bytes()), term: term, queue: transport.NewQueue(),
		leases: map[leaseID]*lease{}, conns: map[uint64]*transport.Conn{},
	}
	serving, stop := context.WithCancelCause(ctx)
	var accepting sync.WaitGroup
	accepting.Go(func() { stop(o.accept(serving, listener)) })
	o.serve(serving)
	accepting.Wait()
	_ = o.queue.Close()
	for _, conn := range o.conns {
		_ = conn.Close() // which revokes its windows
	}
	if ctx.Err() != nil {
		return nil
	}
	return context.Cause(serving)
}

func (o *owner) accept(ctx context.Context, listener *transport.Listener) error {
	for key := uint64(0); ; key++ {
		conn, err := listener.Accept(ctx)
		if err != nil {
			return err
		}
		o.mu.Lock()
		o.conns[key] = conn
		o.mu.Unlock()
		if err := o.queue.Watch(conn, key); err != nil {
			return err
		}
	}
}

func (o *owner) serve(ctx context.Context) {
	for events := make([]transport.Event, 64); ctx.Err() == nil; {
		untilExpiry, cancel := context.WithDeadline(ctx, o.expire())
		n, _ := o.queue.Wait(untilExpiry, events) // it fails only with its context
		cancel()
		for _, e := range events[:n] {
			o.handle(ctx, e)
		}
	}
}

func (o *owner) handle(ctx context.Context, e transport.Event) {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch conn := o.conns[e.Key]; e.Kind {
	case transport.EventArrived:
		if o.answer(ctx, conn, e) != nil {
			_ = conn.Close()
		}
	case transport.EventCompleted:
		e.Request.Free()
	case transport.EventEnded:
		_ = conn.Close() // its leases run out as usual
		delete(o.conns, e.Key)
	}
}

func (o *owner) answer(ctx context.Context, conn *transport.Conn, e transport.Event) error {
	id, request := leaseID{conn, e.Message.Tag()}, make([]byte, e.Message.Len())
	if _, err := e.Message.Recv(ctx, request); err != nil {
		return err
	}
	if l := o.leases[id]; l != nil {
		o.end(l)
	}
	if len(request) == 0 {
		return nil
	}
	keys := make([]key, len(request)/8)
	if _, err := binary.Decode(request, binary.LittleEndian, keys); err != nil {
		return err
	}
	// A blocking Send would let a reader that receives nothing hold up the others.
	reply, err := conn.StartSend(id.tag, transport.Bytes(binary.LittleEndian.AppendUint64(nil, uint64(o.lend(id, keys)))))
	if err != nil {
		return err
	}
	return o.queue.Add(reply, e.Key)
}

// lend returns 0 if the blocks cannot be lent now.
func (o *owner) lend(id leaseID, keys []key) transport.WindowID {
	l := &lease{id: id, slots: o.blocks.pin(keys), expires: time.Now().Add(o.term)}
	if l.slots == nil {
		return 0
	}
	parts := make([]transport.Buf, len(l.slots))
	for i, s := range l.slots {
		parts[i] = transport.Bytes(s.bytes)
	}
	var err error
	if l.window, err = id.conn.Expose(transport.List(parts), access.RemoteRead); err != nil {
		unpin(l.slots)
		return 0
	}
	o.leases[id], o.byAge = l, append(o.byAge, l)
	return l.window.ID()
}

// end needs nothing from the reader, which may be slow, stopped or dead.
func (o *owner) end(l *lease) {
	l.window.Revoke()
	unpin(l.slots)
	delete(o.leases, l.id)
}

// expire ends the leases that have run out, and returns when to call it again.
func (o *owner) expire() time.Time {
	now := time.Now()
	for ; len(o.byAge) > 0; o.byAge = o.byAge[1:] {
		if l := o.byAge[0]; o.leases[l.id] == l {
			if l.expires.After(now) {
				return l.expires
			}
			o.end(l)
		}
	}
	return now.Add(time.Hour)
}
