package ipc

import (
	"bytes"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/link"
)

// These tests play the peer's lane. Package mpool/cuda tests whole connections, on a GPU too.

const size = 1000

var ours, theirs = link.AllocationID{Process: 1, Serial: 1}, link.AllocationID{Process: 2, Serial: 1}

// driver is a backend with one allocation, and its copier.
type driver struct {
	link.Backend
	free    func(link.AllocationID)
	freed   func(link.AllocationID) bool
	closeIt func()
	copies  int
	closed  bool
}

func (d *driver) Export(link.Span) (link.Handle, error) {
	return link.Handle{Allocation: ours, Len: size}, nil
}

func (d *driver) Owns(id link.AllocationID) bool  { return id.Process == ours.Process }
func (d *driver) Forget(link.AllocationID) func() { return d.closeIt }
func (d *driver) Close()                          { d.closed = true }

func (d *driver) OnFree(f func(link.AllocationID)) func() {
	d.free = f
	return func() { d.free = nil }
}

func (d *driver) NewCopier(_ link.Span, freed func(link.AllocationID) bool) (link.Copier, error) {
	d.freed = freed
	return d, nil
}

func (d *driver) Start(link.Span, link.Handle, link.Copy) (link.Transfer, error) {
	d.copies++
	return nil, nil
}

func newLane() (*Lane, *driver, chan []byte) {
	notices := make(chan []byte, 16)
	return &Lane{Notify: func(n []byte) { notices <- n }}, new(driver), notices
}

func bind(t *testing.T, l *Lane, d *driver) link.Binding {
	t.Helper()
	b, err := l.Bind(link.Span{Backend: d}, access.RemoteRead)
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func notify(t *testing.T, l *Lane, kind byte, id link.AllocationID) {
	t.Helper()
	if err := l.Notice(noticeOf(kind, id)); err != nil {
		t.Fatal(err)
	}
}

func TestHandleLayout(t *testing.T) {
	h := link.Handle{IPC: [64]byte{1}, Device: [16]byte{2}, Allocation: link.AllocationID{Process: 3, Serial: 4}, Offset: 5, Len: 6}
	want := [112]byte{0: 1, 64: 2, 80: 3, 88: 4, 96: 5, 104: 6}
	if got := bytesOf(&h); !bytes.Equal(got, want[:]) {
		t.Errorf("it is sent as %x", got)
	}
	parse := func() {
		if got, err := parseHandle(link.Offer{Len: h.Len, Descriptor: want[:]}); got != h || err != nil {
			t.Errorf("it is read as %+v, %v", got, err)
		}
	}
	if n := testing.AllocsPerRun(10, parse); n != 0 {
		t.Errorf("reading it allocates %v times", n)
	}
}

func TestLyingPeer(t *testing.T) {
	l, d, _ := newLane()
	b := bind(t, l, d)
	for name, descriptor := range map[string][]byte{
		"no handle":            nil,
		"shorter than message": bytesOf(&link.Handle{Allocation: theirs, Len: size - 1}),
		"our own memory":       bytesOf(&link.Handle{Allocation: ours, Len: size}),
	} {
		for _, write := range []bool{false, true} {
			c := link.Copy{End: size, Write: write, Remote: link.Offer{Len: size, Path: link.DeviceIPC, Descriptor: descriptor}}
			if _, _, err := b.Start(c); !errors.Is(err, link.ErrProtocol) || d.copies != 0 {
				t.Errorf("%s: got %v and %d copies", name, err, d.copies)
			}
		}
	}
	for _, notice := range [][]byte{nil, {noticeFreeing}, noticeOf(9, theirs)} {
		if err := l.Notice(notice); !errors.Is(err, link.ErrProtocol) {
			t.Errorf("the notice %x gives %v", notice, err)
		}
	}
}

func TestAnswerFollowsTheClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, d, notices := newLane()
		bind(t, l, d)
		kernel := make(chan struct{})
		d.closeIt = func() { <-kernel }
		notify(t, l, noticeFreeing, theirs)
		if synctest.Wait(); len(notices) != 0 {
			t.Error("the answer came before the mapping was closed")
		}
		close(kernel)
		if got := <-notices; !bytes.Equal(got, noticeOf(noticeClosed, theirs)) {
			t.Errorf("the answer is %x", got)
		}
	})
}

func TestNoticeOvertakesTheFirstOffer(t *testing.T) {
	l, d, notices := newLane()
	notify(t, l, noticeFreeing, theirs)
	if bind(t, l, d); len(notices) != 1 || !d.freed(theirs) || d.freed(ours) {
		t.Error("a lane without a GPU has not answered the notice, or has forgotten it")
	}
}

func TestFreeWaitsForThePeer(t *testing.T) {
	for name, c := range map[string]struct {
		peer func(*testing.T, *Lane)
		took time.Duration
	}{
		"that answers":  {func(t *testing.T, l *Lane) { notify(t, l, noticeClosed, ours) }, time.Millisecond},
		"that has gone": {func(_ *testing.T, l *Lane) { l.Stop() }, time.Millisecond},
		"that is slow":  {func(*testing.T, *Lane) {}, freePatience},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l, d, notices := newLane()
				bind(t, l, d)
				began := time.Now()
				time.AfterFunc(time.Millisecond, func() { c.peer(t, l) })
				if d.free(ours); time.Since(began) != c.took || len(notices) != 1 {
					t.Errorf("the free took %v and sent %d notices", time.Since(began), len(notices))
				}
			})
		})
	}
}

func TestBindAfterStopKeepsNothing(t *testing.T) {
	l, d, _ := newLane()
	l.Stop()
	if _, err := l.Bind(link.Span{Backend: d}, access.RemoteRead); err == nil || !d.closed || d.free != nil {
		t.Errorf("got %v, and the driver is left as %+v", err, d)
	}
}
