package shm

import (
	"errors"
	"fmt"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/link"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// untilAnnexed streams messages of mixed sizes to the victim, and checks them, until several laps have gone through the annex.
func (r rogue) untilAnnexed() {
	r.Helper()
	sizes, got := []int{maxPayload, 8, minAnnexed, minAnnexed - 1, 5000}, make([]byte, maxPayload)
	for through, seed := 0, 0; through < 3*annexSize; seed++ {
		for _, size := range sizes {
			r.send(tt.Frame(tt.FrameEager, 0, 1, tt.Pattern(size, seed)...))
			if r.link.out[annexed].bytes != nil {
				through += size
			}
		}
		for _, size := range sizes {
			n, err := r.victim.Recv(r.Ctx, 1, got)
			r.Must(errors.Join(err, tt.Verify(got[:n], size, seed)))
		}
	}
}

// annexPages counts those of the rogue's annex that take memory.
func (r rogue) annexPages() (pages int) {
	present := make([]byte, annexSize/unix.Getpagesize())
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&r.link.annex.memory[0])), annexSize, uintptr(unsafe.Pointer(&present[0]))); errno != 0 {
		r.Fatal(errno)
	}
	for _, page := range present {
		pages += int(page & 1)
	}
	return pages
}

func TestAnnexHasPagesOnlyWhileBusy(t *testing.T) {
	r := newRogue(plain.Fixture(t), Config{})
	for range 2 {
		if r.untilAnnexed(); r.annexPages() == 0 {
			t.Fatal("an annex in use has no pages")
		}
		r.Eventually(func() error {
			if pages := r.annexPages(); pages > 0 {
				return fmt.Errorf("an idle annex keeps %d pages", pages)
			}
			return nil
		})
	}
}

func TestAnnexKeepsUnreadFrames(t *testing.T) {
	own, peer := new(region), new(region)
	peer.consumed.Store(firstCursor.word())
	peer.hasAnnex.Store(1)
	var r ring
	r.init(own, peer, func() {}, nil)
	defer r.unmapAnnexes() //nolint:errcheck // the test is over
	if r.annex.open = r.annex.tryOpen(); !r.annex.open {
		t.Fatal("the annex does not open")
	}
	r.annex.timer.Stop()
	if sent, err := r.Send(link.Header{}, tt.Pattern(maxPayload, 1)); !sent {
		t.Fatal(err)
	}
	for range 3 {
		r.annex.tick()
	}
	if err := tt.Verify(r.annex.memory[:maxPayload], maxPayload, 1); err != nil {
		t.Fatal(err)
	}
	peer.consumed.Store(r.written.word())
	if r.annex.tick(); r.annex.open {
		t.Error("the annex stays open after its frames were read")
	}
}

// The peer has not mapped it yet, and has read the region's last frames without saying so.
func TestAnnexThatWasNeverUsedCloses(t *testing.T) {
	own, peer := new(region), new(region)
	var r ring
	r.init(own, peer, func() {}, func(int) error { return nil })
	defer r.unmapAnnexes() //nolint:errcheck // the test is over
	for r.annex.memory == nil {
		peer.consumed.Store(r.written.word())
		if sent, err := r.Send(link.Header{}, make([]byte, 1000)); !sent {
			t.Fatal(err)
		}
	}
	r.annex.timer.Stop()
	if r.annex.tick(); r.annex.open {
		t.Error("the annex stays open")
	}
}
