package verbs

import (
	"bytes"
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/transport"
)

// fakeGPU is one allocation, with its backend and its staging.
type fakeGPU struct {
	link.Backend
	memory    []byte
	exportErr error
	exports   int
}

func (g *fakeGPU) Span() link.Span {
	region := rcache.Region{Range: rcache.Range{Addr: 1 << 40, Len: uintptr(len(g.memory))}, Device: 1, AllocationID: 1}
	return link.Span{Backend: g, Region: region}
}

func (g *fakeGPU) DMABuf(rcache.Region) (int, uint64, error) {
	if g.exports++; g.exportErr != nil {
		return -1, 0, g.exportErr
	}
	fd, err := unix.MemfdCreate("dma-buf", unix.MFD_CLOEXEC)
	return fd, 0, err
}

func (g *fakeGPU) Stage(link.Span) (link.Staging, error) { return g, nil }
func (g *fakeGPU) Begin() error                          { return nil }
func (g *fakeGPU) Ready() (bool, error)                  { return true, nil }
func (g *fakeGPU) Read(offset int) ([]byte, error)       { return g.memory[offset:], nil }
func (g *fakeGPU) Write(offset int, p []byte) error      { copy(g.memory[offset:], p); return nil }
func (g *fakeGPU) End() error                            { return nil }
func (g *fakeGPU) Release()                              {}

// Soft-RoCE cannot register a dma-buf, so only the refusals can be shown.
func TestGPUMemoryIsStagedWithoutDMABuf(t *testing.T) {
	needGuest(t)
	from, to := pair(t, Config{}, Config{})
	src := &fakeGPU{memory: fill(make([]byte, large), 1)}
	dst := &fakeGPU{memory: make([]byte, large), exportErr: errors.New("not this allocation")}
	for range 3 {
		clear(dst.memory)
		sent, _ := move(t, from, to, transport.Device(src), transport.Device(dst))
		wantError(t, sent.Fallback, nil, "cannot register a dma-buf")
		if sent.Path != transport.PathStaged || !bytes.Equal(src.memory, dst.memory) || src.exports != 1 {
			t.Fatalf("got %+v after %d exports", sent, src.exports)
		}
	}
	host := fill(make([]byte, large), 2)
	_, received := move(t, from, to, transport.Bytes(host), transport.Device(dst))
	wantError(t, received.Fallback, dst.exportErr, "")
	if received.Path != transport.PathStaged || !bytes.Equal(host, dst.memory) {
		t.Errorf("got %+v", received)
	}
}
