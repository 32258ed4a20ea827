package verbs

import (
	"errors"
	"fmt"
	"sync"
	"syscall"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/rcache"
)

// frameChunkSize holds the buffers of four connections of the default depth. It
// is small, since the usual memlock limit is 8 MiB.
const frameChunkSize = 896 << 10

// adapter is what the connections on one device share.
type adapter struct {
	adapterKey
	users int // guarded by adapters

	device   *rdma.Device
	domain   ibv.Domain
	maxReads int
	frames   *rdma.Pool

	mu        sync.Mutex
	gpuCaches map[link.Backend]*gpuCache // guarded by mu
}

type adapterKey struct {
	name  string
	given *rdma.Device // nil if the device is ours to open and close
}

var adapters = struct {
	sync.Mutex
	open map[adapterKey]*adapter
}{open: map[adapterKey]*adapter{}}

// useAdapter returns the adapter for key, which the caller must release.
func useAdapter(key adapterKey) (*adapter, error) {
	adapters.Lock()
	defer adapters.Unlock()
	a := adapters.open[key]
	if a == nil {
		a = &adapter{adapterKey: key, device: key.given, gpuCaches: map[link.Backend]*gpuCache{}}
		if err := a.open(); err != nil {
			return nil, errors.Join(err, a.close())
		}
		adapters.open[key] = a
	}
	a.users++
	return a, nil
}

func (a *adapter) open() (err error) {
	if a.given == nil {
		if a.device, err = rdma.Open(a.name, rdma.Config{}); err != nil {
			return err
		}
	}
	// The limits that bind are those of the device's cache, which a user can set.
	frames := mpool.Config{ChunkSize: frameChunkSize, MaxBytes: 1 << 40}
	if a.frames, err = rdma.NewPool(a.device, rdma.PoolConfig{Config: frames}); err != nil {
		return err
	}
	a.domain = ibv.Domain{Pointer: a.device.PD()}
	limits, err := a.domain.Limits()
	if err != nil {
		return fmt.Errorf("verbs: %s: %w", a.name, err)
	}
	if a.maxReads = limits.MaxReads; a.maxReads < 1 {
		return fmt.Errorf("verbs: %s has no RDMA reads; choose another with Config.DeviceName: %w", a.name, errors.ErrUnsupported)
	}
	return nil
}

// newQueue makes room if it must: a card's queues are pinned memory too, and
// the cache may have taken all that the memlock limit allows.
func (a *adapter) newQueue(cfg ibv.QueueConfig) (*ibv.Queue, error) {
	q, err := a.domain.NewQueue(cfg)
	if errors.Is(err, syscall.ENOMEM) {
		a.device.Cache().Trim()
		q, err = a.domain.NewQueue(cfg)
	}
	switch {
	case err == nil:
		return q, nil
	case errors.Is(err, syscall.ENOMEM) && rcache.MemlockBudget() > 0:
		return nil, fmt.Errorf("%w for another queue pair; raise it with `ulimit -l`: %w", rdma.ErrMemlock, err)
	default:
		return nil, fmt.Errorf("verbs: making a queue pair on %s: %w", a.name, err)
	}
}

func (a *adapter) release() error {
	adapters.Lock()
	defer adapters.Unlock()
	if a.users--; a.users > 0 {
		_, err := a.frames.Trim()
		return err
	}
	delete(adapters.open, a.adapterKey)
	return a.close()
}

func (a *adapter) close() (err error) {
	for _, c := range a.gpuCaches {
		err = errors.Join(err, c.cache.Close())
	}
	if a.frames != nil {
		err = errors.Join(err, a.frames.Close())
	}
	if a.device != a.given {
		err = errors.Join(err, a.device.Close())
	}
	return err
}
