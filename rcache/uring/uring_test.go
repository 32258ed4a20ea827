package uring_test

import (
	"errors"
	"io/fs"
	"os"
	"testing"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/rcache/internal/ring"
	"github.com/pinpool/pinpool/rcache/uring"
)

func open(t testing.TB, cfg uring.Config) (*ring.Ring, *uring.Registrar) {
	r, err := ring.New()
	testenv.Need(t, testenv.Uring, err)
	t.Cleanup(func() { _ = r.Close() })
	reg, err := uring.New(r.FD(), cfg)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = reg.Close() })
	return r, reg
}

func TestFullTableEvicts(t *testing.T) {
	r, reg := open(t, uring.Config{MaxBuffers: 2})
	c, err := rcache.New(reg, rcache.Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	acquire := func(value byte) (rcache.Handle[uring.Index], error) {
		b := make([]byte, 64<<10)[:1]
		b[0] = value
		h, err := c.Acquire(b, access.ReadOnly)
		if err == nil {
			if got, err := r.Peek(uint16(h.Key()), rcache.RangeOf(b).Addr); got != value || err != nil {
				t.Errorf("the ring sees %d, %v; want %d", got, err, value)
			}
		}
		return h, err
	}
	first, err1 := acquire(1)
	second, err2 := acquire(2)
	defer second.Release()
	if _, err := acquire(3); err1 != nil || err2 != nil || !errors.Is(err, rcache.ErrExhausted) {
		t.Fatalf("three buffers in two slots: %v, %v, %v", err1, err2, err)
	}
	first.Release()
	third, err := acquire(3)
	if err != nil {
		t.Fatal(err)
	}
	third.Release()
}

func TestDeregisterEmptiesTheSlot(t *testing.T) {
	r, reg := open(t, uring.Config{})
	bytes := rcache.RangeOf(make([]byte, 100))
	i, err := reg.Register(rcache.Region{Range: bytes}, access.ReadWrite)
	if err := errors.Join(err, reg.Deregister(i)); err != nil {
		t.Fatal(err)
	}
	if _, err := r.Peek(uint16(i), bytes.Addr); err == nil {
		t.Error("the slot still works")
	}
	if reg.Deregister(i) == nil || reg.Deregister(60000) == nil {
		t.Error("deregistered a slot that is not in use")
	}
}

func TestMisuse(t *testing.T) {
	r, reg := open(t, uring.Config{})
	for name, fd := range map[string]int{"closed": -1, "no ring": int(os.Stdin.Fd()), "has a table": r.FD()} {
		if _, err := uring.New(fd, uring.Config{}); err == nil {
			t.Errorf("New took a descriptor that is %s", name)
		}
	}
	region := rcache.Region{Range: rcache.Range{Addr: 4096, Len: 1}, Device: 1}
	if _, err := reg.Register(region, 0); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("device memory: %v", err)
	}
	if err := errors.Join(reg.Close(), reg.Close()); err != nil {
		t.Error(err)
	}
	if _, err := reg.Register(rcache.Region{}, 0); !errors.Is(err, uring.ErrClosed) || !errors.Is(reg.Deregister(0), fs.ErrClosed) {
		t.Errorf("after Close: %v", err)
	}
	if _, err := uring.New(r.FD(), uring.Config{MaxBuffers: 1 << 15}); err == nil {
		t.Error("New took too many buffers")
	}
	again, err := uring.New(r.FD(), uring.Config{})
	if err != nil {
		t.Fatalf("Close left the table: %v", err)
	}
	_ = again.Close()
}
