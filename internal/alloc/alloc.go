// Package alloc is the allocator behind every pool.
//
// It takes chunks from a [Source] and hands out blocks of them. It never touches that memory, which may be a
// GPU's: all its books are on the Go heap.
//
// Chunks are cut into spans, which split and coalesce. A large block is a span. Small blocks of one size class
// share a span, called a slab, that belongs to one shard; there is a shard for each processor, so that goroutines
// rarely meet on a lock.
//
// Lock order: Allocator.prefillTurn, Allocator.growing, deferred.mu, shard.mu, heap.mu.
package alloc

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// An Allocator hands out blocks of chunks that each carry a value of type T. It is safe for concurrent use.
type Allocator[T any] struct {
	cfg     Config
	source  func(ctx context.Context, size int) (Chunk[T], error)
	shards  []shard[T] // a power of two of them
	classes []uint8    // of the small sizes, in steps of MinAlignment, once they are aligned

	// Every Free reads these two after it has taken the lock under which it returns its block. Close and AllocWait
	// write them before they take that lock to look for free blocks, so one side always sees the other.
	closed  atomic.Bool
	waiters atomic.Int32

	turn chan struct{}   // held by the first waiter
	wake chan struct{}   // tells it that a block came back
	life context.Context // ended by Close
	end  context.CancelFunc
	_    cacheLinePad

	growing    sync.Mutex // held while chunks come and go, so that concurrent misses take turns
	releaseErr error      // the first failed release that no caller has seen; guarded by growing
	lastChunk  int        // the size of the newest chunk, or 0 after a refusal; guarded by growing

	prefillTurn chan struct{} // held by the Prefill that runs
	prefilling  *prefill[T]   // guarded by growing

	heap     heap[T]
	deferred deferred[T]

	doubleFrees, waits, failures atomic.Uint64
}

// New returns an empty Allocator, which asks source for a chunk when it first needs one.
func New[T any](source Source[T], cfg Config) (*Allocator[T], error) {
	return newAllocator(func(_ context.Context, size int) (Chunk[T], error) { return source(size) }, cfg)
}

// newAllocator is New for a source that can be stopped in the middle of a chunk.
func newAllocator[T any](source func(context.Context, int) (Chunk[T], error), cfg Config) (*Allocator[T], error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	a := &Allocator[T]{
		cfg:     cfg,
		source:  source,
		shards:  make([]shard[T], shardCount()),
		classes: classTable(cfg.Alignment),
		turn:    make(chan struct{}, 1),
		wake:    make(chan struct{}, 1),

		prefillTurn: make(chan struct{}, 1),
	}
	a.life, a.end = context.WithCancel(context.Background())
	a.heap.settled.L = &a.heap.mu
	return a, nil
}

// Alloc returns a block of size bytes. It does not wait for other blocks or for fences.
func (a *Allocator[T]) Alloc(size int) (Block[T], error) {
	if s := a.takeLocal(size); s != nil {
		return a.block(s, size), nil
	}
	return a.counted(a.alloc(size))
}

// takeLocal is the fast path: it returns a slot of this processor's shard, or nil.
func (a *Allocator[T]) takeLocal(size int) *slot[T] {
	step := uint(size-1) / MinAlignment
	if step >= uint(len(a.classes)) || a.closed.Load() {
		return nil
	}
	sh := a.localShard()
	sh.mu.Lock()
	s := sh.pop(class(a.classes[step]))
	sh.mu.Unlock()
	return s
}

func (a *Allocator[T]) block(s *slot[T], size int) Block[T] {
	return Block[T]{owner: a, slot: s, generation: s.generation.Load(), size: size}
}

func (a *Allocator[T]) counted(b Block[T], err error) (Block[T], error) {
	if err != nil {
		a.failures.Add(1)
	}
	return b, err
}

func (a *Allocator[T]) alloc(size int) (Block[T], error) {
	if size < 0 || int64(size) > a.cfg.MaxBytes {
		return Block[T]{}, a.sizeError(size)
	}
	if a.closed.Load() {
		return Block[T]{}, ErrClosed
	}
	s := a.takeLocal(max(size, 1))
	if s == nil {
		var err error
		if s, err = a.allocSpan(roundUp(max(size, 1), a.cfg.Alignment)); err != nil {
			return Block[T]{}, err
		}
	}
	return a.block(s, size), nil
}

func (a *Allocator[T]) sizeError(size int) error {
	switch {
	case a.closed.Load():
		return ErrClosed
	case size < 0:
		return fmt.Errorf("mpool: cannot allocate %d bytes: the size is negative", size)
	}
	if a.cfg.limitedBy != nil {
		return fmt.Errorf("%w: %w: %d bytes asked, and MaxBytes is %d because %w", ErrExhausted, ErrTooLarge, size, a.cfg.MaxBytes, a.cfg.limitedBy)
	}
	return fmt.Errorf("%w: %d bytes asked, MaxBytes is %d; raise MaxBytes", ErrTooLarge, size, a.cfg.MaxBytes)
}

// AllocWait is like Alloc, but when memory is exhausted it waits for blocks to come back. Waiters are served in
// order of arrival, so small blocks cannot starve a large one.
func (a *Allocator[T]) AllocWait(ctx context.Context, size int) (Block[T], error) {
	return a.counted(a.allocWait(ctx, size))
}

func (a *Allocator[T]) allocWait(ctx context.Context, size int) (Block[T], error) {
	if err := ctx.Err(); err != nil {
		return Block[T]{}, err
	}
	if a.waiters.Load() == 0 || size < 0 || int64(size) > a.cfg.MaxBytes {
		if b, err := a.alloc(size); !worthWaiting(err) {
			return b, err
		}
	}
	a.waits.Add(1)
	a.waiters.Add(1)
	defer a.waiters.Add(-1)
	select {
	case a.turn <- struct{}{}:
		defer func() { <-a.turn }()
	case <-ctx.Done():
		return Block[T]{}, ctx.Err()
	case <-a.life.Done():
		return Block[T]{}, ErrClosed
	}
	for delay := minFencePoll; ; delay = min(2*delay, maxFencePoll) {
		if b, err := a.alloc(size); !worthWaiting(err) {
			return b, err
		}
		var poll <-chan time.Time // fences cannot wake anyone
		if a.deferred.len() > 0 {
			poll = time.After(delay)
		}
		select {
		case <-a.wake:
		case <-poll:
		case <-a.life.Done():
		case <-ctx.Done():
			return Block[T]{}, ctx.Err()
		}
	}
}

// worthWaiting reports whether a Free could cure err.
func worthWaiting(err error) bool {
	if err == nil {
		return false
	}
	full, ok := errors.AsType[*exhaustedError](err)
	return ok && full.reserved > 0 && !full.hopeless()
}

func (a *Allocator[T]) wakeWaiter() {
	if a.waiters.Load() != 0 {
		signal(a.wake)
	}
}

// signal leaves a token in c, unless one is there.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Trim releases every chunk that has no block in use and is not prefilled, and returns their total size.
func (a *Allocator[T]) Trim() (int64, error) {
	if a.closed.Load() {
		return 0, ErrClosed
	}
	return a.trim()
}

func (a *Allocator[T]) trim() (int64, error) {
	a.growing.Lock()
	defer a.growing.Unlock()
	a.reclaim()
	released := a.releaseIdle()
	err := a.releaseErr
	a.releaseErr = nil
	return released, err
}

// Close stops Prefill, waits for the fences of deferred frees and releases the chunks. A chunk with blocks in use
// stays until the last of them is freed, and Close then returns an error that matches ErrInUse.
func (a *Allocator[T]) Close() error {
	if a.closed.Swap(true) {
		return nil
	}
	a.end()
	a.growing.Lock()
	a.heap.awaitPending(0)
	a.heap.stopKeeping(a.heap.review())
	a.growing.Unlock()
	a.awaitFences()
	for i := range a.shards {
		a.shards[i].close(&a.heap)
	}
	_, err := a.trim()
	if s := a.Stats(); s.Buffers > 0 {
		err = errors.Join(fmt.Errorf("%w: %d, of %d bytes in all; their memory is released when they are freed",
			ErrInUse, s.Buffers, s.InUseBytes), err)
	}
	return err
}

// roundUp rounds n up to a multiple of unit, a power of two.
func roundUp(n, unit int) int { return (n + unit - 1) &^ (unit - 1) }
