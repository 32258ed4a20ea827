package alloc

import (
	"errors"
	"fmt"
	"os"

	"github.com/pinpool/pinpool/internal/cgroup"
)

// This file keeps host chunks within the process's cgroups. The kernel answers a fault beyond a memory limit by
// killing a process, so the only way to get an error is to look first.

// margin is what chunks leave free under a limit: for their page tables, for what others take between two looks,
// and so that the program can deal with the error.
func margin(l cgroup.Limit) int64 { return 4<<20 + l.Max/64 }

func limitError(l cgroup.Limit) error {
	return fmt.Errorf("%v, and pools leave %d free; use less memory or raise that limit", l, margin(l))
}

// defaultMaxBytes is DefaultMaxBytes, or else all that the cgroups could ever allow, and why.
func defaultMaxBytes(hugePages bool) (size int64, limitedBy error) {
	memory, _ := cgroup.Read(cgroup.Self, cgroup.Memory) // each chunk looks again
	l, limited := memory.Lowest()
	size = max(l.Max-margin(l), 0)
	if limited && hugePages { // which are counted apart
		huge, _ := cgroup.Read(cgroup.Self, cgroup.HugeTLB)
		var h cgroup.Limit
		h, limited = huge.Lowest()
		size += h.Max
	}
	if !limited || size >= DefaultMaxBytes {
		return DefaultMaxBytes, nil
	}
	return max(size&^(MaxAlignment-1), MaxAlignment), limitError(l)
}

// The refusals of a chunk by a cgroup's memory limit.
var (
	errNoRoom    = errors.New("the chunk does not fit")
	errNeverFits = fmt.Errorf("%w, whatever is freed", errNoRoom)
)

// fitsCgroups returns an error if size more bytes do not fit under the memory limits now.
func fitsCgroups(size int64) error {
	limits, _ := cgroup.Read(cgroup.Self, cgroup.Memory) // each chunk looks again
	for _, l := range limits {
		if size > l.Room()-margin(l) {
			return limitError(l)
		}
	}
	return nil
}

// So many threads can each take a step after the same look at a limit, and together stay within room and margin.
const (
	maxFillers = 64
	minStep    = 64 << 10 // whole pages of any size
)

// inSteps calls fill for one piece of memory after another, for as long as all the rest fits under the memory limits.
// Other threads, pools and processes of the cgroup may be doing the same, so a piece is a small share of the room.
func inSteps(memory []byte, fill func(piece []byte, offset int) error) error {
	group, err := cgroup.Find(cgroup.Self, cgroup.Memory)
	if err != nil {
		return err
	}
	for done := 0; done < len(memory); {
		limits, err := group.MemoryLimits()
		if err != nil {
			return err
		}
		step := len(memory) - done
		rest := int64(step)
		for _, l := range limits {
			room := l.Room() - margin(l)
			if int64(len(memory)) > l.Max-margin(l) {
				return fmt.Errorf("%w: %w", errNeverFits, limitError(l))
			}
			if rest > room {
				return fmt.Errorf("%w: %w", errNoRoom, limitError(l))
			}
			step = min(step, roundUp(int(room/maxFillers)+1, minStep))
		}
		if err := fill(memory[done:done+step], done); err != nil {
			return err
		}
		done += step
	}
	return nil
}

const hugePagesDir = "/sys/kernel/mm/hugepages/hugepages-2048kB/"

// hugeLimit returns the cgroup limit that leaves least room for huge pages, if there is one.
func hugeLimit() (cgroup.Limit, bool) {
	limits, _ := cgroup.Read(cgroup.Self, cgroup.HugeTLB) // the kernel enforces these with an error
	return limits.Tightest()
}

// hugeRoom estimates how many bytes of huge pages can be had now.
func hugeRoom() int {
	pages := func(file string) (n int64) {
		text, _ := os.ReadFile(hugePagesDir + file)
		_, _ = fmt.Sscan(string(text), &n) // none, if the kernel does not say
		return n
	}
	room := (pages("free_hugepages") - pages("resv_hugepages")) * hugePageSize
	if l, ok := hugeLimit(); ok {
		room = min(room, l.Room())
	}
	return int(room)
}

// hugeFallback explains why a chunk of size bytes got no huge pages.
func hugeFallback(size int, err error) error {
	remedy := "reserve them in " + hugePagesDir + "nr_hugepages"
	if l, ok := hugeLimit(); ok && int64(size) > l.Room() {
		remedy = fmt.Sprintf("%v, so raise that limit", l)
	}
	return fmt.Errorf("mpool: using ordinary pages, as 2 MiB pages are not available (%w); %s", err, remedy)
}
