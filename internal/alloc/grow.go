package alloc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
)

// A Chunk is memory from a Source.
type Chunk[T any] struct {
	Addr  uintptr // aligned to Config.Alignment
	Size  int     // set by the allocator to the size it asked for
	Bytes []byte  // the memory, if the processor can address it
	Value T       // what blocks need to know of their chunk, such as its keys

	HugePages bool
	Fallback  error // why the chunk lacks something that was asked for, if it does

	// Release gives the memory back. It is called once, when no block of the chunk is in use, so it is the
	// place to tell others that the chunk is going.
	Release func() error

	tenure
	first      *span[T]
	unregister func() // from PrefillConfig.Register
}

func (c *Chunk[T]) release() error {
	if c.unregister != nil {
		c.unregister()
	}
	return c.Release()
}

// A Source makes a chunk of size bytes, a multiple of 4 KiB. It wraps in [Full] the errors that releasing other
// chunks may cure. Except during Prefill, an Allocator makes one call at a time, to its Source or to a Release, on
// the goroutine of any of its callers. Those calls must not use the Allocator, except for Stats.
type Source[T any] func(size int) (Chunk[T], error)

// A request is an allocation that needs a span.
type request struct {
	large bool
	class class // of a small block
	want  int   // the span's size
	need  int   // the least that will do: a slab can shrink to one block
}

func (a *Allocator[T]) newRequest(size int) request {
	need := roundUp(size, a.cfg.grain())
	if size > maxSmall {
		return request{large: true, want: need, need: need}
	}
	c := classOf(size)
	slab := roundUp(max(minSlabBlocks*c.size(), minSlabSize), a.cfg.grain())
	return request{class: c, want: max(min(slab, a.cfg.ChunkSize), need), need: need}
}

// allocSpan serves a large block, or a small one for which the local shard has no slot.
func (a *Allocator[T]) allocSpan(size int) (*slot[T], error) {
	r := a.newRequest(size)
	if sp := a.heap.take(r.want, r.large); sp != nil {
		return a.occupy(sp, r), nil
	}

	a.growing.Lock()
	defer a.growing.Unlock()
	if a.closed.Load() {
		return nil, ErrClosed
	}
	a.reclaim()
	if !r.large {
		if s := a.localShard().take(r.class); s != nil {
			return s, nil
		}
	}
	sp, err := a.takeOrGrow(r.want, r.large)
	if !r.large && errors.Is(err, ErrExhausted) {
		for i := range a.shards {
			if s := a.shards[i].take(r.class); s != nil {
				return s, nil
			}
		}
		if r.need < r.want {
			sp, err = a.takeOrGrow(r.need, false)
		}
	}
	if err != nil {
		return nil, err
	}
	return a.occupy(sp, r), nil
}

func (a *Allocator[T]) occupy(sp *span[T], r request) *slot[T] {
	if r.large {
		return &sp.whole
	}
	s := a.localShard().adopt(sp, r.class)
	a.wakeWaiter() // The slab's other slots may be what it waits for.
	return s
}

// reclaim returns to the heap what is free but kept elsewhere.
func (a *Allocator[T]) reclaim() {
	a.pollFences()
	for i := range a.shards {
		a.shards[i].shed(&a.heap)
	}
}

func (a *Allocator[T]) takeOrGrow(size int, large bool) (*span[T], error) {
	for sacrificed := false; ; {
		pending := a.heap.pendingChunks()
		if sp := a.heap.take(size, large); sp != nil {
			return sp, nil
		}
		c, err := a.newChunk(size)
		if err == nil {
			if p := a.prefilling; p != nil {
				p.found = append(p.found, c)
			}
			return a.heap.add(c, size, large), nil
		}
		full, ok := errors.AsType[*exhaustedError](err)
		switch {
		case !ok || full.hopeless():
			return nil, err
		case pending > 0: // Prefill has the room, and is making of it what the caller needs.
			a.heap.awaitPending(pending - 1)
		case sacrificed || !a.heap.sacrifice(size, a.lack(size)):
			return nil, err
		default:
			sacrificed = true
			a.releaseIdle()
		}
	}
}

// lack returns how much must be released before a chunk of size bytes is worth another try.
func (a *Allocator[T]) lack(size int) int {
	if room := a.room(); room < size {
		return size - room
	}
	return size // The source has refused, and does not say by how much.
}

// newChunk gets a chunk of at least need bytes. When the limit or the source is in the way, it first releases
// the idle chunks, which are all too small, and then settles for less than the usual size.
func (a *Allocator[T]) newChunk(need int) (*Chunk[T], error) {
	size := a.chunkSize(need)
	if size > a.room() {
		a.releaseIdle()
		size = min(size, a.room())
	}
	var cause error
	for size >= need {
		c, err := a.makeChunk(context.Background(), size)
		if err == nil {
			a.lastChunk = size
			return c, nil
		}
		if _, full := errors.AsType[*fullError](err); !full {
			return nil, err
		}
		cause, a.lastChunk = err, 0
		if a.releaseIdle() > 0 {
			continue
		}
		if size == need {
			break
		}
		size = max(a.half(size), need)
	}
	_, reserved := a.heap.size()
	return nil, &exhaustedError{need: need, reserved: reserved, limit: a.cfg.MaxBytes, cause: cmp.Or(cause, a.cfg.limitedBy)}
}

// chunksPerDoubling keeps a new chunk to about an eighth of the pool.
const chunksPerDoubling = 8

// chunkSize picks the size of the next chunk. Each costs descriptors, and a mapping or registration in every peer,
// so they grow with their number.
func (a *Allocator[T]) chunkSize(need int) int {
	least := max(a.cfg.ChunkSize, roundUp(need, a.cfg.Granule))
	chunks, _ := a.heap.size()
	size := a.cfg.ChunkSize
	for ; chunks >= chunksPerDoubling && size < a.cfg.MaxChunk; chunks -= chunksPerDoubling {
		size *= 2
	}
	// Near the limit, leave room for a large block. After a refusal, which may have been costly, start small again.
	size = min(size, a.cfg.MaxChunk, a.room()/4, 2*a.lastChunk)
	if size > least && a.cfg.ample != nil {
		if ample := a.cfg.ample(); ample >= least {
			size = min(size, ample)
		}
	}
	return max(size/least, 1) * least // blocks of this size leave no rest
}

// half keeps to whole granules while it can.
func (a *Allocator[T]) half(size int) int {
	return cmp.Or(size/2&^(a.cfg.Granule-1), size/2&^(a.cfg.grain()-1))
}

func (a *Allocator[T]) makeChunk(ctx context.Context, size int) (*Chunk[T], error) {
	c, err := a.source(ctx, size)
	if err != nil {
		return nil, err
	}
	if c.Addr%uintptr(a.cfg.Alignment) != 0 {
		err := fmt.Errorf("mpool: got memory at %#x, which is not aligned to %d; lower Alignment", c.Addr, a.cfg.Alignment)
		return nil, errors.Join(err, c.Release())
	}
	c.Size = size
	return &c, nil
}

func (a *Allocator[T]) room() int { return a.cfg.capacity() - int(a.heap.committed()) }

// releaseIdle releases the wholly free chunks that are not kept, and returns their size. The caller holds a.growing.
func (a *Allocator[T]) releaseIdle() (released int64) {
	for _, c := range a.heap.removeIdle() {
		released += int64(c.Size)
		a.releaseErr = cmp.Or(a.releaseErr, c.release())
	}
	return released
}
