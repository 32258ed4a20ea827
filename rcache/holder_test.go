package rcache_test

import (
	"bytes"
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache"
)

// A pipe holds on to the pages that vmsplice has put into it, as a network card
// does. Unlike io_uring it takes read-only mappings and disk files too.
type pipe [2]int

func newPipe() (p pipe, err error) {
	err = unix.Pipe2(p[:], unix.O_CLOEXEC|unix.O_NONBLOCK)
	return p, err
}

func (p pipe) close() error { return errors.Join(unix.Close(p[0]), unix.Close(p[1])) }

// pipes is a registrar of up to 16 pages at a time.
type pipes struct{}

func (pipes) MaxRange() int64         { return int64(16 * page) }
func (pipes) Deregister(p pipe) error { return p.close() }

func (pipes) Register(r rcache.Region, _ access.Flags) (pipe, error) {
	p, err := newPipe()
	if err != nil {
		return p, err
	}
	n, err := unix.Vmsplice(p[1], []unix.Iovec{{Base: (*byte)(address(r.Addr)), Len: uint64(r.Len)}}, unix.SPLICE_F_NONBLOCK)
	if err == nil && n != int(r.Len) {
		err = unix.EFAULT
	}
	if err != nil {
		return p, errors.Join(err, p.close())
	}
	return p, nil
}

// peek returns what the pages hold now, and leaves them in the pipe.
func (p pipe) peek(n int) ([]byte, error) {
	scratch, err := newPipe()
	if err != nil {
		return nil, err
	}
	b := make([]byte, n)
	if _, err = unix.Tee(p[0], scratch[1], n, unix.SPLICE_F_NONBLOCK); err == nil {
		_, err = unix.Read(scratch[0], b)
	}
	return b, errors.Join(err, scratch.close())
}

// A holder is a cache in front of pipes.
type holder struct{ fixture[pipe] }

func newHolder(t testing.TB) holder {
	b := mapAnon(t, 1)
	b[0] = 1
	p, err := pipes{}.Register(rcache.Region{Range: rcache.RangeOf(b)}, access.ReadOnly)
	check(t, err)
	b[0] = 2
	got, err := p.peek(1)
	check(t, errors.Join(err, p.close()))
	equal(t, "a byte stored after vmsplice, which has to hold the page itself", got[0], 2)
	return holder{newFixture(t, pipes{}, rcache.Config{MaxEntries: 32})}
}

// compare acquires b, and returns an error unless the registered pages have its bytes.
func (c holder) compare(b []byte) error {
	h, err := c.Acquire(b, access.ReadOnly)
	if err != nil {
		return err
	}
	defer h.Release()
	got, err := h.Key().peek(int(h.Range().Len))
	if err == nil && !bytes.Equal(got[rcache.RangeOf(b).Addr-h.Range().Addr:][:len(b)], b) {
		err = fmt.Errorf("the device sees old pages for %v", rcache.RangeOf(b))
	}
	return err
}

func (c holder) mustSee(b []byte, when string) {
	if err := c.compare(b); err != nil {
		c.t.Helper()
		c.t.Fatalf("%s: %v", when, err)
	}
}
