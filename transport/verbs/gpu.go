package verbs

import (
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

// gpuCache registers one backend's memory as dma-bufs. It is apart from the device's
// cache, since such memory does not count against the memlock limit.
type gpuCache struct {
	domain  ibv.Domain
	backend link.Backend
	cache   *rcache.Cache[ibv.MR]
	// unsupported is why the network card cannot do it.
	unsupported refusal.Memo[struct{}]
}

func (a *adapter) acquireGPU(s *link.Span, offset, size int, rights access.Flags) (h rcache.Handle[ibv.MR], err error) {
	c, err := a.gpuCacheOf(s.Backend)
	if err != nil {
		return h, err
	}
	if why := c.unsupported.Recall(func(struct{}) bool { return true }); why != nil {
		return h, why
	}
	region := s.Region
	region.Range = rcache.Range{Addr: region.Addr + uintptr(offset), Len: uintptr(size)}
	return c.cache.AcquireRegion(region, rights)
}

func (a *adapter) gpuCacheOf(backend link.Backend) (c *gpuCache, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if c = a.gpuCaches[backend]; c == nil {
		c = &gpuCache{domain: a.domain, backend: backend}
		if c.cache, err = rcache.New[ibv.MR](c, rcache.Config{}); err != nil {
			return nil, err
		}
		a.gpuCaches[backend] = c
	}
	return c, nil
}

func (c *gpuCache) Register(r rcache.Region, rights access.Flags) (ibv.MR, error) {
	fd, offset, err := c.backend.DMABuf(r)
	if err != nil {
		// It may be only this allocation that the driver cannot export.
		return ibv.MR{}, fmt.Errorf("verbs: the GPU does not export this memory as a dma-buf: %w", err)
	}
	defer unix.Close(fd) // the registration has its own reference
	mr, err := c.domain.RegisterDMABuf(fd, offset, r.Addr, r.Len, rights)
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EPROTONOSUPPORT) {
		err = fmt.Errorf("verbs: %s cannot register a dma-buf; GPUDirect needs a card that can, "+
			"Linux 5.12 and rdma-core 34: %w", c.domain.Device(), err)
		c.unsupported.Remember(struct{}{}, err, time.Hour)
	}
	return mr, err
}

func (c *gpuCache) Deregister(mr ibv.MR) error { return mr.Deregister() }
