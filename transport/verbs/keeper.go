package verbs

import (
	"context"
	"errors"
	"sync"
)

// A keeper holds devices open, and so their caches warm, between a listener's connections. It lets
// go of one that fails, which the kernel may be waiting to remove.
type keeper struct {
	mu   sync.Mutex
	kept map[*adapter]func() bool // with what stops its watch; nil after close
}

// keep takes a use of its own of an adapter that the caller is using.
func (k *keeper) keep(a *adapter) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.kept == nil || k.kept[a] != nil {
		return
	}
	adapters.Lock()
	a.users++
	adapters.Unlock()
	k.kept[a] = context.AfterFunc(a.life, func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		delete(k.kept, a)
		_ = a.release() // nobody could act on a failure
	})
}

func (k *keeper) close() (err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for a, stop := range k.kept {
		if stop() {
			err = errors.Join(err, a.release())
		}
	}
	k.kept = nil
	return err
}
