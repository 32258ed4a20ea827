package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"runtime"
	"sync"
	"sync/atomic"
)

// PrefillConfig converts from mpool.PrefillConfig, which documents the fields.
type PrefillConfig struct {
	Threads  int
	Progress func(done, total int64)
	Register func(chunk []byte) (release func(), err error)
}

const (
	// A thread makes whole chunks, since threads that fill one file queue for its locks. With several chunks for
	// each, the threads end together, and one chunk is registered while others are filled. The number does not
	// follow that of the threads, so that the same buffers fit on every machine.
	prefillChunks   = 64
	minPrefillChunk = 64 << 20
)

// A prefill is one call of Prefill.
type prefill[T any] struct {
	PrefillConfig
	a     *Allocator[T]
	total int64
	done  atomic.Int64

	// These are guarded by a.growing.
	claimed int64       // the chunks that threads have begun on
	found   []*Chunk[T] // those that others made, and no thread has begun on; the last is next
}

// Prefill makes the allocator hold chunks of size bytes in all, and keeps them from being trimmed. It starts with
// the chunks that exist. Package mpool has the details.
func (a *Allocator[T]) Prefill(ctx context.Context, size int64, cfg PrefillConfig) error {
	switch {
	case cfg.Threads < 0:
		return fmt.Errorf("mpool: Threads is %d; use a positive number, or 0 for the default", cfg.Threads)
	case size < 0:
		return fmt.Errorf("mpool: cannot prefill %d bytes: the size is negative", size)
	case size > int64(a.cfg.capacity()):
		return a.sizeError(int(size))
	case ctx.Err() != nil:
		return ctx.Err()
	}
	select {
	case a.prefillTurn <- struct{}{}:
		defer func() { <-a.prefillTurn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	p := &prefill[T]{PrefillConfig: cfg, a: a, total: size}
	if err := p.begin(); err != nil {
		return err
	}
	defer p.end()
	if err := p.run(ctx); err != nil {
		return err
	}
	a.growing.Lock()
	defer a.growing.Unlock()
	a.heap.stopKeeping(p.found) // what an earlier, larger Prefill left
	return nil
}

func (p *prefill[T]) begin() error {
	a := p.a
	a.growing.Lock()
	defer a.growing.Unlock()
	if a.closed.Load() {
		return ErrClosed
	}
	if _, reserved := a.heap.size(); a.cfg.fits != nil && p.total > reserved {
		if err := a.cfg.fits(p.total - reserved); err != nil {
			return fmt.Errorf("%w: cannot prefill %d bytes: %w", ErrExhausted, p.total, err)
		}
	}
	a.prefilling, p.found = p, a.heap.review()
	return nil
}

func (p *prefill[T]) end() {
	p.a.growing.Lock()
	defer p.a.growing.Unlock()
	p.a.prefilling = nil
}

var errGoexit = errors.New("mpool: PrefillConfig.Register ended its goroutine")

// run reports progress until the threads have ended. They do not wait for it.
func (p *prefill[T]) run(caller context.Context) error {
	ctx, stop := context.WithCancelCause(caller)
	var threads sync.WaitGroup
	defer threads.Wait() // also if Progress panics
	defer stop(nil)
	defer context.AfterFunc(p.a.life, func() { stop(ErrClosed) })()

	running := min(cmp.Or(p.Threads, runtime.GOMAXPROCS(0)), maxFillers)
	advanced, ended := make(chan struct{}, 1), make(chan error, running)
	for range running {
		threads.Go(func() {
			err := errGoexit
			defer func() {
				if err != nil {
					stop(err)
				}
				ended <- err
			}()
			err = p.work(ctx, advanced)
		})
	}
	var failed bool
	for told := int64(0); running > 0; {
		select {
		case <-advanced:
		case err := <-ended:
			running, failed = running-1, failed || err != nil
		}
		if done := min(p.done.Load(), p.total); done > told && p.Progress != nil {
			told = done
			p.Progress(done, p.total)
		}
	}
	if !failed {
		return nil
	}
	return cmp.Or(caller.Err(), context.Cause(ctx))
}

func (p *prefill[T]) work(ctx context.Context, advanced chan<- struct{}) error {
	for {
		c, size, err := p.claim(ctx)
		switch {
		case c != nil:
			err = p.adopt(c)
		case size > 0:
			err = p.create(ctx, size)
		default:
			return err
		}
		if err != nil {
			return err
		}
		p.done.Add(int64(size))
		signal(advanced)
	}
}

// claim returns a chunk that exists, or else the size of one to make, or nothing if there is no more to do.
// The chunk is then pending in the heap.
func (p *prefill[T]) claim(ctx context.Context) (c *Chunk[T], size int, err error) {
	a := p.a
	a.growing.Lock()
	defer a.growing.Unlock()
	switch {
	case a.closed.Load():
		return nil, 0, ErrClosed
	case p.claimed >= p.total:
		return nil, 0, nil
	case ctx.Err() != nil:
		return nil, 0, ctx.Err()
	}
	for len(p.found) > 0 {
		if c, p.found = p.found[len(p.found)-1], p.found[:len(p.found)-1]; a.heap.borrow(c) {
			p.claimed += int64(c.Size)
			return c, c.Size, nil
		}
	}
	size = min(p.chunkSize(), roundUp(int(p.total-p.claimed), a.cfg.Granule), a.room())
	p.claimed += int64(size)
	a.heap.promise(size)
	return nil, size, nil
}

// chunkSize is a power of two unless the configuration has other ideas, so that such buffers leave no rest.
func (p *prefill[T]) chunkSize() int {
	cfg := &p.a.cfg
	size := max(1<<bits.Len64(uint64(p.total-1)/prefillChunks), minPrefillChunk)
	size = min(size, cfg.MaxChunk) &^ (cfg.Granule - 1)
	if cfg.ample != nil {
		if ample := cfg.ample(); ample >= cfg.ChunkSize {
			size = min(size, ample&^(cfg.Granule-1))
		}
	}
	return max(size, cfg.ChunkSize)
}

func (p *prefill[T]) adopt(c *Chunk[T]) error {
	var registered bool
	defer func() { p.a.heap.giveBack(c, registered) }()
	err := p.register(c)
	registered = err == nil
	return err
}

func (p *prefill[T]) create(ctx context.Context, size int) (err error) {
	a := p.a
	var ready *Chunk[T]
	defer func() { // also after a Goexit in Register, which must not strand those who wait
		a.heap.fulfil(size, ready)
		a.wakeWaiter()
	}()
	c, err := a.makeChunk(ctx, size)
	if _, full := errors.AsType[*fullError](err); full {
		return fmt.Errorf("%w: prefilled %d of %d bytes: %w", ErrExhausted, p.done.Load(), p.total, err)
	} else if err != nil {
		return err
	}
	defer func() {
		if ready == nil {
			err = errors.Join(err, c.release())
		}
	}()
	if err = p.register(c); err == nil {
		ready = c
	}
	return err
}

// register replaces what an earlier Register holds of c.
func (p *prefill[T]) register(c *Chunk[T]) error {
	if p.Register == nil {
		return nil
	}
	release, err := p.Register(c.Bytes)
	if err != nil {
		return fmt.Errorf("mpool: registering a chunk of %d bytes, with %d of %d prefilled: %w", c.Size, p.done.Load(), p.total, err)
	}
	if release, c.unregister = c.unregister, release; release != nil {
		release()
	}
	return nil
}
