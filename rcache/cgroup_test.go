package rcache_test

import (
	"testing"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/cgroup"
	"github.com/pinpool/pinpool/internal/cgroup/cgrouptest"
	"github.com/pinpool/pinpool/rcache"
)

func TestDefaultLimitFollowsTheCgroup(t *testing.T) {
	const limit = 512 << 20
	if cgrouptest.Rerun(t, cgroup.Memory, limit) {
		return
	}
	c, _ := newDefault(t)
	err := c.fails(mapAnon(t, limit/page), access.ReadOnly)
	equal(t, "the limit", as[*rcache.LimitError](t, err).Max, limit/2)
}
