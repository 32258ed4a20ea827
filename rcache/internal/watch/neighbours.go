package watch

import (
	"strings"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/goheap"
	"github.com/pinpool/pinpool/internal/procmap"
)

// The kernel never joins a watched mapping to one that is not watched, and mremap
// takes only one mapping. What mprotect or madvise has cut up, such as a
// reservation that is made writable piece by piece, must be able to join again.
// So mappings that adjoin are watched together, and given up together.

// maxNeighbours bounds, on each side, what a watch costs among many mappings.
const maxNeighbours = 8

// BreakHeap is the name of the heap that grows by brk. It must not be watched:
// the kernel would make a mapping of each growth, and never join them again.
const BreakHeap = "[heap]"

func watchable(e procmap.Entry) bool {
	return access.Mapping{Path: e.Path, Deleted: e.Deleted, Shared: e.Shared}.Backing() == access.Anonymous &&
		e.Path != BreakHeap && !strings.HasPrefix(e.Path, "[anon: Go:") && !goheap.Manages(e.Start)
}

func withNeighbours(start, end uintptr) (from, to uintptr) {
	return procmap.Adjoining(start, end, maxNeighbours, watchable)
}

// A run is mappings that adjoin.
type run struct {
	mappings []procmap.Area
	heir     *Watch // a watch that needs one of them, if there is any
}

// abandon stops watching the mappings that now overlap [start, end). A run that
// another watch needs passes to it whole.
func (w *Watcher) abandon(s *source, start, end uintptr) {
	for _, r := range w.runsIn(start, end) {
		from, to := r.mappings[0].Start, r.mappings[len(r.mappings)-1].End
		if r.heir != nil {
			extend(&w.covers, &r.heir.cover, from, to)
		} else if !s.unregister(from, to) && len(r.mappings) > 1 {
			for _, m := range r.mappings {
				s.unregister(m.Start, m.End) // a failure only leaves events that concern nobody
			}
		}
	}
}

// runsIn follows the last run a little past end, since a mapping grows in place
// without an event, and may have been cut up since.
func (w *Watcher) runsIn(start, end uintptr) (runs []run) {
	var reach uintptr // of the last run
	beyond := 0
	_ = procmap.Walk(start, func(e procmap.Entry) uintptr { // what it does not reach stays watched
		adjoins := e.Start <= reach
		if e.Start >= end {
			if beyond++; !adjoins || beyond > maxNeighbours {
				return 0
			}
		}
		if !watchable(e) {
			return e.End
		}
		if !adjoins {
			runs = append(runs, run{})
		}
		r := &runs[len(runs)-1]
		r.mappings, reach = append(r.mappings, e.Area), e.End
		if heir := overlapping(&w.covers, e.Start, e.End); heir != nil {
			r.heir, reach = heir, max(reach, heir.cover.End)
		}
		return reach
	})
	return runs
}
