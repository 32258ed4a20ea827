package cuda

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/pinpool/pinpool/internal/alloc"
	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/mpool"
)

const (
	firstChunkSize = 16 << 20
	minAlignment   = 256 // what cudaMalloc gives, and kernels rely on
	// An IPC handle reaches all that shares a page of the GPU with its allocation, so chunks fill whole pages.
	devicePageSize = 2 << 20
)

var errNilDevice = errors.New("cuda: the Device is nil; get one from Open")

// PoolConfig configures a Pool. The zero value is a pool that may grow until the GPU is full.
type PoolConfig struct {
	// MaxBytes limits the total size of the chunks. The default is the GPU's memory.
	MaxBytes int64
	// ChunkSize is the step in which the pool grows. By default the step grows with the pool,
	// from 16 MiB to 1 GiB. A larger buffer gets a chunk of its own size.
	ChunkSize int
	// Alignment is a power of two, up to 2 MiB, that divides every buffer's address.
	// The default, and the least in effect, is 256.
	Alignment int
}

// A Pool allocates exportable device memory. It is safe for concurrent use. It keeps the memory of freed
// buffers until Trim or Close, or until the GPU is full, and tells importers before it frees a chunk.
type Pool struct {
	allocator *alloc.Allocator[*allocation]
}

// NewPool returns an empty pool, which takes memory from d as it is needed.
func NewPool(d *Device, cfg PoolConfig) (*Pool, error) {
	if d == nil {
		return nil, errNilDevice
	}
	cfg.MaxBytes = cmp.Or(cfg.MaxBytes, d.total)
	return newPool(d.newChunk, cfg)
}

func newPool(source alloc.Source[*allocation], cfg PoolConfig) (*Pool, error) {
	if cfg.Alignment >= 0 && cfg.Alignment&(cfg.Alignment-1) == 0 { // the allocator reports any other
		cfg.Alignment = max(cfg.Alignment, minAlignment)
	}
	a, err := alloc.New(source, alloc.Config{
		MaxBytes:   cfg.MaxBytes,
		ChunkSize:  cfg.ChunkSize,
		Alignment:  cfg.Alignment,
		Granule:    devicePageSize,
		FirstChunk: firstChunkSize,
	})
	if err != nil {
		return nil, err
	}
	return &Pool{a}, nil
}

func (d *Device) newChunk(size int) (c alloc.Chunk[*allocation], err error) {
	p, err := d.ctx.Alloc(size)
	if err != nil {
		return c, d.allocError(size, err)
	}
	return d.chunkAt(p, func() error { return wrap("freeing a chunk", d.ctx.Free(p)) })
}

func (d *Device) allocError(size int, err error) error {
	if errors.Is(err, cudrv.OutOfMemory) {
		free, total, _ := d.ctx.MemInfo() // zeros are no worse than no figures
		return alloc.Full(&OutOfMemoryError{Ordinal: d.ordinal, Size: size, FreeBytes: free, TotalBytes: total})
	}
	return fmt.Errorf("cuda: allocating %d bytes: %w", size, err)
}

// chunkAt takes over new memory.
func (d *Device) chunkAt(p cudrv.Ptr, free func() error) (c alloc.Chunk[*allocation], err error) {
	info, err := cudrv.System.Pointer(p)
	if err != nil {
		return c, errors.Join(wrap("asking about a new chunk", err), free())
	}
	c.Addr, c.Value = uintptr(p), known.add(newAllocation(d, info))
	c.Release = func() error { return c.Value.end().thenFree(free) }
	return c, nil
}

// Alloc returns a buffer of size bytes, which may be zero. The buffer is not cleared.
// When there is no room it fails with mpool.ErrExhausted, and an *OutOfMemoryError if the GPU is full.
func (p *Pool) Alloc(size int) (b Buffer, err error) {
	b.block, err = p.allocator.Alloc(size)
	b.locate()
	return b, err
}

// AllocWait is like Alloc, but when there is no room it waits until enough buffers are freed, ctx ends or the
// pool is closed. Waiters are served in order of arrival; Alloc does not queue behind them.
func (p *Pool) AllocWait(ctx context.Context, size int) (b Buffer, err error) {
	b.block, err = p.allocator.AllocWait(ctx, size)
	b.locate()
	return b, err
}

// Trim gives every chunk that has no buffer in use back to the driver, and returns their total size.
// The driver may first wait for all work on the GPU. A chunk that a peer or an Import has not
// let go of within a quarter of a second counts too, and is freed in the background when it has.
func (p *Pool) Trim() (released int64, err error) { return p.allocator.Trim() }

// Stats returns the pool's current figures, also after Close.
func (p *Pool) Stats() mpool.Stats { return mpool.Stats(p.allocator.Stats()) }

// Close waits for the streams given to FreeAfter and releases the pool's memory. If buffers are still in use,
// it returns mpool.ErrInUse; they stay valid, and each chunk is released with its last buffer.
// A second Close returns nil.
func (p *Pool) Close() error { return p.allocator.Close() }

// A Buffer is device memory from a Pool. It is a small value that may be copied; freeing one copy frees them
// all, and makes every Memory taken from it invalid. Freeing the zero Buffer does nothing.
type Buffer struct {
	Memory // first, for memoryIn
}

// locate fills in the rest of b from its block, if it has one.
func (b *Buffer) locate() {
	if c, offset := b.block.Chunk(); c != nil {
		b.owner, b.ptr, b.size = c.Value, Ptr(c.Addr)+Ptr(offset), b.block.Len()
	}
}

// Free returns the buffer to its pool at once, so no kernel or copy may still be using it.
// A second Free is counted in Stats.DoubleFrees and does nothing else.
func (b Buffer) Free() { b.block.Free() }

// FreeAfter frees the buffer without waiting, but keeps its memory from being used again until the work that s
// has now has ended. If it returns an error, as it does while s is being captured into a graph, the buffer has
// not been freed.
func (b Buffer) FreeAfter(s Stream) error { return freeAfter(b.block, b.Device(), s) }

func freeAfter[T any](b alloc.Block[T], d *Device, s Stream) error {
	if d == nil || !b.Live() {
		b.Free() // counts the second free
		return nil
	}
	m, err := d.newMark(cudrv.Stream(s), polled)
	if err == nil && !b.FreeAfter(m) {
		m.release()
	}
	return err
}
