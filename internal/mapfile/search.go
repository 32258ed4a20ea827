package mapfile

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/procmap"
)

// The kernel cannot say which descriptor a file has, and to look at all of them
// takes milliseconds in a busy server. So a search tries, in this order:
//
//  1. the descriptors that the file had when it was last seen;
//  2. the numbers that a new descriptor is likely to have got;
//  3. a scan of all descriptors, which notes every file for step 1.
//
// Each answer is checked, so old notes cost time but never give a wrong file.
const (
	// guessRadius is how far step 2 looks on each side of a likely number.
	guessRadius = 4

	// A scan that does not find its file is charged wasteFactor times its length.
	// Scans stop while the charges are more than wasteAllowance ahead of the clock.
	wasteFactor    = 50
	wasteAllowance = 5 * time.Second

	// rescanAfter is how soon a lost file that has a descriptor again is noticed.
	rescanAfter = 10 * time.Second

	// maxNotes bounds the lost mappings, and the files noted between two scans.
	maxNotes = 1 << 14
)

// A finder searches the process's descriptors for files.
type finder struct {
	// Lock order: scanning, then mu.
	scanning sync.Mutex

	mu       sync.Mutex
	listed   map[ID][]int // by the last scan
	guessed  map[ID]int   // since then
	lost     map[lostMapping]struct{}
	scanned  time.Time
	paidUpTo time.Time // for the scans that found nothing
	lastFree int       // the lowest free number at the last search
	lastHit  int
}

// A lostMapping was not found by a scan. It has more than the ID, which a disk
// soon gives to another file.
type lostMapping struct {
	id    ID
	start uintptr
	path  string
}

var descriptors = newFinder()

func newFinder() *finder {
	return &finder{guessed: map[ID]int{}, lost: map[lostMapping]struct{}{}}
}

// find returns a new O_PATH descriptor of m's file.
func (f *finder) find(m access.Mapping) (int, error) {
	id, key := idOf(m), lostMapping{idOf(m), m.Start, m.Path}
	if fd, err := f.recall(id); !errors.Is(err, ErrNotFound) {
		return fd, err
	}
	if fd, err := f.guess(id); !errors.Is(err, ErrNotFound) {
		return fd, err
	}
	if !f.worthScanning(key) {
		return -1, ErrNotFound
	}
	f.scanning.Lock()
	defer f.scanning.Unlock()
	if fd, err := f.recall(id); !errors.Is(err, ErrNotFound) { // another goroutine's scan may have seen it
		return fd, err
	}
	began := time.Now()
	if err := f.scan(); err != nil {
		return -1, err
	}
	fd, err := f.recall(id)
	if errors.Is(err, ErrNotFound) {
		f.giveUp(key, time.Since(began))
	}
	return fd, err
}

// recall is step 1. It drops the notes that are out of date.
func (f *finder) recall(id ID) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if theirs, ok := f.guessed[id]; ok {
		if fd, err := openDescriptor(theirs, id); !errors.Is(err, ErrNotFound) {
			return fd, err
		}
		delete(f.guessed, id)
	}
	for len(f.listed[id]) > 0 {
		if fd, err := openDescriptor(f.listed[id][0], id); !errors.Is(err, ErrNotFound) {
			return fd, err
		}
		f.listed[id] = f.listed[id][1:]
	}
	return -1, ErrNotFound
}

// guess is step 2. A new descriptor gets the lowest free number, so it lies near
// the number that is free now, the one that was free last time, or the last find.
func (f *finder) guess(id ID) (int, error) {
	free, err := openPath("/")
	if err != nil {
		return -1, err
	}
	_ = unix.Close(free)
	f.mu.Lock()
	defer f.mu.Unlock()
	likely := [...]int{free, f.lastFree, f.lastHit}
	f.lastFree = free
	for i, centre := range likely {
		if i > 0 && centre == free {
			continue
		}
		for theirs := max(centre-guessRadius, 0); theirs <= centre+guessRadius; theirs++ {
			if fd, err := openDescriptor(theirs, id); !errors.Is(err, ErrNotFound) {
				if len(f.guessed) >= maxNotes {
					clear(f.guessed)
				}
				f.guessed[id], f.lastHit = theirs, theirs
				return fd, err
			}
		}
	}
	return -1, ErrNotFound
}

// worthScanning reports false for a mapping that is known to be lost. Nobody
// waits for the scans that look for those again.
func (f *finder) worthScanning(key lostMapping) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if _, lost := f.lost[key]; !lost {
		return time.Until(f.paidUpTo) < wasteAllowance
	}
	if time.Since(f.scanned) > rescanAfter {
		f.scanned = time.Now()
		go func() {
			f.scanning.Lock()
			defer f.scanning.Unlock()
			_ = f.scan() // the next one may succeed
		}()
	}
	return false
}

// scan is step 3. f.scanning is held.
func (f *finder) scan() error {
	fds, err := procmap.Descriptors()
	if err != nil {
		return fmt.Errorf("looking for the mapping's file: %w", err)
	}
	listed := map[ID][]int{}
	for _, fd := range fds {
		if id, ok := identify(fd); ok {
			listed[id] = append(listed[id], fd)
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.listed, f.scanned = listed, time.Now()
	clear(f.guessed)
	return nil
}

func (f *finder) giveUp(key lostMapping, wasted time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.lost) >= maxNotes {
		clear(f.lost)
	}
	f.lost[key] = struct{}{}
	f.paidUpTo = time.Now().Add(max(time.Until(f.paidUpTo), 0) + wasteFactor*wasted)
}
