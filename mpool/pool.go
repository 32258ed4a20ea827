// Package mpool allocates host memory that is cheap to register and to send.
//
// A [Pool] cuts buffers from large chunks. Each chunk is a sealed memfd whose pages are in place from the
// start, and is declared to every registration cache, so a cache hit on a buffer makes no system call and a
// peer on the same machine can copy straight from it. The memory is outside the Go heap: the garbage collector
// neither frees it nor follows pointers stored in it.
//
// Packages mpool/rdma and mpool/cuda have pools with the same methods, [Stats] and errors.
package mpool

import (
	"context"

	"github.com/pinpool/pinpool/internal/alloc"
	"github.com/pinpool/pinpool/numa"
)

// Errors of every pool, for use with errors.Is.
var (
	// ErrClosed is returned after Close. It also matches fs.ErrClosed.
	ErrClosed = alloc.ErrClosed
	// ErrExhausted means that there is no room now, under MaxBytes, under a cgroup's limit or in the system,
	// though the idle chunks have been released.
	ErrExhausted = alloc.ErrExhausted
	// ErrTooLarge means that the size is above MaxBytes, so that waiting would not help.
	// If a cgroup's limit has set MaxBytes, the error also matches ErrExhausted.
	ErrTooLarge = alloc.ErrTooLarge
	// ErrInUse is returned by Close when buffers have not been freed.
	ErrInUse = alloc.ErrInUse
)

// Config configures a Pool. The zero value is a pool of up to 1 GiB of ordinary pages.
type Config struct {
	// MaxBytes limits the total size of the chunks, and is rounded up to whole pages.
	// The default is 1 GiB, or what the process's cgroups allow if that is less.
	MaxBytes int64
	// ChunkSize is the step in which the pool grows. By default the step grows with the pool,
	// from 4 MiB to 1 GiB. A larger buffer gets a chunk of its own size.
	ChunkSize int
	// Alignment is a power of two, up to 2 MiB, that divides every buffer's address.
	// The default, and the least in effect, is 64.
	Alignment int
	// Placement is the NUMA node of the pages. Where the process may not place pages, the pool works without
	// and says so in Stats.Fallback.
	Placement numa.Placement
	// HugePages asks for reserved 2 MiB pages. When there are none, the pool takes ordinary pages and says so
	// in Stats.Fallback.
	HugePages bool
	// AllowPush leaves the chunks open to writes by a peer that has been given them, which a shared-memory
	// connection needs in order to push into the pool's buffers. Set it only if you trust every peer.
	AllowPush bool
}

// A Pool allocates buffers of host memory. It is safe for concurrent use.
// It keeps the memory of freed buffers until Trim or Close.
type Pool struct {
	allocator *alloc.Allocator[struct{}]
}

// New returns an empty pool, which takes memory as it is needed.
func New(cfg Config) (*Pool, error) {
	a, err := alloc.NewHost[struct{}](
		alloc.Config{MaxBytes: cfg.MaxBytes, ChunkSize: cfg.ChunkSize, Alignment: cfg.Alignment},
		alloc.HostConfig{Placement: cfg.Placement, HugePages: cfg.HugePages, AllowPush: cfg.AllowPush},
		nil)
	if err != nil {
		return nil, err
	}
	return &Pool{a}, nil
}

// Alloc returns a buffer of size bytes, which may be zero. The buffer is not cleared: it holds whatever an
// earlier one left there. When there is no room, Alloc fails at once with ErrExhausted.
func (p *Pool) Alloc(size int) (Buffer, error) {
	b, err := p.allocator.Alloc(size)
	return Buffer{b}, err
}

// AllocWait is like Alloc, but when there is no room it waits until enough buffers are freed, ctx ends or the
// pool is closed. Waiters are served in order of arrival; Alloc does not queue behind them.
// It returns ErrExhausted only if the system refuses memory while no buffer is in use.
func (p *Pool) AllocWait(ctx context.Context, size int) (Buffer, error) {
	b, err := p.allocator.AllocWait(ctx, size)
	return Buffer{b}, err
}

// Trim gives every chunk that has no buffer in use back to the system, and returns their total size.
// It keeps the chunks of [Pool.Prefill].
func (p *Pool) Trim() (released int64, err error) { return p.allocator.Trim() }

// Stats returns the pool's current figures, also after Close.
func (p *Pool) Stats() Stats { return Stats(p.allocator.Stats()) }

// Close releases the pool's memory and wakes its waiters. If buffers are still in use, it returns ErrInUse
// with their number and size; they stay valid, and each chunk is released with its last buffer.
// A second Close returns nil.
func (p *Pool) Close() error { return p.allocator.Close() }

// A Buffer is memory from a Pool. It is a small value that may be copied; freeing one copy frees them all.
// The zero Buffer is empty, and freeing it does nothing.
type Buffer struct {
	block alloc.Block[struct{}]
}

// Bytes returns the buffer's memory, with the length and capacity asked for, or nil once it is freed.
// The slice must not be used after Free.
func (b Buffer) Bytes() []byte { return b.block.Bytes() }

// Len returns the buffer's size, or 0 once it is freed.
func (b Buffer) Len() int { return b.block.Len() }

// Free returns the buffer to its pool. A second Free is counted in Stats.DoubleFrees and does nothing else,
// even if the memory has a new owner by then.
func (b Buffer) Free() { b.block.Free() }

// Stats describes a pool. While other goroutines use the pool, the figures may be from different instants.
type Stats struct {
	Buffers       int   // in use
	InUseBytes    int64 // their size, after rounding
	DeferredFrees int   // those of them that are freed, but wait for a CUDA stream's work

	Chunks         int
	ReservedBytes  int64 // their size
	HugePageBytes  int64 // the part of it that is in reserved huge pages
	PrefilledBytes int64 // the part of it that Prefill has prepared, and Trim keeps
	MaxBytes       int64 // the limit in effect

	Allocs      uint64 // allocations that succeeded
	Failures    uint64 // allocations that returned an error
	Waits       uint64 // calls of AllocWait that had to queue
	DoubleFrees uint64 // frees of a buffer that was already freed; each is a bug in the caller

	// Fallback says why a chunk lacks something that was asked for, such as huge pages or its NUMA node, and
	// what to do about it. It also tells of prefilled chunks that had to make room. Otherwise it is nil.
	Fallback error
}
