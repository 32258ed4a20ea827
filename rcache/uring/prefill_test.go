package uring_test

import (
	"errors"
	"flag"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/rcache/internal/ring"
	"github.com/pinpool/pinpool/rcache/uring"
)

var prefillMiB = flag.Int64("prefill.mib", 1024, "the size of BenchmarkPrefill's pool")

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func holdIn(c *rcache.Cache[uring.Index]) func([]byte) (func(), error) {
	return func(chunk []byte) (func(), error) {
		h, err := c.Acquire(chunk, access.ReadWrite)
		return h.Release, err
	}
}

func memlockFor(size int64) error {
	if budget := rcache.MemlockBudget(); budget != 0 && budget < size {
		return fmt.Errorf("the memlock limit is %d bytes, and %d are needed; raise ulimit -l or grant CAP_IPC_LOCK", budget, size)
	}
	return nil
}

func TestPrefilledBuffersAreFixedBuffers(t *testing.T) {
	const chunk, size = 256 << 10, 1 << 20
	testenv.Need(t, testenv.Memlock, memlockFor(2*size))
	r, reg := open(t, uring.Config{})
	cache, err := rcache.New(reg, rcache.Config{})
	check(t, err)
	pool, err := mpool.New(mpool.Config{MaxBytes: size, ChunkSize: chunk})
	check(t, err)
	check(t, pool.Prefill(t.Context(), size, mpool.PrefillConfig{Threads: 4, Register: holdIn(cache)}))
	cache.Trim()

	var buffers []mpool.Buffer
	for i := range byte(size / chunk) {
		b, err := pool.Alloc(chunk)
		check(t, err)
		buffers = append(buffers, b)
		last := b.Bytes()[chunk-1:]
		last[0] = i + 1
		h, err := cache.Acquire(last, access.ReadOnly)
		check(t, err)
		if got, err := r.Peek(uint16(h.Key()), rcache.RangeOf(last).Addr); got != i+1 || err != nil {
			t.Errorf("the ring sees %d, %v; want %d", got, err, i+1)
		}
		h.Release()
	}
	if s := cache.Stats(); s.Misses != size/chunk || s.Hits != size/chunk {
		t.Errorf("want a miss for each chunk and a hit for each buffer: %+v", s)
	}
	for _, b := range buffers {
		b.Free()
	}
	check(t, errors.Join(pool.Close(), cache.Close()))
}

// BenchmarkPrefill compares one thread with GOMAXPROCS of them, in turn. With -v it logs where the time goes:
//
//   - Fewer busy cores than threads: they sleep on a lock. If it is the ring's, the time in Register grows.
//   - More processor time than with one thread: they spin in the kernel, or share cores or memory bandwidth.
func BenchmarkPrefill(b *testing.B) {
	size, threads, unit := *prefillMiB<<20, runtime.GOMAXPROCS(0), "speedup"
	cache, err := cacheFor(b, size)
	if err != nil {
		b.Logf("NOT REGISTERING, only filling: %v", err)
		unit = "speedup-unregistered"
	}
	var system unix.Utsname
	check(b, unix.Uname(&system))
	b.Logf("%d MiB, %d processors, Linux %s", *prefillMiB, runtime.NumCPU(), unix.ByteSliceToString(system.Release[:]))

	// A virtual machine's first touch of a page also faults in its host, which would count against whoever is first.
	timePrefill(b, "warm-up", size, threads, cache)
	var one, all []time.Duration
	for b.Loop() {
		one = append(one, timePrefill(b, "compared", size, 1, cache))
		all = append(all, timePrefill(b, "compared", size, threads, cache))
	}
	b.Logf("%s: %.2f", unit, median(one)/median(all))
	for n := threads / 2; n > 1; n /= 2 {
		timePrefill(b, "fewer", size, n, cache)
	}
	timePrefill(b, "unregistered", size, threads, nil)

	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(one), "s-one-thread")
	b.ReportMetric(median(all), "s-all-threads")
	b.ReportMetric(median(one)/median(all), unit)
}

func median(times []time.Duration) (seconds float64) {
	slices.Sort(times)
	return (times[len(times)/2] + times[(len(times)-1)/2]).Seconds() / 2
}

// cacheFor returns a cache that can register size bytes with a ring, or says why there is none.
func cacheFor(b *testing.B, size int64) (*rcache.Cache[uring.Index], error) {
	if err := memlockFor(size + 1<<20); err != nil { // the ring itself counts too
		return nil, err
	}
	r, err := ring.New()
	if err != nil {
		return nil, err
	}
	_ = r.Close()
	_, reg := open(b, uring.Config{})
	cache, err := rcache.New(reg, rcache.Config{MaxBytes: size})
	check(b, err)
	b.Cleanup(func() { check(b, cache.Close()) })
	return cache, nil
}

// timePrefill prefills a new pool, and registers it unless cache is nil.
func timePrefill(b *testing.B, label string, size int64, threads int, cache *rcache.Cache[uring.Index]) time.Duration {
	pool, err := mpool.New(mpool.Config{MaxBytes: size})
	check(b, err)
	defer func() { check(b, pool.Close()) }()
	cfg := mpool.PrefillConfig{Threads: threads}
	var registering atomic.Int64
	if cache != nil {
		cfg.Register = func(chunk []byte) (func(), error) {
			defer func(began time.Time) { registering.Add(int64(time.Since(began))) }(time.Now())
			return holdIn(cache)(chunk)
		}
	}

	var before, after unix.Rusage
	check(b, unix.Getrusage(unix.RUSAGE_SELF, &before))
	began := time.Now()
	check(b, pool.Prefill(b.Context(), size, cfg))
	took := time.Since(began)
	check(b, unix.Getrusage(unix.RUSAGE_SELF, &after))

	if s := pool.Stats(); s.PrefilledBytes != size || cache != nil && cache.Stats().Bytes != size {
		b.Fatalf("not all is filled and registered: %+v", s)
	}
	kernel, user := time.Duration(after.Stime.Nano()-before.Stime.Nano()), time.Duration(after.Utime.Nano()-before.Utime.Nano())
	b.Logf("%-12s %2d threads %7.3f s: %4.1f cores busy, kernel %7.3f s, user %5.3f s, in Register %6.3f s, %d sleeps, %d preemptions",
		label, threads, took.Seconds(), float64(kernel+user)/float64(took), kernel.Seconds(), user.Seconds(),
		time.Duration(registering.Load()).Seconds(), after.Nvcsw-before.Nvcsw, after.Nivcsw-before.Nivcsw)
	return took
}
