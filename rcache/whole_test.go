package rcache_test

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/rcache/rcachetest"
)

var whole = rcache.Config{WholeDeclared: true}

func (f fixture[K]) rangeFor(b []byte, flags access.Flags) rcache.Range {
	h := f.hold(b, flags)
	defer h.Release()
	return h.Range()
}

func TestBlocksOfAPoolBufferRegisterOnce(t *testing.T) {
	const blocks = 8192
	pool, err := mpool.New(mpool.Config{})
	check(t, err)
	defer pool.Close()
	buf, err := pool.Alloc(blocks * page)
	check(t, err)
	defer buf.Free()
	c, fake := newFake(t, rcachetest.Config{}, whole)
	for i := range blocks {
		c.use(pages(buf.Bytes(), i, i+1), access.ReadOnly)
	}
	equal(t, "registrations", fake.Registrations(), 1)
	equal(t, "rights", fake.Live()[0].Flags, access.ReadOnly)
}

func TestWholeDeclaredKeepsTheRulesOnRights(t *testing.T) {
	c, _ := newFake(t, rcachetest.Config{}, whole)
	b := mapAnon(t, 8)
	check(t, unix.Mprotect(pages(b, 0, 2), ro))
	declare(t, pages(b, 1, 7))
	block := pages(b, 4, 5)
	equal(t, "for reading", c.rangeFor(block, access.ReadOnly), rcache.RangeOf(pages(b, 1, 7)))
	equal(t, "for writing", c.rangeFor(block, access.ReadWrite), rcache.RangeOf(pages(b, 2, 7)))
	equal(t, "for a peer", c.rangeFor(block[1:9], access.RemoteRead), rcache.RangeOf(block[1:9]))
	equal(t, "outside the declaration", c.rangeFor(pages(b, 7, 8), access.ReadOnly), rcache.RangeOf(pages(b, 7, 8)))
}

func TestWholeDeclaredWithinLimits(t *testing.T) {
	b := mapDeclared(t, 10)
	block := pages(b, 5, 6)
	for name, tc := range map[string]struct {
		device rcachetest.Config
		want   []byte
	}{
		"largest range": {rcachetest.Config{MaxRange: int64(4 * page)}, pages(b, 4, 8)},
		"budget":        {rcachetest.Config{Budget: int64(8 * page)}, block},
		"exhausted":     {rcachetest.Config{MaxBytes: int64(8 * page)}, block},
		"held bytes":    {rcachetest.Config{Budget: int64(10 * page)}, block},
		"held overlap":  {rcachetest.Config{NoOverlap: true}, block},
	} {
		t.Run(name, func(t *testing.T) {
			c, _ := newFake(t, tc.device, whole)
			held := c.hold(pages(b, 0, 1), access.RemoteRead)
			defer held.Release()
			equal(t, "range", c.rangeFor(block, access.ReadOnly), rcache.RangeOf(tc.want))
		})
	}
}
