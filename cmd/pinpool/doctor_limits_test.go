package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/internal/cgroup"
	"github.com/pinpool/pinpool/internal/cgroup/cgrouptest"
)

// In these tests the limit is set on the parent of the process's cgroup.
func TestDoctorUnderAMemoryLimit(t *testing.T) {
	if !cgrouptest.Rerun(t, cgroup.Memory, 768<<20) {
		diagnose(t, pinpool.Command(t, unconfined, "doctor", "--fail-on=never")).
			mentions(t, 0, "WARNING: A cgroup limits memory", cgrouptest.Prefix, "is 768 MiB", "ErrExhausted")
	}
}

func TestDoctorFindsCgroupLimitOnHugePages(t *testing.T) {
	if cgrouptest.Rerun(t, cgroup.HugeTLB, 0) {
		return
	}
	findings := examine(t, unconfined).Findings
	wantFinding(t, findings, "cgroup-hugetlb", report.Note, cgrouptest.Prefix)
	limit, _ := findByID(findings, "cgroup-hugetlb")
	if f, _ := findByID(findings, "huge-pages"); f.Remedy != limit.Remedy {
		t.Errorf("reserving pages would not help: %+v", f)
	}
}

func TestDoctorComparesMemoryLimits(t *testing.T) {
	dir := cgrouptest.New(t, cgroup.Memory, 768<<20)
	pid := startSubject(t, idler.Command(t, unconfined))
	if err := os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(pid), 0); err != nil {
		t.Fatal(err)
	}
	diagnose(t, pinpool.Command(t, unconfined, "doctor", "--pid", pid)).mentions(t, 0, "there: 768 MiB", "WARNING: A cgroup limits memory")
}
