package shm

import (
	"errors"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/lock"
)

// A region has little room for payloads, since an idle connection keeps it. So a writer
// comes back to a line while the reader's core still has it close, and to a full ring
// before the reader has had its turn. A busy connection therefore moves its longer
// payloads to an annex, which is a third faster, and has pages only while it is busy.
const (
	annexSize = 512 << 10
	// minAnnexed is the shortest payload that goes there.
	minAnnexed = 256
	// An annex opens when busyBytes are sent within busyTime, and closes after one or two idleTicks.
	busyBytes = 128 << 10
	busyTime  = 20 * time.Millisecond
	idleTick  = 400 * time.Millisecond

	// annexSeals let its pages be given back. So a peer could write to it, and spoil its own messages.
	annexSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW
)

// openAnnexes is bounded by maxOpenAnnexes. More connections than that have to share
// cores, and are better off with what fits their caches.
var (
	openAnnexes    atomic.Int32
	maxOpenAnnexes = int32(2 * runtime.NumCPU())
)

// annex is the writer's side. Nothing depends on it: after any failure the region serves, and it is tried again.
type annex struct {
	peer *region
	pass func(fd int) error // to the peer

	mu     lock.Mutex // guards the rest, and is held while a payload is written
	memory []byte     // nil until it first opens
	fd     int        // of memory, until the peer has mapped it
	timer  *time.Timer
	open   bool
	used   bool   // since the last tick
	needed uint32 // until the peer has read the slots before this one

	bytes int // sent since then, while it is closed
	since time.Time
}

// usable returns the annex's memory, or nil if payloads have to go to the region. mu is held.
func (a *annex) usable() []byte {
	if !a.open || a.peer.hasAnnex.Load() == 0 {
		return nil
	}
	return a.memory
}

// missed counts a payload that went to the region, and opens the annex if many do. mu is held.
func (a *annex) missed(bytes int) {
	if a.bytes += bytes; a.bytes >= busyBytes && !a.open {
		a.open = time.Since(a.since) < busyTime && a.tryOpen()
		a.bytes, a.since = 0, time.Now()
	}
}

func (a *annex) tryOpen() bool {
	if openAnnexes.Add(1) > maxOpenAnnexes || a.fill() != nil {
		openAnnexes.Add(-1)
		return false
	}
	a.timer.Reset(idleTick)
	return true
}

func (a *annex) fill() (err error) {
	if a.memory == nil {
		if a.memory, a.fd, err = newSealedFile("pinpool-annex", annexSize, annexSeals); err != nil {
			return err
		}
		a.timer, a.needed = time.AfterFunc(idleTick, a.tick), firstCursor.slots
		_ = unix.Munlock(a.memory) // under mlockall, its pages could not be given back
	}
	// With its pages in place, a lack of memory is an error now and not a fault later. That needs Linux 5.14.
	if err = unix.Madvise(a.memory, unix.MADV_POPULATE_WRITE); errors.Is(err, unix.EINVAL) {
		err = nil
	}
	if err == nil && a.peer.hasAnnex.Load() == 0 {
		err = a.pass(a.fd)
	}
	if err != nil {
		a.dropPages()
	}
	return err
}

// dropPages frees them in both processes.
func (a *annex) dropPages() {
	_ = unix.Madvise(a.memory, unix.MADV_REMOVE) // the seals allow it, and can no longer change
}

func (a *annex) tick() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.open {
		return
	}
	if a.peer.hasAnnex.Load() != 0 {
		a.closeFile()
	}
	// The peer is never more than a ring behind, so any other distance means that it has passed the slot.
	ahead := a.needed - cursorOf(a.peer.consumed.Load()).slots
	if a.used || 0 < ahead && ahead <= slotCount {
		a.used = false
		a.timer.Reset(idleTick)
		return
	}
	a.dropPages()
	a.open = false
	openAnnexes.Add(-1)
}

func (a *annex) closeFile() {
	if a.fd != noFD {
		_ = unix.Close(a.fd)
		a.fd = noFD
	}
}

// close leaves the pages to the peer, which may have frames to read.
func (a *annex) close() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.memory == nil {
		return nil
	}
	if a.timer.Stop(); a.open {
		a.open = false
		openAnnexes.Add(-1)
	}
	a.closeFile()
	return unix.Munmap(a.memory)
}

// mapAnnex takes the peer's annex. If it cannot just now, the peer passes it again some time.
func (r *ring) mapAnnex(p packet) error {
	if r.peerAnnex.Load() != nil || p.lostFD && p.fd == noFD {
		return nil
	}
	if !isSealedFile(p.fd, annexSize, annexSeals) {
		return link.Violation("its annex is not a sealed memfd of %d bytes in ordinary pages", annexSize)
	}
	if memory, err := unix.Mmap(p.fd, 0, annexSize, unix.PROT_READ, unix.MAP_SHARED); err == nil {
		r.peerAnnex.Store((*[annexSize]byte)(memory))
		r.own.hasAnnex.Store(1)
	}
	return nil
}

func (r *ring) unmapAnnexes() error {
	err := r.annex.close()
	if theirs := r.peerAnnex.Load(); theirs != nil && err == nil {
		err = unix.Munmap(theirs[:])
	}
	return err
}
