package cgroup_test

import (
	"path"
	"strings"
	"testing"

	"github.com/pinpool/pinpool/internal/cgroup"
	"github.com/pinpool/pinpool/internal/cgroup/cgrouptest"
)

func TestLimitsOfTheKernel(t *testing.T) {
	const limit = 64 << 20
	for _, c := range []cgroup.Controller{cgroup.Memory, cgroup.HugeTLB} {
		t.Run(string(c), func(t *testing.T) {
			if cgrouptest.Rerun(t, c, limit) {
				return
			}
			limits, err := cgroup.Read(cgroup.Self, c)
			if l, _ := limits.Lowest(); err != nil || l.Max != limit || !strings.HasPrefix(path.Base(l.Cgroup), cgrouptest.Prefix) {
				t.Errorf("got %v and %v", limits, err)
			}
			if c == cgroup.Memory && (cgroup.Cap(1<<40) != limit || cgroup.Cap(1) != 1) {
				t.Errorf("Cap gives %d and %d", cgroup.Cap(1<<40), cgroup.Cap(1))
			}
		})
	}
}
