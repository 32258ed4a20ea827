package mpool

import (
	"context"

	"github.com/pinpool/pinpool/internal/alloc"
)

// PrefillConfig says how to prefill a pool. The zero value uses every processor and reports nothing.
type PrefillConfig struct {
	// Threads is how many chunks are prepared at once. The default is GOMAXPROCS, and at most 64 are used.
	Threads int

	// Progress, if set, is told how many of the bytes are ready whenever that has grown. It runs on the
	// goroutine that called Prefill, and the threads do not wait for it.
	Progress func(done, total int64)

	// Register, if set, is called for each chunk, to acquire it from a cache that the pool does not know, such as
	// one for an io_uring. The pool calls release, which may be nil, before it gives the chunk back, or once a
	// later Register has succeeded for it.
	//
	// Register runs on several goroutines at once, and must not write to the chunk, which may have buffers in
	// use. Neither function may use the pool, except for Stats.
	Register func(chunk []byte) (release func(), err error)
}

// Prefill prepares size bytes of chunks, so that the pool's first users do not wait for them. Chunks that the pool
// has already count. The pool can be used meanwhile, and each chunk serves as soon as it is ready.
//
// Trim keeps prefilled chunks. A later Prefill of less, or of 0, lets it have the rest.
//
// A size above MaxBytes gives ErrTooLarge, and one that the cgroup has no room for ErrExhausted, at once. When ctx
// ends, the pool is closed or a chunk fails, Prefill releases the unfinished chunks and returns the cause. The
// finished ones stay, and another call goes on from there. Concurrent calls take turns.
func (p *Pool) Prefill(ctx context.Context, size int64, cfg PrefillConfig) error {
	return p.allocator.Prefill(ctx, size, alloc.PrefillConfig(cfg))
}
