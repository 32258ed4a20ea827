// Package spare keeps things for reuse, so that a steady load allocates nothing.
package spare

import (
	"math/bits"
	"sync"

	"github.com/pinpool/pinpool/internal/lock"
)

// A Stack holds the spares of one owner, who guards it. The zero value is empty.
type Stack[T any] struct{ items []T }

// Take removes the spare that was put last.
func (s *Stack[T]) Take() (item T, ok bool) {
	last := len(s.items) - 1
	if last < 0 {
		return item, false
	}
	item, s.items = s.items[last], s.items[:last]
	return item, true
}

// Put adds a spare.
func (s *Stack[T]) Put(item T) { s.items = append(s.items, item) }

// Len is the number of spares.
func (s *Stack[T]) Len() int { return len(s.items) }

// Shared is a Stack with a lock of its own. The zero value is empty.
type Shared[T any] struct {
	mu    lock.Mutex
	stack Stack[T]
}

// Take removes the spare that was put last.
func (s *Shared[T]) Take() (item T, ok bool) {
	s.mu.Lock()
	item, ok = s.stack.Take()
	s.mu.Unlock()
	return item, ok
}

// Put adds a spare.
func (s *Shared[T]) Put(item T) {
	s.mu.Lock()
	s.stack.Put(item)
	s.mu.Unlock()
}

// A Pool holds spares for the whole process, until the collector takes them.
type Pool[T any] struct{ pool sync.Pool }

// Take returns a zero value, or a spare as it was put.
func (p *Pool[T]) Take() *T {
	if item, ok := p.pool.Get().(*T); ok {
		return item
	}
	return new(T)
}

// Put adds a spare.
func (p *Pool[T]) Put(item *T) { p.pool.Put(item) }

// Sized is a Pool for each power of two, for spares that grow with what they hold. So a
// small thing that lives long never keeps the memory of a large one.
type Sized[T any] [bits.UintSize + 1]Pool[T]

// For returns the pool for a size.
func (s *Sized[T]) For(size int) *Pool[T] { return &s[bits.Len(uint(size))] }
