package rdma

import (
	"context"

	"github.com/pinpool/pinpool/internal/alloc"
	"github.com/pinpool/pinpool/mpool"
)

// Prefill is like [mpool.Pool.Prefill]. It registers the chunks with the device, for which cfg needs no Register.
func (p *Pool) Prefill(ctx context.Context, size int64, cfg mpool.PrefillConfig) error {
	return p.allocator.Prefill(ctx, size, alloc.PrefillConfig(cfg))
}
