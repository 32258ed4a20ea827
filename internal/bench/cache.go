package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache"
)

// Regions are 16 KiB long and 32 KiB apart. A lookup asks for the second 4 KiB of one drawn at random.
const (
	regionLength = 16 << 10
	regionStride = 32 << 10
	lookupLength = 4 << 10

	maxRegions = 1 << 24
)

// A Memory is a kind of memory that the cache keeps fresh in its own way.
type Memory string

// The kinds of memory.
const (
	Declared Memory = "declared"
	GoHeap   Memory = "heap"
	Watched  Memory = "watched" // an anonymous mapping
	Shared   Memory = "shared"  // a shared mapping of a file
)

// Memories are the choices.
var Memories = []Memory{Declared, GoHeap, Watched, Shared}

// A CacheCase is one row of the cache benchmark.
type CacheCase struct {
	Memory  Memory `json:"memory"`
	Regions int    `json:"regions"`
	Threads int    `json:"threads"`
}

func (c CacheCase) String() string {
	return fmt.Sprintf("%s, regions=%d, threads=%d", c.Memory, c.Regions, c.Threads)
}

// Validate returns an error if c cannot run.
func (c CacheCase) Validate() error {
	if c.Regions < 1 || c.Regions > maxRegions {
		return fmt.Errorf("cannot make %d regions; use 1 to %d", c.Regions, maxRegions)
	}
	return cmp.Or(OneOf("memory", c.Memory, Memories), checkThreads(c.Threads))
}

// A CacheResult is what was measured for a CacheCase. The registrar does nothing, so the times are the cache's own.
type CacheResult struct {
	CacheCase
	HitNS    float64 `json:"hit_ns"`    // with its release
	GoAllocs float64 `json:"go_allocs"` // for each hit

	// These are means over filling the cache once and emptying it once, so they need many regions to be steady.
	MissNS       float64 `json:"miss_ns"`
	InvalidateNS float64 `json:"invalidate_ns"`
	EntryBytes   float64 `json:"entry_bytes"` // of Go heap
}

type countingRegistrar struct{ registrations atomic.Int64 }

func (r *countingRegistrar) Register(rcache.Region, access.Flags) (int64, error) {
	return r.registrations.Add(1), nil
}

func (*countingRegistrar) Deregister(int64) error { return nil }

// Run fills a cache with the regions, looks them up, and invalidates them.
func (c CacheCase) Run(ctx context.Context, quick bool) (r CacheResult, err error) {
	if err := c.Validate(); err != nil {
		return r, err
	}
	var b buffer
	defer func() { err = errors.Join(err, b.free()) }()
	if err := b.untouched(c.Memory, c.Regions*regionStride); err != nil {
		return r, err
	}
	memory := b.bytes
	var registrar countingRegistrar
	// Twice the size leaves room for the rounding of pages and Go objects.
	cache, err := rcache.New(&registrar, rcache.Config{MaxBytes: 2*int64(len(memory)) + int64(MiB), MaxEntries: c.Regions})
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, cache.Close()) }()

	r.CacheCase = c
	before := heapBytes()
	r.MissNS, err = eachRegion(ctx, memory, func(region []byte) error { return fill(cache, region) })
	if err != nil {
		return r, fmt.Errorf("%s memory: %w", c.Memory, err)
	}
	r.EntryBytes = tenths(max(heapBytes()-before, 0) / float64(c.Regions))

	filled := registrar.registrations.Load()
	hit, err := timeThreads(ctx, c.Threads, quick, func(thread, ops int) error { return lookUp(cache, memory, thread, ops) })
	if err != nil {
		return r, err
	}
	if missed := registrar.registrations.Load() - filled; missed > 0 {
		return r, fmt.Errorf("%s memory: %d lookups missed", c.Memory, missed)
	}
	r.HitNS, r.GoAllocs = hit.ns, hit.allocs

	r.InvalidateNS, err = eachRegion(ctx, memory, func(region []byte) error {
		rcache.Invalidate(rcache.RangeOf(region))
		return nil
	})
	return r, err
}

func fill(cache *rcache.Cache[int64], region []byte) error {
	h, err := cache.Acquire(region, access.ReadOnly)
	if err != nil {
		return err
	}
	defer h.Release()
	if reason := h.Uncached(); reason != 0 {
		return fmt.Errorf("not cached here: %v", reason)
	}
	return nil
}

func lookUp(cache *rcache.Cache[int64], memory []byte, thread, ops int) error {
	regions := uint64(len(memory) / regionStride)
	x := uint64(thread+1) * 0x9e3779b97f4a7c15
	for range ops {
		x ^= x << 13
		x ^= x >> 7
		x ^= x << 17
		at := (x>>32)*regions>>32*regionStride + lookupLength
		h, err := cache.Acquire(memory[at:at+lookupLength], access.ReadOnly)
		if err != nil {
			return err
		}
		h.Release()
	}
	return nil
}

// eachRegion returns the mean nanoseconds of f.
func eachRegion(ctx context.Context, memory []byte, f func(region []byte) error) (float64, error) {
	start := time.Now()
	for at := 0; at < len(memory) && ctx.Err() == nil; at += regionStride {
		if err := f(memory[at : at+regionLength]); err != nil {
			return 0, err
		}
	}
	return tenths(float64(time.Since(start)) / float64(len(memory)/regionStride)), ctx.Err()
}

func heapBytes() float64 {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc)
}

// untouched gives b memory that has no pages yet.
func (b *buffer) untouched(kind Memory, size int) (err error) {
	switch kind {
	case GoHeap:
		return b.allocate(Heap, size, false)
	case Shared:
		defer time.Sleep(clockTick)
		return b.fromFile(size, false, unix.Ftruncate)
	}
	if b.bytes, err = b.mmap(-1, size, readWrite, private|unix.MAP_NORESERVE); err != nil || kind != Declared {
		return err
	}
	undeclare, err := rcache.Declare(rcache.RangeOf(b.bytes))
	if err == nil {
		b.onFree(func() error { undeclare(); return nil })
	}
	return err
}

// clockTick is how long after a change a file may have to rest before the cache trusts its change time.
const clockTick = 25 * time.Millisecond
