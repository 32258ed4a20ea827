package shm

import (
	"errors"
	"testing"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// The kernel refuses a packet that is too large, as it would any when it has no memory.
func TestPacketThatCannotBeSentEndsTheSocket(t *testing.T) {
	ends := socketPair(t)
	if err := errors.Join(ends[0].SetWriteBuffer(4096), ends[1].SetDeadline(time.Now().Add(tt.Patience))); err != nil {
		t.Fatal(err)
	}
	newSocket(ends[0], "").post(make([]byte, 1<<20))
	if _, err := newSocket(ends[1], "").await(); !errors.Is(err, link.ErrPeerLost) {
		t.Errorf("the peer gets %v", err)
	}
}
