package cuda_test

import (
	"context"
	"log"
	"testing"

	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/mpool/cuda"
)

func ExampleHostPool_Prefill() {
	device, err := cuda.Open(0)
	if err != nil {
		log.Fatal(err)
	}
	pool, err := cuda.NewHostPool(device, cuda.HostPoolConfig{})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	if err := pool.Prefill(context.Background(), 1<<30, mpool.PrefillConfig{}); err != nil {
		log.Print(err) // The pool works all the same.
	}
}

func TestPrefillPinsAhead(t *testing.T) {
	pool := must(cuda.NewHostPool(gpu(), cuda.HostPoolConfig{Config: mpool.Config{ChunkSize: mib}}))
	defer func() { check(t, pool.Close()) }()
	rig.Take()
	check(t, pool.Prefill(t.Context(), 4*mib, mpool.PrefillConfig{Threads: 4}))
	if calls := rig.Take(); calls["Pin"] != 4 {
		t.Errorf("the driver's calls: %v", calls)
	}
	for range 4 {
		defer must(pool.Alloc(mib)).Free()
	}
	onlyCalls(t, rig.Take())
}
