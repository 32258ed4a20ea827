package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/refusal"
	"github.com/pinpool/pinpool/rcache"
)

type gpuKey struct {
	backend link.Backend
	device  rcache.Device
}

// gpuCache registers one GPU's memory. It is apart from the device's cache, since such memory
// counts against the GPU's aperture on the bus, and not against the memlock limit.
type gpuCache struct {
	domain  ibv.Domain
	backend link.Backend
	cache   *rcache.Cache[ibv.MR]

	noDMABuf refusal.Memo[struct{}] // why the network card takes none
	refused  refusal.Memo[uint64]   // by allocation
}

func (a *adapter) acquireGPU(s *link.Span, offset, size int, rights access.Flags) (h rcache.Handle[ibv.MR], err error) {
	c, err := a.gpuCacheOf(gpuKey{s.Backend, s.Region.Device})
	if err != nil {
		return h, err
	}
	region := s.Region
	if why := c.refused.Recall(func(id uint64) bool { return id == region.AllocationID }); why != nil {
		return h, why
	}
	region.Range = rcache.Range{Addr: region.Addr + uintptr(offset), Len: uintptr(size)}
	if h, err = c.cache.AcquireRegion(region, rights); err != nil && !errors.Is(err, rcache.ErrExhausted) && !errors.Is(err, rcache.ErrTooLarge) {
		c.refused.Remember(region.AllocationID, err, time.Minute)
	}
	return h, err
}

func (a *adapter) gpuCacheOf(key gpuKey) (c *gpuCache, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if c = a.gpuCaches[key]; c == nil {
		// The driver keeps some of the aperture. If its size is unknown, a refusal makes the cache evict.
		cfg := rcache.Config{MaxBytes: cmp.Or(key.backend.Aperture(key.device)/8*7, 1<<46), NoRemoteReuse: a.device.Config().Cache.NoRemoteReuse}
		c = &gpuCache{domain: a.domain, backend: key.backend}
		if c.cache, err = rcache.New[ibv.MR](c, cfg); err != nil {
			return nil, err
		}
		a.gpuCaches[key] = c
	}
	return c, nil
}

// Register tries a dma-buf, and then the address itself, which works where nvidia-peermem is loaded.
func (c *gpuCache) Register(r rcache.Region, rights access.Flags) (ibv.MR, error) {
	if err := c.backend.OpenToCards(r); err != nil {
		return ibv.MR{}, fmt.Errorf("verbs: %w", err)
	}
	mr, why := c.registerDMABuf(r, rights)
	if why == nil || errors.Is(why, unix.ENOMEM) {
		return mr, why
	}
	mr, err := c.domain.Register(r.Addr, r.Len, rights)
	if err != nil {
		err = fmt.Errorf("%w; without a dma-buf, GPUDirect needs the module nvidia-peermem: %w", why, err)
	}
	return mr, err
}

func (c *gpuCache) registerDMABuf(r rcache.Region, rights access.Flags) (ibv.MR, error) {
	if why := c.noDMABuf.Recall(func(struct{}) bool { return true }); why != nil {
		return ibv.MR{}, why
	}
	fd, offset, err := c.backend.DMABuf(r)
	if err != nil {
		// It may be only this allocation that the driver cannot export.
		return ibv.MR{}, fmt.Errorf("verbs: the GPU does not export this memory as a dma-buf: %w", err)
	}
	defer unix.Close(fd) // the registration has its own reference
	mr, err := c.domain.RegisterDMABuf(fd, offset, r.Addr, r.Len, rights)
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EPROTONOSUPPORT) {
		err = fmt.Errorf("verbs: %s cannot register a dma-buf, which takes a card that can, Linux 5.12 and rdma-core 34: %w", c.domain.Device(), err)
		c.noDMABuf.Remember(struct{}{}, err, time.Hour)
	}
	return mr, err
}

func (c *gpuCache) Deregister(mr ibv.MR) error { return mr.Deregister() }
