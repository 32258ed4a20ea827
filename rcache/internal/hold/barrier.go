package hold

import (
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From <linux/membarrier.h>.
const (
	privateExpedited         = 1 << 3
	registerPrivateExpedited = 1 << 4
)

// plain is set once users may write their slots without a barrier.
var plain atomic.Bool

// A word has one writer at a time.
type word struct{ atomic.Uint64 }

// set is Store without its barrier, where that can be. On amd64 two atomic
// stores cost as much as all the rest of a cache hit, and an ordinary one is
// ordered in every way except before a later load.
func (w *word) set(v uint64) {
	if storesAreOrdered && plain.Load() {
		*(*uint64)(unsafe.Pointer(w)) = v
	} else {
		w.Store(v)
	}
}

// enableBarrier does not wait, since registering takes the kernel milliseconds.
// Until then, and where membarrier is denied, stores are atomic.
var enableBarrier = sync.OnceFunc(func() {
	if storesAreOrdered {
		go func() { plain.Store(membarrier(registerPrivateExpedited)) }()
	}
})

// Barrier makes every thread of the process pass a memory barrier, in place of
// the one that set leaves out. Afterwards each user either shows in its slot
// or will find closed what was closed before.
func Barrier() {
	if plain.Load() && !membarrier(privateExpedited) {
		// A seccomp filter has come since. Stopping the world is a barrier too.
		runtime.ReadMemStats(new(runtime.MemStats))
	}
}

func membarrier(command uintptr) bool {
	_, _, errno := unix.Syscall(unix.SYS_MEMBARRIER, command, 0, 0)
	return errno == 0
}
