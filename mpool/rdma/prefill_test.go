package rdma_test

import (
	"context"
	"errors"
	"log"
	"testing"

	"github.com/pinpool/pinpool/internal/verbstest"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/rcache"
)

func ExamplePool_Prefill() {
	device, err := rdma.Open("", rdma.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer device.Close()
	pool, err := rdma.NewPool(device, rdma.PoolConfig{Config: mpool.Config{MaxBytes: 16 << 30}})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	if err := pool.Prefill(context.Background(), 16<<30, mpool.PrefillConfig{}); err != nil {
		log.Print(err) // The pool works all the same.
	}
}

func TestPrefillRegistersAsFarAsTheCacheAllows(t *testing.T) {
	const chunk, chunks = 256 << 10, 4
	d := verbstest.Open(t, rdma.Config{Cache: rcache.Config{MaxBytes: chunks * chunk}})
	p, err := rdma.NewPool(d, rdma.PoolConfig{Config: mpool.Config{ChunkSize: chunk}})
	verbstest.Check(t, err)
	defer func() { verbstest.Check(t, p.Close()) }()
	verbstest.Check(t, p.Prefill(t.Context(), chunks*chunk, mpool.PrefillConfig{Threads: chunks}))
	if err := p.Prefill(t.Context(), 2*chunks*chunk, mpool.PrefillConfig{}); !errors.Is(err, mpool.ErrExhausted) {
		t.Errorf("got %v, want ErrExhausted", err)
	}
	keys := map[uint32]bool{}
	for range chunks {
		b, err := p.Alloc(chunk)
		verbstest.Check(t, err)
		defer b.Free()
		keys[b.MR().LKey()] = true
	}
	if s := d.Cache().Stats(); s.Misses != chunks || len(keys) != chunks {
		t.Errorf("the buffers have %d keys: %+v", len(keys), s)
	}
}
