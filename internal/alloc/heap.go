package alloc

import (
	"math/bits"
	"sync"
)

// A span is a run of pages in a chunk: free, a large block, or a slab.
// The heap's mutex guards it, but chunk, offset and size do not change while it is taken.
type span[T any] struct {
	chunk        *Chunk[T]
	offset, size int
	slab[T]
	whole slot[T] // used when the span is a large block; its generation outlives reuse of the record

	free        bool
	left, right *span[T] // neighbours in the chunk
	prev, next  *span[T] // in a bin

	// Of a chunk's first span, whose record stays the same for as long as the chunk lives.
	index   int  // in heap.chunks
	emptied bool // it is in heap.emptied
}

// The heap splits and coalesces spans. Free ones are in bins by size class, so both take constant time.
type heap[T any] struct {
	mu       sync.Mutex
	usage    usage      // of large blocks
	chunks   []*span[T] // the first span of each chunk
	emptied  []*span[T] // those whose chunk has been wholly free since the last removeIdle
	reserved int64      // the size of all chunks
	spare    *span[T]   // unused records, linked by next
	filled   [(allClasses + 63) / 64]uint64
	bins     [allClasses]*span[T]

	pending    int       // chunks that Prefill works on
	promised   int64     // the size of those that it has yet to add
	settled    sync.Cond // pending has fallen
	sacrificed error     // tells of the kept chunks that last had to go
}

// take returns a span of exactly size bytes, or nil. If it is for a large block, it is counted as in use.
func (h *heap[T]) take(size int, large bool) *span[T] {
	h.mu.Lock()
	defer h.mu.Unlock()
	sp := h.find(size)
	if sp != nil {
		h.unbin(sp)
		h.cut(sp, size, large)
	}
	return sp
}

// add adds a chunk and takes its first size bytes, before anyone else can.
func (h *heap[T]) add(c *Chunk[T], size int, large bool) *span[T] {
	h.mu.Lock()
	defer h.mu.Unlock()
	sp := h.insert(c)
	h.cut(sp, size, large)
	return sp
}

// insert adds a chunk as one span, which is taken.
func (h *heap[T]) insert(c *Chunk[T]) *span[T] {
	c.first = h.newSpan(c, 0, c.Size)
	c.first.index, h.chunks = len(h.chunks), append(h.chunks, c.first)
	h.reserved += int64(c.Size)
	return c.first
}

// find returns a free span of at least size bytes. Only the bin of size itself can hold spans that are too
// small, so it is searched to its end only as a last resort.
func (h *heap[T]) find(size int) *span[T] {
	c := classOf(size)
	sp := h.bins[c]
	if sp != nil && sp.size >= size {
		return sp
	}
	for above := c + 1; above < allClasses; above = above&^63 + 64 {
		if word := h.filled[above/64] >> (above % 64); word != 0 {
			return h.bins[above+class(bits.TrailingZeros64(word))]
		}
	}
	for sp != nil && sp.size < size {
		sp = sp.next
	}
	return sp
}

// cut shortens sp to size and frees the rest.
func (h *heap[T]) cut(sp *span[T], size int, large bool) {
	if large {
		h.usage.add(size)
	}
	if sp.size == size {
		return
	}
	rest := h.newSpan(sp.chunk, sp.offset+size, sp.size-size)
	rest.left, rest.right = sp, sp.right
	if rest.right != nil {
		rest.right.left = rest
	}
	sp.right, sp.size = rest, size
	h.bin(rest)
}

func (h *heap[T]) putBlock(sp *span[T]) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.usage.remove(sp.size)
	h.coalesce(sp)
}

func (h *heap[T]) putSlab(sp *span[T]) {
	sp.slab = slab[T]{}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.coalesce(sp)
}

// coalesce frees sp and joins it with its free neighbours.
func (h *heap[T]) coalesce(sp *span[T]) {
	if right := sp.right; right != nil && right.free {
		h.unbin(right)
		h.absorbRight(sp)
	}
	if left := sp.left; left != nil && left.free {
		h.unbin(left)
		h.absorbRight(left)
		sp = left
	}
	h.bin(sp)
	h.noteIfIdle(sp)
}

func (sp *span[T]) wholeAndFree() bool { return sp.free && sp.left == nil && sp.right == nil }

func (h *heap[T]) noteIfIdle(sp *span[T]) {
	if sp.wholeAndFree() && !sp.emptied {
		sp.emptied, h.emptied = true, append(h.emptied, sp)
	}
}

func (h *heap[T]) absorbRight(sp *span[T]) {
	right := sp.right
	sp.size += right.size
	sp.right = right.right
	if sp.right != nil {
		sp.right.left = sp
	}
	h.recycle(right)
}

// removeIdle takes out the chunks that are wholly free, unless Prefill has a claim on them.
func (h *heap[T]) removeIdle() (idle []*Chunk[T]) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, first := range h.emptied {
		if first.emptied = false; !first.wholeAndFree() || first.chunk.kept || first.chunk.borrowed {
			continue
		}
		first.chunk.removed = true
		idle = append(idle, first.chunk)
		last := h.chunks[len(h.chunks)-1]
		h.chunks[first.index], last.index = last, first.index
		h.chunks = h.chunks[:len(h.chunks)-1]
		h.reserved -= int64(first.size)
		h.unbin(first)
		h.recycle(first)
	}
	h.emptied = h.emptied[:0]
	return idle
}

func (h *heap[T]) size() (chunks int, bytes int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.chunks), h.reserved
}

// committed is the size of all chunks, and of those that are promised.
func (h *heap[T]) committed() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.reserved + h.promised
}

func (h *heap[T]) bin(sp *span[T]) {
	c := classOf(sp.size)
	sp.free, sp.prev, sp.next = true, nil, h.bins[c]
	if sp.next != nil {
		sp.next.prev = sp
	}
	h.bins[c] = sp
	h.filled[c/64] |= 1 << (c % 64)
}

func (h *heap[T]) unbin(sp *span[T]) {
	c := classOf(sp.size)
	sp.free = false
	if sp.next != nil {
		sp.next.prev = sp.prev
	}
	if sp.prev != nil {
		sp.prev.next = sp.next
	} else if h.bins[c] = sp.next; sp.next == nil {
		h.filled[c/64] &^= 1 << (c % 64)
	}
}

func (h *heap[T]) newSpan(c *Chunk[T], offset, size int) *span[T] {
	sp := h.spare
	if sp != nil {
		h.spare = sp.next
	} else {
		sp = new(span[T])
		sp.whole.span = sp
	}
	sp.chunk, sp.offset, sp.size = c, offset, size
	return sp
}

func (h *heap[T]) recycle(sp *span[T]) {
	sp.chunk, sp.left, sp.right = nil, nil, nil
	sp.next, h.spare = h.spare, sp
}
