package watch

import (
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const ringLen = 8192

// A ring is written only by the reader, in reader.c, which never waits and so
// overwrites events that nobody has taken.
type ring struct {
	head   atomic.Uint64 // the number of events so far
	events [ringLen]struct{ start, end, movedTo atomic.Uint64 }
}

// A queue has a ring for each kind of change, so that an allocator's flood of
// discards does not hide an unmapping.
type queue struct {
	turns atomic.Uint64 // odd from before the reader takes an event until count includes it
	count atomic.Uint64 // the sum of the heads
	rings [changes]ring
}

// maxPauses is how often Sync pauses for other threads' changes: a millisecond or two.
const maxPauses = 32

// Sync tells the listener of every change whose system call has returned. It
// reports whether that also holds for changes still under way, whose addresses
// may be in use again already; false means they did not let up.
//
// With nothing to tell, it makes one system call and writes no memory.
func (w *Watcher) Sync() bool {
	s := w.source.Load()
	if s == nil {
		return true
	}
	// The order matters: an event goes from the kernel to the reader to the queue.
	quiet := s.quiet()
	for try := 0; !quiet && try < maxPauses; try++ {
		pause(try)
		quiet = s.quiet()
	}
	if turn := s.queue.turns.Load(); turn%2 == 1 {
		for try := 0; s.queue.turns.Load() == turn; try++ {
			pause(try)
		}
	}
	if s.queue.count.Load() != w.told.Load() {
		w.drain(s)
	}
	return quiet
}

// Idle reports whether the listener has heard of every change, including those
// under way. It makes one system call, and neither waits nor tells.
func (w *Watcher) Idle() bool {
	s := w.source.Load()
	// In the order of Sync.
	return s == nil || s.quiet() && s.queue.turns.Load()%2 == 0 && s.queue.count.Load() == w.told.Load()
}

// Poll tells the listener of the changes that are in the queue. It makes no
// system call if there are none.
func (w *Watcher) Poll() {
	if s := w.source.Load(); s != nil && s.queue.count.Load() != w.told.Load() {
		w.drain(s)
	}
}

// pause lets the reader run, which is not a goroutine.
func pause(try int) {
	if try < 8 {
		_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
		return
	}
	_ = unix.Nanosleep(&unix.Timespec{Nsec: 10_000}, nil)
}

func (w *Watcher) drain(s *source) {
	w.draining.Lock()
	count := s.queue.count.Load()
	for change := range changes {
		w.tell(s, change)
	}
	w.told.Store(count)
	w.draining.Unlock()
	w.Listener.Settle()
}

// tell passes on the events of one ring.
func (w *Watcher) tell(s *source, change Change) {
	r := &s.queue.rings[change]
	head := r.head.Load()
	for i := w.tails[change]; i < head; i++ {
		e := &r.events[i%ringLen]
		start, end, movedTo := uintptr(e.start.Load()), uintptr(e.end.Load()), uintptr(e.movedTo.Load())
		if r.head.Load()-i >= ringLen { // overwritten, so any page may have changed
			w.Listener.Changed(0, ^uintptr(0), Discarded)
			break
		}
		w.Listener.Changed(start, end, change)
		if movedTo != 0 { // the kernel goes on watching at the new address
			w.mu.Lock()
			w.abandon(s, movedTo, movedTo+end-start)
			w.mu.Unlock()
		}
	}
	w.tails[change] = head
}
