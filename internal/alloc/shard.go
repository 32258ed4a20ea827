package alloc

import (
	"math/bits"
	"runtime"

	"github.com/pinpool/pinpool/internal/lock"
)

const maxShards = 64

// cacheLinePad spans two lines, because processors fetch them in pairs.
type cacheLinePad [128]byte

// A slab is the part of a span that serves small blocks. Its fields are guarded by the shard's mutex, but the
// first three do not change while a block is out.
type slab[T any] struct {
	shard     *shard[T] // nil if the span is no slab
	class     class
	blockSize int
	used      int
	freeSlot  *slot[T]
	nextSlab  *span[T]
}

// A shard owns slabs. A block goes back to the shard it came from, whichever goroutine frees it.
// Empty slabs stay until the heap runs short, so a steady load allocates no books.
type shard[T any] struct {
	mu     lock.Mutex
	usage  usage
	empty  int                    // slabs with no block out
	open   [smallClasses]*span[T] // stacks of the slabs that have a free slot
	closed bool                   // open stays empty, and a slab goes back to the heap with its last block
	_      cacheLinePad
}

func shardCount() int {
	return min(1<<bits.Len(uint(runtime.GOMAXPROCS(0)-1)), maxShards)
}

func (a *Allocator[T]) localShard() *shard[T] {
	return &a.shards[processor()&(len(a.shards)-1)]
}

// take returns a free slot of class c, or nil.
func (sh *shard[T]) take(c class) *slot[T] {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	return sh.pop(c)
}

// pop is take for a caller that holds the mutex.
func (sh *shard[T]) pop(c class) *slot[T] {
	sp := sh.open[c]
	if sp == nil {
		return nil
	}
	s := sp.freeSlot
	sp.freeSlot = s.next
	if sp.freeSlot == nil {
		sh.open[c] = sp.nextSlab
	}
	if sp.used == 0 {
		sh.empty--
	}
	sp.used++
	sh.usage.add(sp.blockSize)
	return s
}

func (sh *shard[T]) put(s *slot[T], h *heap[T]) {
	sp := s.span
	sh.mu.Lock()
	if sp.freeSlot == nil && !sh.closed {
		sp.nextSlab, sh.open[sp.class] = sh.open[sp.class], sp
	}
	s.next, sp.freeSlot = sp.freeSlot, s
	sp.used--
	sh.usage.remove(sp.blockSize)
	switch {
	case sp.used > 0:
	case sh.closed:
		h.putSlab(sp)
	default:
		sh.empty++
	}
	sh.mu.Unlock()
}

// adopt makes sp a slab of class c and takes its first slot.
func (sh *shard[T]) adopt(sp *span[T], c class) *slot[T] {
	slots := make([]slot[T], sp.size/c.size())
	sp.slab = slab[T]{shard: sh, class: c, blockSize: c.size()}
	for i := len(slots) - 1; i >= 0; i-- {
		s := &slots[i]
		s.span, s.offset = sp, i*c.size()
		s.next, sp.freeSlot = sp.freeSlot, s
	}
	sh.mu.Lock()
	defer sh.mu.Unlock()
	sp.nextSlab, sh.open[c] = sh.open[c], sp
	sh.empty++
	s := sh.pop(c)
	if sh.closed {
		sh.open[c] = nil
	}
	return s
}

// shed gives the empty slabs back to h.
func (sh *shard[T]) shed(h *heap[T]) {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	sh.shedLocked(h)
}

// close spares the frees that follow it a search for their empty slabs.
func (sh *shard[T]) close(h *heap[T]) {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	sh.shedLocked(h)
	clear(sh.open[:])
	sh.closed = true
}

func (sh *shard[T]) shedLocked(h *heap[T]) {
	for c := 0; sh.empty > 0; c++ {
		for link := &sh.open[c]; *link != nil; {
			sp := *link
			if sp.used > 0 {
				link = &sp.nextSlab
				continue
			}
			*link = sp.nextSlab
			sh.empty--
			h.putSlab(sp)
		}
	}
}
