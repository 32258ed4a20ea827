package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
)

// A PoolCase is one row of the pool benchmark.
type PoolCase struct {
	Buffer  Kind `json:"buffer"`
	Size    Size `json:"size"`
	Threads int  `json:"threads"`
}

func (c PoolCase) String() string {
	return fmt.Sprintf("%s, %v, threads=%d", c.Buffer, c.Size, c.Threads)
}

// Validate returns an error if c cannot run.
func (c PoolCase) Validate() error {
	return cmp.Or(OneOf("pool", c.Buffer, []Kind{Pool, CUDA}), checkThreads(c.Threads), checkMemory(c, c.Buffer, c.Threads*int(c.Size)))
}

// A PoolResult is what was measured for a PoolCase.
type PoolResult struct {
	PoolCase
	AllocFreeNS float64 `json:"alloc_free_ns"`
	GoAllocs    float64 `json:"go_allocs"` // for each pair
}

// Run measures an allocation and its free.
func (c PoolCase) Run(ctx context.Context, quick bool) (PoolResult, error) {
	if err := c.Validate(); err != nil {
		return PoolResult{}, err
	}
	pool, loop, err := c.open()
	if err != nil {
		return PoolResult{}, err
	}
	pair, err := timeThreads(ctx, c.Threads, quick, loop)
	return PoolResult{c, pair.ns, pair.allocs}, errors.Join(err, pool.Close())
}

// open has a loop for each pool, since the indirect calls of a generic one would be a good part of what it measures.
func (c PoolCase) open() (_ io.Closer, loop func(thread, ops int) error, _ error) {
	size := int(c.Size)
	if c.Buffer == CUDA {
		pool, err := newDevicePool()
		return pool, func(_, ops int) error {
			for range ops {
				b, err := pool.Alloc(size)
				if err != nil {
					return err
				}
				b.Free()
			}
			return nil
		}, err
	}
	pool, err := newHostPool(false)
	return pool, func(_, ops int) error {
		for range ops {
			b, err := pool.Alloc(size)
			if err != nil {
				return err
			}
			b.Free()
		}
		return nil
	}, err
}
