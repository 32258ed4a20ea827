package cuda

import (
	"context"

	"github.com/pinpool/pinpool/internal/alloc"
	"github.com/pinpool/pinpool/mpool"
)

// Prefill is like [mpool.Pool.Prefill]. It pins the chunks for the GPU, for which cfg needs no Register.
func (p *HostPool) Prefill(ctx context.Context, size int64, cfg mpool.PrefillConfig) error {
	return p.allocator.Prefill(ctx, size, alloc.PrefillConfig(cfg))
}
