package alloc

import (
	"errors"

	"github.com/pinpool/pinpool/internal/readable"
)

// Stats converts to mpool.Stats, which documents the fields.
type Stats struct {
	Buffers        int
	InUseBytes     int64
	DeferredFrees  int
	Chunks         int
	ReservedBytes  int64
	HugePageBytes  int64
	PrefilledBytes int64
	MaxBytes       int64
	Allocs         uint64
	Failures       uint64
	Waits          uint64
	DoubleFrees    uint64
	Fallback       error
}

// usage counts the blocks of a shard, or the large ones of the heap.
type usage struct {
	allocs uint64
	blocks int
	bytes  int64
}

func (u *usage) add(size int) {
	u.allocs++
	u.blocks++
	u.bytes += int64(size)
}

func (u *usage) remove(size int) {
	u.blocks--
	u.bytes -= int64(size)
}

func (s *Stats) count(u usage) {
	s.Allocs += u.allocs
	s.Buffers += u.blocks
	s.InUseBytes += u.bytes
}

// Stats returns the current figures. They are gathered shard by shard, not at one instant.
func (a *Allocator[T]) Stats() Stats {
	s := Stats{
		DeferredFrees: a.pollFences(),
		MaxBytes:      int64(a.cfg.capacity()),
		Failures:      a.failures.Load(),
		Waits:         a.waits.Load(),
		DoubleFrees:   a.doubleFrees.Load(),
	}
	for i := range a.shards {
		sh := &a.shards[i]
		sh.mu.Lock()
		s.count(sh.usage)
		sh.mu.Unlock()
	}

	a.heap.mu.Lock()
	defer a.heap.mu.Unlock()
	s.count(a.heap.usage)
	s.Chunks, s.ReservedBytes = len(a.heap.chunks), a.heap.reserved
	for _, first := range a.heap.chunks {
		if first.chunk.kept {
			s.PrefilledBytes += int64(first.chunk.Size)
		}
		if first.chunk.HugePages {
			s.HugePageBytes += int64(first.chunk.Size)
		}
		if first.chunk.Fallback != nil {
			s.Fallback = first.chunk.Fallback
		}
	}
	if a.heap.sacrificed != nil {
		s.Fallback = errors.Join(s.Fallback, a.heap.sacrificed)
	}
	s.Fallback = readable.Error(s.Fallback)
	return s
}
