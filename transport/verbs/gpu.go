package verbs

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/refusal"
	"github.com/pinpool/pinpool/rcache"
)

// gpuMemory registers GPU memory as dma-bufs. It has caches of its own, since
// such memory does not count against the memlock limit.
type gpuMemory struct {
	domain ibv.Domain

	mu     sync.Mutex
	caches map[link.Backend]*gpuCache // guarded by mu
}

// gpuCache is the cache of one backend, and that cache's registrar.
type gpuCache struct {
	domain  ibv.Domain
	backend link.Backend
	cache   *rcache.Cache[ibv.MR]
	// unsupported is why the network card cannot do it.
	unsupported refusal.Memo[struct{}]
}

func (m *gpuMemory) acquire(s *link.Span, offset, size int, rights access.Flags) (h rcache.Handle[ibv.MR], err error) {
	c, err := m.cacheOf(s.Backend)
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

func (m *gpuMemory) cacheOf(backend link.Backend) (c *gpuCache, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if c = m.caches[backend]; c == nil {
		c = &gpuCache{domain: m.domain, backend: backend}
		if c.cache, err = rcache.New[ibv.MR](c, rcache.Config{}); err != nil {
			return nil, err
		}
		m.caches[backend] = c
	}
	return c, nil
}

// close is called after the last connection.
func (m *gpuMemory) close() (err error) {
	for _, c := range m.caches {
		err = errors.Join(err, c.cache.Close())
	}
	return err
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
