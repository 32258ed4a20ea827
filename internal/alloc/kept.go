package alloc

import "fmt"

// This file is the heap's side of Prefill. A prefilled chunk is kept: trimming passes it by.
//
// A chunk is pending while a thread of Prefill works on it, which it does under no lock. That begins only under
// Allocator.growing, so whoever holds that lock sees the number of pending chunks fall and never rise.

// A tenure says what may become of an idle chunk. The heap's mutex guards it.
type tenure struct {
	kept     bool
	borrowed bool // it is in the heap, and pending
	removed  bool
}

// promise sets size bytes of the limit aside for a pending chunk.
func (h *heap[T]) promise(size int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.pending++
	h.promised += int64(size)
}

// fulfil ends a promise, and adds its chunk unless that is nil.
func (h *heap[T]) fulfil(size int, c *Chunk[T]) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if c != nil {
		c.kept = true
		h.coalesce(h.insert(c))
	}
	h.promised -= int64(size)
	h.pending--
	h.settled.Broadcast()
}

// borrow makes c pending, and reports false if it has been removed. Its blocks come and go as usual.
func (h *heap[T]) borrow(c *Chunk[T]) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if c.removed {
		return false
	}
	c.borrowed = true
	h.pending++
	return true
}

// giveBack ends a borrow. A chunk that was kept before stays so.
func (h *heap[T]) giveBack(c *Chunk[T], keep bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	c.borrowed, c.kept = false, c.kept || keep
	h.noteIfIdle(c.first)
	h.pending--
	h.settled.Broadcast()
}

// awaitPending waits until at most n chunks are pending.
func (h *heap[T]) awaitPending(n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for h.pending > n {
		h.settled.Wait()
	}
}

func (h *heap[T]) pendingChunks() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.pending
}

// review forgets the last sacrifice and lists all chunks, with the kept ones at the end.
func (h *heap[T]) review() []*Chunk[T] {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sacrificed = nil
	var others, kept []*Chunk[T]
	for _, first := range h.chunks {
		if first.chunk.kept {
			kept = append(kept, first.chunk)
		} else {
			others = append(others, first.chunk)
		}
	}
	return append(others, kept...)
}

// stopKeeping lets the chunks be trimmed.
func (h *heap[T]) stopKeeping(chunks []*Chunk[T]) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, c := range chunks {
		if c.kept = false; !c.removed {
			h.noteIfIdle(c.first)
		}
	}
}

// sacrifice lets just enough idle kept chunks be trimmed to make room for a block of need bytes, of which lack are
// missing. It lets none go, and reports false, if all would not be enough.
func (h *heap[T]) sacrifice(need, lack int) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.find(need) != nil { // a block has just been freed
		return true
	}
	var chosen []*span[T]
	var size int
	for _, first := range h.chunks {
		if size < lack && first.chunk.kept && first.wholeAndFree() {
			chosen, size = append(chosen, first), size+first.size
		}
	}
	if size < lack {
		return false
	}
	for _, first := range chosen {
		first.chunk.kept = false
		h.noteIfIdle(first)
	}
	h.sacrificed = fmt.Errorf("mpool: released %d prefilled bytes to make room for a buffer of %d, which fits none of "+
		"their chunks; set a larger ChunkSize, or leave room in MaxBytes", size, need)
	return true
}
