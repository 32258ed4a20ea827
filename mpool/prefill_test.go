package mpool_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"runtime"
	"testing"

	"github.com/pinpool/pinpool/internal/cgroup"
	"github.com/pinpool/pinpool/internal/cgroup/cgrouptest"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/numa"
)

func TestPrefillStopsWithinAChunk(t *testing.T) {
	const size = 1024 * mib
	p := newPool(t, mpool.Config{ChunkSize: size})
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer cancel()
		for ctx.Err() == nil && len(chunkFiles(t)) == 0 {
			runtime.Gosched()
		}
	}()
	if err := p.Prefill(ctx, size, mpool.PrefillConfig{}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	if s, files := p.Stats(), chunkFiles(t); s.ReservedBytes != 0 || len(files) != 0 {
		t.Errorf("%v are left: %+v", files, s)
	}
	if maps, _ := os.ReadFile("/proc/self/maps"); bytes.Contains(maps, []byte("memfd:pinpool")) {
		t.Error("the chunk is still mapped")
	}
}

func TestPrefillPlacesPages(t *testing.T) {
	first, second := twoNodes(t)
	for _, node := range []numa.Node{first.Node, second.Node} {
		p := newPool(t, mpool.Config{ChunkSize: mib, Placement: numa.On(node)})
		check(t, p.Prefill(t.Context(), 4*mib, mpool.PrefillConfig{Threads: 4}))
		for range 4 {
			if got := numa.NodeOf(alloc(t, p, mib).Bytes()); got != node {
				t.Errorf("the pages are on node %v, want %v", got, node)
			}
		}
	}
}

func TestPrefillWithHugePages(t *testing.T) {
	p := newPool(t, mpool.Config{ChunkSize: 2 * mib, HugePages: true})
	check(t, p.Prefill(t.Context(), 3*mib, mpool.PrefillConfig{Threads: 2}))
	testenv.Need(t, testenv.HugePages, p.Stats().Fallback)
	if s := p.Stats(); s.HugePageBytes != 4*mib || s.PrefilledBytes != 4*mib {
		t.Errorf("Stats = %+v", s)
	}
}

func TestPrefillKeepsToTheCgroup(t *testing.T) {
	if cgrouptest.Rerun(t, cgroup.Memory, memoryLimit) {
		return
	}
	p := newPool(t, mpool.Config{MaxBytes: 1 << 30})
	wantCgroupError(t, p.Prefill(t.Context(), 2*memoryLimit, mpool.PrefillConfig{}))
	if s := p.Stats(); s.ReservedBytes != 0 {
		t.Errorf("it took memory first: %+v", s)
	}

	// What huge pages will cover is not known in advance, so here the threads meet the limit.
	p = newPool(t, mpool.Config{MaxBytes: 1 << 30, ChunkSize: 2 * mib, HugePages: true})
	err := p.Prefill(t.Context(), 1<<30, mpool.PrefillConfig{Threads: 64})
	if p.Stats().HugePageBytes < 1<<30-memoryLimit {
		wantCgroupError(t, err)
	}
	alloc(t, p, mib)
}
