package mpool_test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/cgroup"
	"github.com/pinpool/pinpool/internal/cgroup/cgrouptest"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool"
)

const (
	mib         = 1 << 20
	memoryLimit = 64 * mib
)

func wantCgroupError(t *testing.T, err error) {
	t.Helper()
	t.Log(err)
	if !errors.Is(err, mpool.ErrExhausted) || !strings.Contains(err.Error(), cgrouptest.Prefix) ||
		!strings.Contains(err.Error(), fmt.Sprint(memoryLimit)) {
		t.Errorf("got %v, want ErrExhausted with the cgroup and its limit", err)
	}
}

// exhaust allocates until it fails.
func exhaust(t *testing.T, p *mpool.Pool) error {
	for {
		b, err := p.Alloc(mib)
		if err != nil {
			return err
		}
		t.Cleanup(b.Free)
	}
}

func TestCgroupRefusesLargeBuffer(t *testing.T) {
	if cgrouptest.Rerun(t, cgroup.Memory, memoryLimit) {
		return
	}
	for _, cfg := range []mpool.Config{{}, {MaxBytes: 1 << 30}} {
		p := newPool(t, cfg)
		alloc(t, p, 16*mib)
		_, err := p.Alloc(128 * mib)
		wantCgroupError(t, err)
		_, err = p.AllocWait(t.Context(), 128*mib)
		wantCgroupError(t, err)
	}
	if limit := newPool(t, mpool.Config{}).Stats().MaxBytes; limit >= memoryLimit || limit < memoryLimit*3/4 {
		t.Errorf("the default MaxBytes is %d", limit)
	}
}

func TestCgroupIsSharedByManyPools(t *testing.T) {
	if cgrouptest.Rerun(t, cgroup.Memory, memoryLimit) {
		return
	}
	var pools []*mpool.Pool
	var wg sync.WaitGroup
	for range 8 {
		p := newPool(t, mpool.Config{ChunkSize: 32 * mib}) // each would fit, were it alone
		pools = append(pools, p)
		wg.Go(func() { wantCgroupError(t, exhaust(t, p)) })
	}
	wg.Wait()
	wantCgroupError(t, exhaust(t, pools[0])) // what the others tried in vain is free again
	var reserved int64
	for _, p := range pools {
		reserved += p.Stats().ReservedBytes
	}
	if reserved < memoryLimit/2 {
		t.Errorf("the pools got only %d bytes", reserved)
	}
}

func TestCgroupsPageCacheMakesRoom(t *testing.T) {
	file, err := os.CreateTemp(cmp.Or(os.Getenv("GUEST_DISK"), t.TempDir()), "")
	check(t, err)
	defer file.Close()
	check(t, os.Remove(file.Name()))
	var fs unix.Statfs_t
	if check(t, unix.Fstatfs(int(file.Fd()), &fs)); fs.Type == unix.TMPFS_MAGIC {
		testenv.Need(t, cgrouptest.Facility, errors.New("$TMPDIR is not on a disk"))
	}
	if cgrouptest.Rerun(t, cgroup.Memory, memoryLimit) {
		return
	}
	block := make([]byte, mib)
	for range 48 {
		_, err := file.Write(block)
		check(t, err)
	}
	check(t, file.Sync())
	alloc(t, newPool(t, mpool.Config{}), 32*mib)
}

func TestCgroupWithoutHugePages(t *testing.T) {
	if cgrouptest.Rerun(t, cgroup.HugeTLB, 0) {
		return
	}
	p := newPool(t, mpool.Config{HugePages: true})
	clear(alloc(t, p, mib).Bytes())
	s := p.Stats()
	t.Log(s.Fallback)
	if why := fmt.Sprint(s.Fallback); s.HugePageBytes != 0 || !strings.Contains(why, cgrouptest.Prefix) || strings.Contains(why, "nr_hugepages") {
		t.Errorf("Stats = %+v", s)
	}
}

func TestCgroupWithSomeHugePages(t *testing.T) {
	if cgrouptest.Rerun(t, cgroup.HugeTLB, 4*mib) {
		return
	}
	p := newPool(t, mpool.Config{HugePages: true})
	clear(alloc(t, p, 4*mib).Bytes())
	testenv.Need(t, testenv.HugePages, p.Stats().Fallback)
	clear(alloc(t, p, 4*mib).Bytes())
	if s := p.Stats(); s.HugePageBytes != 4*mib || !strings.Contains(fmt.Sprint(s.Fallback), cgrouptest.Prefix) {
		t.Errorf("Stats = %+v", s)
	}
}
