// Package cgrouptest runs tests in cgroups of their own.
package cgrouptest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/cgroup"
	"github.com/pinpool/pinpool/internal/testenv"
)

const (
	// Facility is the right to make cgroups, by the name that $PINPOOL_REQUIRE takes.
	Facility testenv.Facility = "cgroup"
	// Prefix begins the name of each cgroup that has a test's limit.
	Prefix = "pinpool-test-"

	dirVariable = "PINPOOL_TEST_CGROUP"
)

// Rerun is like testenv.Rerun, for a process under a limit of c, which is cgroup.Memory or cgroup.HugeTLB.
// The limit is set on the parent of the process's cgroup.
func Rerun(t *testing.T, c cgroup.Controller, limit int64) bool {
	t.Helper()
	if dir := os.Getenv(dirVariable); dir != "" {
		check(t, write(dir, "cgroup.procs", strconv.Itoa(os.Getpid())))
		return false
	}
	t.Setenv(dirVariable, New(t, c, limit))
	return testenv.Rerun(t, testenv.Confinement{})
}

// New makes a cgroup with a limit below this process's own, and returns the directory of an empty child of it.
// Both are removed when the test ends. It skips the test where it cannot.
func New(t *testing.T, c cgroup.Controller, limit int64) (dir string) {
	t.Helper()
	own := ownGroup(t, c)
	parent, err := os.MkdirTemp(own.Dir, Prefix)
	testenv.Need(t, Facility, err)
	t.Cleanup(func() { check(t, os.Remove(parent)) })

	setting := map[cgroup.Controller]string{cgroup.Memory: "memory.", cgroup.HugeTLB: "hugetlb.2MB."}[c]
	if own.V1 {
		setting += "limit_in_bytes"
	} else {
		setting += "max"
	}
	testenv.Need(t, Facility, write(parent, setting, fmt.Sprint(limit)))
	dir = filepath.Join(parent, "job")
	check(t, os.Mkdir(dir, 0o755))
	t.Cleanup(func() { check(t, os.Remove(dir)) })
	return dir
}

// ownGroup mounts version 2 in the guest, which starts without cgroups. Other machines are taken as they are.
func ownGroup(t *testing.T, c cgroup.Controller) cgroup.Group {
	t.Helper()
	g, err := cgroup.Find(cgroup.Self, c)
	check(t, err)
	if g.Dir != "" {
		return g
	}
	if !testenv.Required("guest") {
		testenv.Need(t, Facility, errors.New("no cgroups are mounted"))
	}
	g.Dir = t.TempDir()
	check(t, unix.Mount("cgroups", g.Dir, "cgroup2", 0, ""))
	t.Cleanup(func() { check(t, unix.Unmount(g.Dir, unix.MNT_DETACH)) })
	check(t, write(g.Dir, "cgroup.subtree_control", "+"+string(c)))
	return g
}

func write(dir, file, text string) error {
	return os.WriteFile(filepath.Join(dir, file), []byte(text), 0)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
