package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/rcache"
)

// Cache is an [rcache.Cache] with any type of key.
type Cache interface{ Stats() rcache.Stats }

// NewCacheCollector returns the metrics pinpool_cache_*, with the label cache.
func NewCacheCollector(name string, c Cache) prometheus.Collector {
	type stats = rcache.Stats
	return newCollector("cache", name, c.Stats, []series[stats]{
		counter("hits_total", "Acquisitions that an existing entry has served.", func(s *stats) uint64 { return s.Hits }),
		counter("misses_total", "Registrations made, cached or not.", func(s *stats) uint64 { return s.Misses }),
		{"uncached_total", "Misses that have served only one use.", prometheus.CounterValue, []string{"reason"}, func(s *stats, emit emitter) {
			for reason, n := range s.Uncached {
				emit(float64(n), reason.String())
			}
		}},
		counter("merges_total", "Entries replaced by a wider one.", func(s *stats) uint64 { return s.Merges }),
		counter("evictions_total", "Idle entries that have made room or were trimmed.", func(s *stats) uint64 { return s.Evictions }),
		counter("invalidations_total", "Entries that have gone stale.", func(s *stats) uint64 { return s.Invalidations }),
		counter("deregistrations_total", "Registrations ended.", func(s *stats) uint64 { return s.Deregistrations }),
		counter("deregistration_errors_total", "Registrations that could not be ended.", func(s *stats) uint64 { return s.DeregisterErrors }),
		gauge("entries", "Entries, held or idle.", func(s *stats) int { return s.Entries }),
		gauge("registered_bytes", "Size of the entries.", func(s *stats) int64 { return s.Bytes }),
		gauge("heap_bytes", "Size of the Go objects that entries keep alive.", func(s *stats) int64 { return s.HeapBytes }),
		{"node_bytes", "Size of the entries, by NUMA node.", prometheus.GaugeValue, []string{"node"}, func(s *stats, emit emitter) {
			for node, n := range s.BytesByNode {
				emit(float64(n), node.String())
			}
		}},
		{"rights_bytes", "Size of the entries, by their rights.", prometheus.GaugeValue, []string{"rights"}, func(s *stats, emit emitter) {
			for flags, n := range s.BytesByFlags {
				emit(float64(n), flags.String())
			}
		}},
	})
}

// Pool is a pool of host, RDMA or GPU memory.
type Pool interface{ Stats() mpool.Stats }

// NewPoolCollector returns the metrics pinpool_pool_*, with the label pool.
func NewPoolCollector(name string, p Pool) prometheus.Collector {
	type stats = mpool.Stats
	return newCollector("pool", name, p.Stats, []series[stats]{
		gauge("buffers", "Buffers in use.", func(s *stats) int { return s.Buffers }),
		gauge("in_use_bytes", "Size of the buffers in use.", func(s *stats) int64 { return s.InUseBytes }),
		gauge("deferred_frees", "Freed buffers that wait for a CUDA stream.", func(s *stats) int { return s.DeferredFrees }),
		gauge("chunks", "Chunks that the pool holds.", func(s *stats) int { return s.Chunks }),
		gauge("reserved_bytes", "Size of the chunks.", func(s *stats) int64 { return s.ReservedBytes }),
		gauge("huge_page_bytes", "Size of the chunks in reserved huge pages.", func(s *stats) int64 { return s.HugePageBytes }),
		gauge("prefilled_bytes", "Size of the prefilled chunks.", func(s *stats) int64 { return s.PrefilledBytes }),
		gauge("limit_bytes", "The most that the chunks may take.", func(s *stats) int64 { return s.MaxBytes }),
		gauge("fallback", "1 if a chunk lacks something that was asked for; Stats says what.", func(s *stats) int {
			if s.Fallback != nil {
				return 1
			}
			return 0
		}),
		counter("allocations_total", "Allocations that have succeeded.", func(s *stats) uint64 { return s.Allocs }),
		counter("allocation_failures_total", "Allocations that have failed.", func(s *stats) uint64 { return s.Failures }),
		counter("allocation_waits_total", "Allocations that had to wait.", func(s *stats) uint64 { return s.Waits }),
		counter("double_frees_total", "Frees of a buffer that was already freed.", func(s *stats) uint64 { return s.DoubleFrees }),
	})
}
