package mpool_test

import (
	"context"
	"fmt"
	"log"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/rcache/rcachetest"
)

func Example() {
	pool, err := mpool.New(mpool.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	buf, err := pool.Alloc(5)
	if err != nil {
		log.Fatal(err)
	}
	defer buf.Free()

	copy(buf.Bytes(), "hello")
	fmt.Printf("%s, in %d buffer\n", buf.Bytes(), pool.Stats().Buffers)
	// Output: hello, in 1 buffer
}

// A limit and AllocWait keep a producer from running far ahead of its consumer.
func ExamplePool_AllocWait() {
	pool, err := mpool.New(mpool.Config{MaxBytes: 2 << 20})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	queue := make(chan mpool.Buffer, 100)
	go func() {
		defer close(queue)
		for range 100 {
			buf, err := pool.AllocWait(context.Background(), 1<<20)
			if err != nil {
				log.Fatal(err)
			}
			queue <- buf
		}
	}()
	total := 0
	for buf := range queue {
		total += buf.Len()
		buf.Free()
	}
	fmt.Printf("%d MiB went through %d MiB\n", total>>20, pool.Stats().ReservedBytes>>20)
	// Output: 100 MiB went through 2 MiB
}

// A server prepares its pool, and registers it with a cache of its own, before it takes requests.
func ExamplePool_Prefill() {
	cache, err := rcache.New(rcachetest.New(rcachetest.Config{}), rcache.Config{}) // or that of package uring
	if err != nil {
		log.Fatal(err)
	}
	defer cache.Close()
	pool, err := mpool.New(mpool.Config{ChunkSize: 4 << 20})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close() // before the cache, whose handles it holds

	err = pool.Prefill(context.Background(), 16<<20, mpool.PrefillConfig{
		Threads:  2,
		Progress: func(done, total int64) { log.Printf("pool: %d%% ready", 100*done/total) },
		Register: func(chunk []byte) (release func(), err error) {
			h, err := cache.Acquire(chunk, access.ReadWrite)
			return h.Release, err
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d MiB filled, %d MiB registered\n", pool.Stats().PrefilledBytes>>20, cache.Stats().Bytes>>20)
	// Output: 16 MiB filled, 16 MiB registered
}
