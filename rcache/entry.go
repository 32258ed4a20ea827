package rcache

import (
	"math/bits"
	"sync/atomic"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache/internal/hold"
	"github.com/pinpool/pinpool/rcache/internal/interval"
)

// A state is a stage in an entry's life. They follow in this order, and any but
// the first and last may be skipped.
type state uint8

const (
	registering state = iota // in a tree, so that changes reach it and other misses wait for it
	cached                   // open to hits; in the index, and in a queue unless it is parked
	retired                  // serves only those who hold it
	leaving                  // being deregistered
	gone
)

// live reports whether an entry in this state has a key that may be held.
func (s state) live() bool { return s == cached || s == retired }

// rights is the set of requests that a registration serves, with a bit for each
// value of access.Flags.
type rights uint16

func rightsOf(flags access.Flags) (r rights) {
	for want := access.Flags(0); want.Valid(); want++ {
		if flags.Satisfies(want) {
			r |= 1 << want
		}
	}
	return r
}

// serve reports false for flags that are not valid.
func (r rights) serve(want access.Flags) bool { return r>>want&1 != 0 }

// flags returns the registration's own flags, which are the most that it serves.
func (r rights) flags() access.Flags { return access.Flags(bits.Len16(uint16(r)) - 1) }

// An entry is one registration. With a key of one word it has 128 bytes, and a
// hit reads only the first 64. Fields without a note never change once it is
// registered.
type entry[K any] struct {
	chain  [2]atomic.Pointer[entry[K]] // the index's links; written under Cache.mu
	holds  hold.Object                 // open exactly while the state is cached
	rights rights
	memory Memory
	reason Reason
	state  state // guarded by Cache.mu
	stale  bool  // guarded by Cache.mu
	node   int16 // numa.Node
	key    K
	span   interval.Node[*entry[K]] // its links, and the turn in its tag, are guarded by Cache.mu

	older, newer *entry[K] // the queue's links; guarded by Cache.mu
	anchor       anchor    // nil if nothing vouches for the pages
}

func (e *entry[K]) bytes() Range { return between(e.span.Start, e.span.End) }

func (e *entry[K]) size() int64 { return int64(e.span.End - e.span.Start) }

func (e *entry[K]) flags() access.Flags { return e.rights.flags() }

// covers reports whether r is not empty and lies in e.
func (e *entry[K]) covers(r Range) bool {
	return r.Addr >= e.span.Start && r.Addr < e.span.End && r.Len-1 < e.span.End-r.Addr
}

// allocation returns the zero value for host memory.
func (e *entry[K]) allocation() allocation {
	a, _ := e.anchor.(allocation)
	return a
}

func (e *entry[K]) region() Region {
	a := e.allocation()
	return Region{e.bytes(), a.device, a.id}
}
