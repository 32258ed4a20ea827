package cgroup

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// tree writes files under a new directory, whose name has a space. It returns that as it is and as mountinfo has it.
func tree(t *testing.T, files map[string]string) (dir, escaped string) {
	dir = filepath.Join(t.TempDir(), "c g")
	for name, text := range files {
		name = filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(name, []byte(text+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return dir, strings.ReplaceAll(dir, " ", `\040`)
}

func TestLocate(t *testing.T) {
	dir, escaped := tree(t, map[string]string{"cgroup.procs": "", "a/cgroup.procs": "", "a/b:c/cgroup.procs": "", "../x/cgroup.procs": ""})
	mount := func(root, point, filesystem string) string {
		return "36 27 0:32 " + root + " " + escaped + point + " rw shared:9 - " + filesystem + "\n"
	}
	const v1, v2 = "cgroup cgroup rw,cpu,memory", "cgroup2 none rw"
	for name, c := range map[string]struct {
		memberships, mounts string
		want                Group
	}{
		"version 2":            {"0::/a/b:c\n", mount("/", "", v2), Group{"/a/b:c", dir + "/a/b:c", false, dir}},
		"both versions":        {"4:cpu,memory:/a\n0::/\n", mount("/", "/a", v2) + mount("/", "", v1), Group{"/a", dir + "/a", true, dir}},
		"other controller":     {"4:pids:/a\n0::/\n", mount("/", "/a", "cgroup cgroup rw,pids") + mount("/", "", v2), Group{"/", dir, false, dir}},
		"container":            {"4:memory:/docker/1\n", mount("/docker/1", "", v1), Group{"/docker/1", dir, true, dir}},
		"widest of two mounts": {"0::/a\n", mount("/a", "/a", v2) + mount("/", "", v2) + mount("/a", "/a", v2), Group{"/a", dir + "/a", false, dir}},
		"covered mount":        {"0::/p/q\n", mount("/", "", v2) + mount("/p/q", "", v2), Group{"/p/q", dir, false, dir}},
		"similar name":         {"0::/pa\n", mount("/p", "", v2), Group{Path: "/pa"}},
		"other namespace":      {"0::/../x\n", mount("/", "", v2), Group{Path: "/../x"}},
		"not mounted":          {"0::/a\n", "", Group{Path: "/a"}},
		"no cgroups":           {"", mount("/", "", v2), Group{}},
	} {
		if got := locate(c.memberships, c.mounts, Memory); got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, got, c.want)
		}
	}
}

func wantLimits(t *testing.T, read func() (Limits, error), want ...Limit) Limits {
	t.Helper()
	got, err := read()
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v and %v, want %v", got, err, want)
	}
	return got
}

func TestLimitsOfVersion2(t *testing.T) {
	dir, _ := tree(t, map[string]string{
		"a/memory.max": "1000", "a/memory.high": "max", "a/memory.current": "990",
		"a/memory.stat":  "file 500\nshmem 450\nactive_file 20\ninactive_file 30\nslab_reclaimable 40",
		"a/b/memory.max": "max", "a/b/memory.high": "500", "a/b/memory.current": "100",
		"a/hugetlb.2MB.max": "max", "a/hugetlb.2MB.rsvd.max": "8", "a/hugetlb.2MB.rsvd.current": "2",
		"a/b/hugetlb.2MB.max": "0", "a/b/hugetlb.2MB.current": "0",
	})
	g := Group{"/a/b/c", dir + "/a/b/c", false, dir}
	own, shared := Limit{"/a/b", "memory.high", 500, 100}, Limit{"/a", "memory.max", 1000, 900}
	limits := wantLimits(t, g.MemoryLimits, own, shared)
	lowest, _ := limits.Lowest()
	if tightest, _ := limits.Tightest(); lowest != own || tightest != shared {
		t.Errorf("the lowest is %v, and the tightest %v", lowest, tightest)
	}
	wantLimits(t, g.HugePageLimits, Limit{"/a/b", "hugetlb.2MB.max", 0, 0}, Limit{"/a", "hugetlb.2MB.rsvd.max", 8, 2})
	wantLimits(t, Group{}.MemoryLimits)
}

func TestLimitsOfVersion1(t *testing.T) {
	const none = "9223372036854771712"
	dir, _ := tree(t, map[string]string{
		"memory.limit_in_bytes": none, "memory.memsw.limit_in_bytes": none, "memory.usage_in_bytes": "700",
		"memory.stat":                "active_file 1\nhierarchical_memory_limit 1000\ntotal_active_file 20\ntotal_inactive_file 30",
		"memory.kmem.usage_in_bytes": "50", "hugetlb.2MB.limit_in_bytes": "4", "hugetlb.2MB.usage_in_bytes": "2",
		"a/memory.limit_in_bytes": "500", "a/memory.usage_in_bytes": "100",
		"a/memory.memsw.limit_in_bytes": "600", "a/memory.memsw.usage_in_bytes": "400",
	})
	g := Group{"/pod/1/a", dir + "/a", true, dir}
	wantLimits(t, g.MemoryLimits, Limit{"/pod/1/a", "memory.limit_in_bytes", 500, 100},
		Limit{"/pod/1/a", "memory.memsw.limit_in_bytes", 600, 400}, Limit{"/pod/1", "hierarchical_memory_limit", 1000, 600})
	wantLimits(t, g.HugePageLimits, Limit{"/pod/1", "hugetlb.2MB.limit_in_bytes", 4, 2})
}

func TestLaggingAncestorHasTheCachesOfItsDescendant(t *testing.T) {
	dir, _ := tree(t, map[string]string{
		"memory.max": "1000", "memory.current": "900", "memory.stat": "inactive_file 0", "a/memory.stat": "inactive_file 800",
	})
	wantLimits(t, Group{"/a", dir + "/a", false, dir}.MemoryLimits, Limit{"/", "memory.max", 1000, 100})
}
