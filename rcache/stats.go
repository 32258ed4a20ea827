package rcache

import (
	"cmp"
	"maps"
	"slices"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/numa"
)

// Stats describes a cache's work so far, and what it has registered now.
type Stats struct {
	Hits             uint64            // acquisitions served by an entry that existed
	Misses           uint64            // registrations made, cached or not
	Uncached         map[Reason]uint64 // the misses that served only one use
	Merges           uint64            // entries replaced by a wider one
	Evictions        uint64            // idle entries that made room, or were trimmed
	Invalidations    uint64            // entries that went stale
	Deregistrations  uint64            // for any of these reasons
	DeregisterErrors uint64

	Entries      int   // held or idle
	Bytes        int64 // in those entries; overlaps count once for each
	HeapBytes    int64 // in the Go objects that they keep alive
	BytesByNode  map[numa.Node]int64
	BytesByFlags map[access.Flags]int64

	WatchErr error // the cause of the latest ReasonNoWatcher
}

func newStats() Stats {
	return Stats{Uncached: map[Reason]uint64{}, BytesByNode: map[numa.Node]int64{}, BytesByFlags: map[access.Flags]int64{}}
}

func (s *Stats) registered(bytes int64, flags access.Flags, node numa.Node, reason Reason) {
	s.Misses++
	if reason != 0 {
		s.Uncached[reason]++
	}
	s.account(bytes, flags, node)
}

func (s *Stats) account(bytes int64, flags access.Flags, node numa.Node) {
	addBytes(s.BytesByFlags, flags, bytes)
	addBytes(s.BytesByNode, node, bytes)
}

func addBytes[T comparable](m map[T]int64, key T, bytes int64) {
	if m[key] += bytes; m[key] == 0 {
		delete(m, key)
	}
}

// Stats returns the cache's statistics. It also works after Close.
func (c *Cache[K]) Stats() Stats {
	watcher.Sync()
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.stats
	s.Hits, s.Deregistrations, s.Entries = c.holds.Takes(), c.deregistrations.Load(), c.entries.len()
	s.Uncached, s.BytesByNode, s.BytesByFlags = maps.Clone(s.Uncached), maps.Clone(s.BytesByNode), maps.Clone(s.BytesByFlags)
	return s
}

// An Entry describes one registration in a snapshot.
type Entry struct {
	Region   Region
	Flags    access.Flags
	Memory   Memory
	Node     numa.Node
	Uncached Reason // 0 if it was cached
	Held     bool
	Stale    bool // as far as the cache has noticed
}

// Snapshot lists the registrations by ascending address. Misses wait meanwhile.
func (c *Cache[K]) Snapshot() []Entry {
	watcher.Sync()
	c.mu.Lock()
	defer c.mu.Unlock()
	list := make([]Entry, 0, c.entries.len())
	for _, e := range c.entries.overlapping(everywhere) {
		if e.state.live() {
			list = append(list, Entry{e.region(), e.flags(), e.memory, numa.Node(e.node), e.reason, c.holds.Held(&e.holds), e.stale})
		}
	}
	slices.SortStableFunc(list, func(a, b Entry) int { return cmp.Compare(a.Region.Addr, b.Region.Addr) })
	return list
}
