// Package testenv helps tests deal with their surroundings: facilities that a
// machine may lack, child processes, and confinement like a container's.
package testenv

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
)

// A Facility is something that a test needs and a machine may lack.
type Facility string

// The facilities, by the names that $PINPOOL_REQUIRE takes.
const (
	Verbs       Facility = "verbs"
	NUMA        Facility = "numa" // two or more nodes
	CUDA        Facility = "cuda"
	Uring       Facility = "uring"
	Userfaultfd Facility = "userfaultfd"
	HugePages   Facility = "hugepages"
	CrossMemory Facility = "crossmemory" // process_vm_readv
	Namespaces  Facility = "namespaces"
	Memlock     Facility = "memlock" // a limit large enough for the test
	Root        Facility = "root"
	MPI         Facility = "mpi"
	Filesystems Facility = "filesystems" // mounts, loop devices, and mkfs for ext4, XFS and Btrfs
)

// Need returns if err is nil. Otherwise it skips the test, or fails it if the
// facility is [Required].
func Need(t testing.TB, f Facility, err error) {
	t.Helper()
	switch {
	case err == nil:
	case Required(f):
		t.Fatalf("PINPOOL_REQUIRE names %s, but: %v", f, err)
	default:
		t.Skipf("needs %s: %v", f, err)
	}
}

// Required reports whether the comma-separated list in $PINPOOL_REQUIRE names f.
func Required(f Facility) bool {
	for name := range strings.SplitSeq(os.Getenv("PINPOOL_REQUIRE"), ",") {
		if Facility(strings.TrimSpace(name)) == f {
			return true
		}
	}
	return false
}

// NeedRoot is [Need] for a test that must run as root.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Need(t, Root, os.ErrPermission)
	}
}

// NeedMounts is [Need] for a test that runs with [Confinement.OwnMounts].
func NeedMounts(t testing.TB) {
	t.Helper()
	cmd := exec.Command("true")
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	Need(t, Filesystems, cmd.Run())
}
