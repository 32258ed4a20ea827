package engine_test

import (
	"errors"
	"sync/atomic"
	"testing"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// stagedMemory is device memory, its backend and its staging in one.
type stagedMemory struct {
	link.Backend
	link.Staging
	pinned, streamBusy atomic.Bool
}

func (m *stagedMemory) Span() link.Span {
	return link.Span{Backend: m, Region: rcache.Region{Range: rcache.Range{Len: 10}}}
}

func (m *stagedMemory) Poll() (link.Progress, error) {
	if m.streamBusy.Load() {
		return link.Unsignalled, nil
	}
	return link.Finished, nil
}

func (m *stagedMemory) Stage(link.Buffer, bool) (link.Staging, error) { return m, nil }
func (m *stagedMemory) Begin(link.Span) error                         { return nil }
func (m *stagedMemory) WakeAtEnd(func()) bool                         { return false }
func (m *stagedMemory) Write(int, []byte) error                       { return nil }
func (m *stagedMemory) Release()                                      {}

func (m *stagedMemory) Read(offset int) ([]byte, error) {
	m.pinned.Store(true)
	return make([]byte, 10-offset), nil
}

func (m *stagedMemory) End() error {
	m.pinned.Store(false)
	return nil
}

func TestUnansweredStagedSendHoldsNoPinnedMemory(t *testing.T) {
	r := newRig(t, transport.Config{})
	var memory stagedMemory
	send, err := r.conn.StartSend(1, transport.Device(&memory))
	r.Must(err)
	r.link.feed(tt.Frame(tt.FramePull, 0, uint64(transport.PathStaged)))
	r.sends(tt.FrameOffer, tt.FrameData)
	if _, done, _ := send.Test(); done || memory.pinned.Load() {
		t.Errorf("done %t, pinned %t; want a send that waits for its answer without pinned memory", done, memory.pinned.Load())
	}
}

func TestWaitingStreamHoldsUpOnlyItsTag(t *testing.T) {
	r := newRig(t, transport.Config{})
	var memory stagedMemory
	memory.streamBusy.Store(true)
	_, err := r.conn.StartSend(1, transport.Device(&memory))
	r.Must(err)
	behind := r.StartSend(r.conn, 1, nil)
	recv, err := r.conn.StartRecv(1, transport.Device(&memory))
	r.Must(err)
	r.link.feed(tt.Frame(tt.FrameEager, 0, 1, 7))

	r.othersGoOn()
	r.isActive(behind, recv)
	memory.streamBusy.Store(false)
	r.sends(tt.FrameOffer, tt.FrameEager)
	r.Wait(recv)
}

// offerFrom is an offer with flags, of which 1 means device memory.
func offerFrom(flags byte, path transport.Path) link.Frame {
	offer := tt.Offer(0, large, path)
	offer.Payload[10] = flags
	return offer
}

// A network card reads both kinds of memory by one path, so that does not tell what frames would be called.
func TestFailedReadOfDeviceMemoryIsStaged(t *testing.T) {
	r := newRig(t, transport.Config{Forbid: transport.PathStaged})
	r.link.change(func() { r.link.fetchErr = errors.ErrUnsupported })
	r.link.feed(offerFrom(1, transport.PathRDMARead))
	r.Is("Recv", tt.Expect(r.Ctx, r.conn, 1, large, 1), transport.ErrForbidden)
}
