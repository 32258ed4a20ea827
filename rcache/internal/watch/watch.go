// Package watch learns from userfaultfd when anonymous memory is unmapped,
// replaced, moved or discarded.
//
// A C thread reads the events, because the thread that caused one waits in the
// kernel until it is read, and can hold up the garbage collector and with it
// every goroutine.
package watch

import (
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/rcache/internal/interval"
)

// MaxWatches bounds the watched mappings. They do not merge with their
// neighbours, and a process may have only 65,530 mappings by default.
const MaxWatches = 4096

// ErrLimit reports that [MaxWatches] mappings are watched.
var ErrLimit = errors.New("too many mappings are watched")

// A Change is what has happened to watched memory.
type Change uint8

// The changes.
const (
	Discarded Change = iota // the pages may be others now
	Unmapped                // the mapping is gone too, or has moved
	changes
)

// A Listener hears of changes, on the goroutines that call [Watcher.Sync] and [Watcher.Poll].
type Listener interface {
	// Changed tells of a change to [start, end). It runs under a lock and must
	// not call the watcher.
	Changed(start, end uintptr, change Change)
	// Settle follows a run of Changed calls, under no lock.
	Settle()
}

// A Watcher watches mappings. It starts with the first [Watcher.Add] and never
// stops. A mapping can have only one, so a process should too.
//
// Lock order: draining, then mu.
type Watcher struct {
	Listener Listener

	source atomic.Pointer[source]
	told   atomic.Uint64 // events that the listener has heard; written under draining

	draining sync.Mutex
	tails    [changes]uint64 // told, for each ring; guarded by draining

	mu      sync.Mutex
	watches interval.Tree[*Watch] // by their mappings
	covers  interval.Tree[*Watch]
	refused error // why the watcher can never start
}

// A Watch is a counted interest in a mapping.
type Watch struct {
	watcher *Watcher

	// These are guarded by watcher.mu.
	mapping interval.Node[*Watch]
	cover   interval.Node[*Watch] // with the neighbours; the kernel goes on watching every mapping that overlaps it
	refs    int
	latest  sighting // of the last Add
}

// A sighting is a mapping, and how many events there had been when it was added.
// If both are the same again, its neighbours are watched already.
type sighting struct {
	start, end uintptr
	events     uint64
}

// Add watches [start, end), which must be a whole mapping: the kernel would
// split it otherwise, and the owner's mremap would fail.
func (w *Watcher) Add(start, end uintptr) (*Watch, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	s, err := w.start()
	if err != nil {
		return nil, err
	}
	watch := overlapping(&w.watches, start, end)
	if watch == nil && w.watches.Len() >= MaxWatches {
		return nil, ErrLimit
	}
	from, to, now := start, end, sighting{start, end, s.queue.count.Load()}
	if watch == nil || watch.latest != now {
		from, to = withNeighbours(start, end)
	}
	// Even under an old watch, this may be a new mapping.
	if err = s.register(from, to); err != nil && (from != start || to != end) {
		from, to = start, end // a neighbour may have another userfaultfd
		err = s.register(from, to)
	}
	if err != nil {
		return nil, err
	}
	if watch == nil {
		watch = &Watch{watcher: w}
		watch.mapping = interval.Node[*Watch]{Start: start, End: end, Value: watch}
		watch.cover = interval.Node[*Watch]{Start: from, End: to, Value: watch}
		w.watches.Insert(&watch.mapping)
		w.covers.Insert(&watch.cover)
	}
	extend(&w.watches, &watch.mapping, start, end)
	extend(&w.covers, &watch.cover, from, to)
	watch.latest = now
	watch.refs++
	return watch, nil
}

func (w *Watcher) start() (*source, error) {
	if s := w.source.Load(); s != nil || w.refused != nil {
		return s, w.refused
	}
	s, err := openSource()
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EPERM) || errors.Is(err, unix.EINVAL) {
		w.refused = err // other failures are shortages, which pass
	}
	w.source.Store(s)
	return s, err
}

// Release undoes one [Watcher.Add].
func (watch *Watch) Release() {
	w := watch.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	if watch.refs--; watch.refs == 0 {
		w.watches.Delete(&watch.mapping)
		w.covers.Delete(&watch.cover)
		w.abandon(w.source.Load(), watch.cover.Start, watch.cover.End)
	}
}

func overlapping(t *interval.Tree[*Watch], start, end uintptr) *Watch {
	for watch := range t.Overlapping(start, end) {
		return watch
	}
	return nil
}

func extend(t *interval.Tree[*Watch], n *interval.Node[*Watch], start, end uintptr) {
	if start < n.Start || end > n.End {
		t.Delete(n)
		n.Start, n.End = min(n.Start, start), max(n.End, end)
		t.Insert(n)
	}
}
