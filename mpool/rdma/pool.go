package rdma

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/alloc"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/numa"
	"github.com/pinpool/pinpool/rcache"
)

// PoolConfig configures a Pool.
type PoolConfig struct {
	// Config is as for a host pool, but without a Placement the pages go to the
	// device's NUMA node. If that has no memory for this process, Stats.Fallback says so.
	mpool.Config
	// Remote gives peers rights on the pool, such as access.RemoteRead. The
	// default is none, since a key covers a whole chunk and so reaches a buffer's
	// neighbours. For a key to one buffer, acquire it from the device's cache.
	Remote access.Flags
}

// A Pool allocates registered buffers. Each of its chunks is registered once,
// with local write rights. It is safe for concurrent use, and its errors are
// those of package mpool.
type Pool struct {
	allocator *alloc.Allocator[MR]
}

// NewPool returns an empty pool, which takes memory as it is needed. Close it
// before d.
func NewPool(d *Device, cfg PoolConfig) (*Pool, error) {
	if d.closed.Load() {
		return nil, ErrClosed
	}
	if !cfg.Remote.Valid() {
		return nil, fmt.Errorf("rdma: PoolConfig.Remote is %#x; use the remote rights of package access", uint32(cfg.Remote))
	}
	host := alloc.HostConfig{Placement: cfg.Placement, HugePages: cfg.HugePages, AllowPush: cfg.AllowPush}
	if _, placed := cfg.Placement.Node(); !placed && d.info.Node >= 0 {
		host.Placement, host.Preferred = numa.On(d.info.Node), true
	}
	largest := int(d.MaxRegionBytes()) &^ (os.Getpagesize() - 1)
	a, err := alloc.NewHost(
		alloc.Config{MaxBytes: cfg.MaxBytes, ChunkSize: cfg.ChunkSize, Alignment: cfg.Alignment, MaxChunk: largest},
		host, d.attach(access.LocalWrite|cfg.Remote))
	if err != nil {
		return nil, err
	}
	return &Pool{a}, nil
}

// attach registers chunks through the cache, so that they share its limits, its
// idle entries make room for them, and it finds their keys for any buffer.
func (d *Device) attach(flags access.Flags) alloc.Attach[MR] {
	return func(memory []byte) (MR, func() error, error) {
		h, err := d.cache.Acquire(memory, flags)
		if limit, ok := errors.AsType[*rcache.LimitError](err); ok {
			if limit.Limit == rcache.LimitMemlock && !errors.Is(err, ErrMemlock) {
				err = fmt.Errorf("%w: %w", ErrMemlock, err)
			}
			return MR{}, nil, alloc.Full(err)
		}
		if errors.Is(err, rcache.ErrClosed) {
			err = ErrClosed
		}
		return h.Key(), func() error { h.Release(); return nil }, err
	}
}

// Alloc returns a buffer of size bytes, which is not cleared. When there is no
// room it fails at once with mpool.ErrExhausted, and also ErrMemlock if that is why.
func (p *Pool) Alloc(size int) (Buffer, error) {
	b, err := p.allocator.Alloc(size)
	return Buffer{b}, err
}

// AllocWait is like Alloc, but waits for room as [mpool.Pool.AllocWait] does.
func (p *Pool) AllocWait(ctx context.Context, size int) (Buffer, error) {
	b, err := p.allocator.AllocWait(ctx, size)
	return Buffer{b}, err
}

// Trim deregisters and releases every chunk that has no buffer in use, and
// returns their total size.
func (p *Pool) Trim() (released int64, err error) { return p.allocator.Trim() }

// Stats returns the pool's current figures, also after Close.
func (p *Pool) Stats() mpool.Stats { return mpool.Stats(p.allocator.Stats()) }

// Close releases the pool's memory. If buffers are still in use it returns
// mpool.ErrInUse; they stay registered until they are freed. A second Close
// returns nil.
func (p *Pool) Close() error { return p.allocator.Close() }

// A Buffer is registered memory from a Pool. It is a small value that may be
// copied; freeing one copy frees them all. A freed Buffer is like the zero one:
// its methods return zero values.
type Buffer struct {
	block alloc.Block[MR]
}

// Bytes returns the buffer's memory, which must not be used after Free.
func (b Buffer) Bytes() []byte { return b.block.Bytes() }

// Len returns the buffer's size.
func (b Buffer) Len() int { return b.block.Len() }

// MR returns the region of the buffer's chunk, without a lookup. Its RKey is of
// use only with PoolConfig.Remote.
func (b Buffer) MR() MR { return b.block.Value() }

// Free returns the buffer to its pool. No work request may still use it. A
// second Free is counted in Stats.DoubleFrees and does nothing else.
func (b Buffer) Free() { b.block.Free() }
