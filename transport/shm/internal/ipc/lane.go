// Package ipc moves messages between the GPU memory of two processes on one
// machine, by device copies through IPC mappings. The driver comes with each buffer.
//
// The receiver copies, unless it invites the sender to. A GPU takes far longer to
// switch between two processes than to copy a megabyte, so where pushing is
// allowed, the same end makes the copies of both directions.
//
// A GPU gets memory back only when every importer has closed it. So an owner tells
// the peer before it frees an allocation that it has named, and waits for the answer.
package ipc

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/rcache"
)

// freePatience is how long a free waits for one peer.
const freePatience = time.Second

// A notice is one of these and an allocation's id.
const (
	noticeFreeing byte = iota
	noticeClosed
)

func noticeOf(kind byte, id link.AllocationID) []byte { return append([]byte{kind}, bytesOf(&id)...) }

// Lane is one connection's lane. It calls no driver until it is given device memory.
type Lane struct {
	// SameProcess says that the peer is this process, whose memory needs no opening.
	SameProcess bool
	// Invites says that this end leaves the copies to the sender.
	Invites bool
	// Forbidden says that either end forbids the path.
	Forbidden bool
	// Notify passes a notice to the peer's lane, in order with other notices but not
	// with frames. Any goroutine may call it at any time, and it never blocks.
	Notify func(notice []byte)

	// mu guards the rest, since only a binding's methods run under the connection's lock.
	mu      sync.Mutex
	stopped bool
	gpus    map[rcache.Device]gpu
	named   map[link.AllocationID]bool          // what the peer may have open
	awaited map[link.AllocationID]chan struct{} // closed by the peer's answer
	freed   []link.AllocationID                 // the peer's latest frees
	overdue bool                                // the peer let a free wait in vain, and has not answered since
}

type gpu struct {
	link.Copier
	unwatch func()
}

func (g gpu) close() {
	g.unwatch()
	g.Close()
}

var errStopped = errors.New("shm: the connection has ended")

// copier makes a GPU's copier when it is first needed.
func (l *Lane) copier(s link.Span) (link.Copier, error) {
	id := s.Region.Device
	l.mu.Lock()
	g, ok := l.gpus[id]
	l.mu.Unlock()
	if ok {
		return g.Copier, nil
	}
	copier, err := s.Backend.NewCopier(s, l.wasFreed)
	if err != nil {
		return nil, err
	}
	g = gpu{copier, s.Backend.OnFree(l.freeing)}
	l.mu.Lock()
	rival, late := l.gpus[id]
	stopped := l.stopped
	if !late && !stopped {
		if l.gpus == nil {
			l.gpus, l.named, l.awaited = map[rcache.Device]gpu{}, map[link.AllocationID]bool{}, map[link.AllocationID]chan struct{}{}
		}
		l.gpus[id] = g
	}
	l.mu.Unlock()
	switch {
	case stopped:
		g.close()
		return nil, errStopped
	case late:
		g.close()
		return rival.Copier, nil
	}
	return copier, nil
}

// export makes a handle for the peer, which from now on is told when the allocation ends.
func (l *Lane) export(s link.Span) (link.Handle, error) {
	h, err := s.Backend.Export(s)
	if err == nil && !l.SameProcess {
		l.mu.Lock()
		defer l.mu.Unlock()
		if !l.stopped {
			l.named[h.Allocation] = true
		}
	}
	return h, err
}

// freeing tells the peer of an allocation's end, and waits until it has let go.
func (l *Lane) freeing(id link.AllocationID) {
	l.mu.Lock()
	named, wait, answered := l.named[id], !l.overdue, make(chan struct{})
	if delete(l.named, id); named && wait {
		l.awaited[id] = answered
	}
	l.mu.Unlock()
	if !named {
		return
	}
	if l.Notify(noticeOf(noticeFreeing, id)); !wait {
		return
	}
	select {
	case <-answered:
	case <-time.After(freePatience):
		l.mu.Lock()
		defer l.mu.Unlock()
		_, l.overdue = l.awaited[id]
		delete(l.awaited, id)
	}
}

// Notice takes a notice from the peer. It needs no lock, and may follow Stop.
func (l *Lane) Notice(notice []byte) error {
	var id link.AllocationID
	if len(notice) != 1+len(bytesOf(&id)) || notice[0] > noticeClosed {
		return link.Violation("a device notice of %d bytes", len(notice))
	}
	copy(bytesOf(&id), notice[1:])
	if notice[0] == noticeFreeing {
		l.forget(id)
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.overdue = false; l.awaited[id] != nil {
		close(l.awaited[id])
		delete(l.awaited, id)
	}
	return nil
}

// forget answers the peer once its allocation is closed here. That waits for this
// process's kernels, which may be waiting for the connection, so it has a goroutine of its own.
func (l *Lane) forget(id link.AllocationID) {
	l.mu.Lock()
	// The notice can overtake a withdrawn offer of the allocation. There are at most as many of those as offers.
	l.freed = append(l.freed[max(len(l.freed)+1-link.MaxOffers, 0):], id)
	gpus := slices.Collect(maps.Values(l.gpus))
	l.mu.Unlock()

	var closers []func()
	for _, g := range gpus {
		if closeIt := g.Forget(id); closeIt != nil {
			closers = append(closers, closeIt)
		}
	}
	finish := func() {
		for _, closeIt := range closers {
			closeIt()
		}
		l.Notify(noticeOf(noticeClosed, id))
	}
	if len(closers) > 0 {
		go finish()
	} else {
		finish()
	}
}

func (l *Lane) wasFreed(id link.AllocationID) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Contains(l.freed, id)
}

// Stop waits until the copies that were started have ended. It also closes the
// mappings, since a dead peer's memory stays on the GPU for as long as it is mapped.
func (l *Lane) Stop() {
	l.mu.Lock()
	gpus := l.gpus
	for _, answered := range l.awaited {
		close(answered)
	}
	l.stopped, l.gpus, l.named, l.awaited = true, nil, nil, nil
	l.mu.Unlock()
	for _, g := range gpus {
		g.close()
	}
}
