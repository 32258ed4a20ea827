package cgroup

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// A Limit bounds the memory of one cgroup and of all below it.
type Limit struct {
	Cgroup  string // the path of the cgroup that sets it
	Setting string // its name there, such as "memory.max"
	Max     int64
	Used    int64 // without the caches that the kernel would drop to make room
}

// Room is how much more fits under l.
func (l Limit) Room() int64 { return max(l.Max-l.Used, 0) }

func (l Limit) String() string {
	return fmt.Sprintf("%s of cgroup %s is %d bytes, of which %d are in use", l.Setting, l.Cgroup, l.Max, l.Used)
}

// Limits are those that hold for one cgroup, its own first.
type Limits []Limit

// Lowest returns the limit with the least Max, if there is any.
func (ls Limits) Lowest() (l Limit, ok bool) { return ls.least(func(l Limit) int64 { return l.Max }) }

// Tightest returns the limit with the least Room, if there is any. It may be a higher one that others share.
func (ls Limits) Tightest() (l Limit, ok bool) { return ls.least(Limit.Room) }

func (ls Limits) least(by func(Limit) int64) (Limit, bool) {
	if len(ls) == 0 {
		return Limit{}, false
	}
	return slices.MinFunc(ls, func(a, b Limit) int { return cmp.Compare(by(a), by(b)) }), true
}

// A counter names the files of a limit and of its usage.
type counter struct{ limit, usage string }

// MemoryLimits returns the limits on ordinary pages, for a group of the Memory controller. Among them is
// memory.high: past it, a process whose pages cannot be dropped is not killed, but all but stops.
func (g Group) MemoryLimits() (Limits, error) {
	counters := []counter{{"memory.max", "memory.current"}, {"memory.high", "memory.current"}}
	if g.V1 {
		counters = []counter{{"memory.limit_in_bytes", "memory.usage_in_bytes"}, {"memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"}}
	}
	var r reader
	for g := range g.lineage() {
		r.addCounters(g, counters)
		if g.V1 && g.Dir == g.mount && g.Path != "/" {
			// Version 1 tells of the ancestors that a container cannot see, though not of what else they hold.
			const setting = "hierarchical_memory_limit"
			r.add(g, setting, r.sum(g, "memory.stat", setting), counters[0].usage)
		}
	}
	// The kernel updates memory.stat lazily, and an ancestor's can lag by seconds while a descendant's is overdue.
	// So read from below, and trust that an ancestor has at least the caches of its descendant.
	rest, caches := r.limits, int64(0)
	for g := range g.lineage() {
		if len(rest) == 0 {
			break
		}
		caches = max(caches, r.caches(g))
		for ; len(rest) > 0 && rest[0].Cgroup == g.Path; rest = rest[1:] {
			rest[0].Used = max(rest[0].Used-caches, 0)
		}
	}
	return r.limits, r.err
}

// HugePageLimits returns the limits on pages of 2 MiB, for a group of the HugeTLB controller.
func (g Group) HugePageLimits() (Limits, error) {
	limit, usage := "max", "current"
	if g.V1 {
		limit, usage = "limit_in_bytes", "usage_in_bytes"
	}
	const touched, reserved = "hugetlb.2MB.", "hugetlb.2MB.rsvd."
	var r reader
	for g := range g.lineage() {
		r.addCounters(g, []counter{{touched + limit, touched + usage}, {reserved + limit, reserved + usage}})
	}
	return r.limits, r.err
}

// Read returns the limits that c, which is Memory or HugeTLB, sets for a process. See Find.
func Read(procDir string, c Controller) (Limits, error) {
	switch g, err := Find(procDir, c); {
	case err != nil:
		return nil, err
	case c == HugeTLB:
		return g.HugePageLimits()
	default:
		return g.MemoryLimits()
	}
}

// Cap returns size, or the lowest limit on this process's ordinary pages if that is known and less.
func Cap(size int64) int64 {
	limits, _ := Read(Self, Memory) // what cannot be read sets no default
	if l, ok := limits.Lowest(); ok {
		return min(size, l.Max)
	}
	return size
}

// A reader collects limits, and keeps its first error.
type reader struct {
	limits Limits
	err    error
}

const (
	absent = -1
	// Where version 2 says "max", version 1 gives the largest number of whole pages.
	unlimited = 1 << 62
)

func (r *reader) addCounters(g Group, counters []counter) {
	for _, c := range counters {
		r.add(g, c.limit, r.number(g, c.limit), c.usage)
	}
}

func (r *reader) add(g Group, setting string, limit int64, usage string) {
	if limit != absent && limit < unlimited {
		r.limits = append(r.limits, Limit{g.Path, setting, limit, max(r.number(g, usage), 0)})
	}
}

// caches is the part of g's usage that the kernel can drop. Shared memory is not on the lists of file pages.
func (r *reader) caches(g Group) int64 {
	if !g.V1 {
		return max(r.sum(g, "memory.stat", "active_file", "inactive_file", "slab_reclaimable"), 0)
	}
	// Version 1 has one figure for all kernel memory. When that is large, it is cached inodes and directory entries.
	return max(r.sum(g, "memory.stat", "total_active_file", "total_inactive_file"), 0) + max(r.number(g, "memory.kmem.usage_in_bytes"), 0)
}

func (r *reader) text(g Group, file string) string {
	text, err := read(g.Dir + "/" + file)
	r.err = cmp.Or(r.err, err)
	return text
}

func (r *reader) number(g Group, file string) int64 { return parse(r.text(g, file)) }

// sum adds up some of a file's "key value" lines. It is absent if they all are.
func (r *reader) sum(g Group, file string, keys ...string) int64 {
	total := int64(absent)
	for line := range strings.Lines(r.text(g, file)) {
		if key, value, _ := strings.Cut(line, " "); slices.Contains(keys, key) {
			total = max(total, 0) + parse(value)
		}
	}
	return total
}

func parse(text string) int64 {
	n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	if err != nil {
		return absent
	}
	return n
}
