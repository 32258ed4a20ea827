package verbs

import (
	"bytes"
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/verbstest"
	"github.com/pinpool/pinpool/internal/verbstest/standin"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/transport"
)

// fakeGPU is one allocation, with its backend and its staging.
type fakeGPU struct {
	link.Backend
	link.Staging
	memory          []byte
	peermem         bool // its address is that of memory, and otherwise one that no card can register
	aperture        int64
	exportErr       error
	opened, exports int
	staged          int // bytes
}

func (g *fakeGPU) Span() link.Span {
	region := rcache.Region{Range: rcache.Range{Addr: 1 << 40, Len: uintptr(len(g.memory))}, Device: 1, AllocationID: 1}
	if g.peermem {
		region.Range = rcache.RangeOf(g.memory)
	}
	return link.Span{Backend: g, Region: region}
}

func (g *fakeGPU) Alike(*link.Span, []link.DeviceMemory, []rcache.Range) int { return 0 }

func (g *fakeGPU) OpenToCards(rcache.Region) error { g.opened++; return nil }
func (g *fakeGPU) Aperture(rcache.Device) int64    { return g.aperture }

func (g *fakeGPU) DMABuf(rcache.Region) (int, uint64, error) {
	if g.exports++; g.exportErr != nil {
		return -1, 0, g.exportErr
	}
	fd, err := unix.MemfdCreate("dma-buf", unix.MFD_CLOEXEC)
	return fd, 0, err
}

// Stage takes any buffer for the start of the memory.
func (g *fakeGPU) Stage(b link.Buffer, _ bool) (link.Staging, error) {
	g.staged = b.Len()
	return g, nil
}

func (g *fakeGPU) Begin(link.Span) error            { return nil }
func (g *fakeGPU) Await() error                     { return nil }
func (g *fakeGPU) Poll() (link.Progress, error)     { return link.Finished, nil }
func (g *fakeGPU) Read(offset int) ([]byte, error)  { return g.memory[offset:g.staged], nil }
func (g *fakeGPU) Write(offset int, p []byte) error { copy(g.memory[offset:], p); return nil }
func (g *fakeGPU) End() error                       { return nil }
func (g *fakeGPU) Release()                         {}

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
		wantError(t, sent.Fallback, nil, "nvidia-peermem")
		if sent.Path != transport.PathStaged || !bytes.Equal(src.memory, dst.memory) || src.opened != 1 {
			t.Fatalf("got %+v after %d tries", sent, src.opened)
		}
	}
	host := fill(make([]byte, large), 2)
	_, received := move(t, from, to, transport.Bytes(host), transport.Device(dst))
	wantError(t, received.Fallback, dst.exportErr, "")
	if received.Path != transport.PathStaged || !bytes.Equal(host, dst.memory) {
		t.Errorf("got %+v", received)
	}
}

func TestGPUDirectOnSimulatedCards(t *testing.T) {
	fabric := standin.Rerun(t, card("old"), standin.Card{Name: "new", Profile: standin.MLX5, DMABuf: true})
	if fabric == nil {
		return
	}
	const size = 1 << 20
	send := func(cfg Config, src *fakeGPU, want transport.Path) {
		t.Helper()
		src.memory, src.peermem = fill(verbstest.Anonymous(t, size), 1), true
		from, to := pair(t, cfg, on("new"))
		for range 3 {
			got := make([]byte, size)
			if sent, _ := move(t, from, to, transport.Device(src), transport.Bytes(got)); sent.Path != want || !bytes.Equal(got, src.memory) {
				t.Fatalf("got %+v, want the path %v", sent, want)
			}
		}
	}
	for name, c := range map[string]struct {
		device string
		gpu    *fakeGPU
	}{
		"a dma-buf":                      {"new", &fakeGPU{aperture: 2 * size}},
		"peermem, for the card's sake":   {"old", new(fakeGPU)},
		"peermem, for the driver's sake": {"new", &fakeGPU{exportErr: errors.ErrUnsupported}},
	} {
		if send(on(c.device), c.gpu, transport.PathRDMARead); c.gpu.opened != 1 || c.gpu.exports != 1 {
			t.Errorf("%s: it was opened %d times and exported %d times", name, c.gpu.opened, c.gpu.exports)
		}
	}
	send(on("new"), &fakeGPU{aperture: size}, transport.PathStaged)

	once := new(fakeGPU)
	if send(onDevice(t, rdma.Config{Cache: rcache.Config{NoRemoteReuse: true}}), once, transport.PathRDMARead); once.opened != 3 {
		t.Errorf("under NoRemoteReuse, three messages take %d keys", once.opened)
	}
}

func TestGPUListsAndWindowsOnSimulatedCards(t *testing.T) {
	if standin.Rerun(t, card("old")) == nil {
		return
	}
	const count, size = 100, 4 << 10
	newGPU := func(seed int) *fakeGPU {
		return &fakeGPU{memory: fill(verbstest.Anonymous(t, 2*count*size), seed), peermem: true}
	}
	// Every other block, from the last to the first.
	list := func(g *fakeGPU) (b transport.Buf, extents []transport.Extent, content []byte) {
		var parts []transport.Buf
		for offset := 2 * (count - 1) * size; offset >= 0; offset -= 2 * size {
			parts, extents = append(parts, transport.Device(g).Slice(offset, size)), append(extents, transport.Extent{Offset: offset, Len: size})
			content = append(content, g.memory[offset:][:size]...)
		}
		return transport.List(parts), extents, content
	}
	from, to := pair(t, on("old"), on("old"))
	src, dst, reader := newGPU(1), newGPU(2), newGPU(3)
	out, extents, want := list(src)
	in, _, _ := list(dst)
	sent, _ := move(t, from, to, out, in)
	if _, _, got := list(dst); sent.Path != transport.PathRDMARead || !bytes.Equal(got, want) || src.opened != 1 || dst.opened != 1 {
		t.Errorf("got %+v, with %d and %d registrations", sent, src.opened, dst.opened)
	}

	if sent, _ = move(t, from, to, transport.Strided(transport.Device(src), count, 8, size), transport.Device(dst)); sent.Path != transport.PathStaged {
		t.Errorf("short pieces give %+v", sent)
	}

	window, err := from.Expose(transport.Device(src), access.RemoteRead)
	if err != nil {
		t.Fatal(err)
	}
	defer window.Revoke()
	in, _, _ = list(reader)
	read, err := to.StartRead(window.ID(), extents, in)
	if err != nil {
		t.Fatal(err)
	}
	defer read.Free()
	status, err := read.Wait(t.Context())
	if _, _, got := list(reader); err != nil || status.Path != transport.PathRDMARead || !bytes.Equal(got, want) {
		t.Errorf("the read gives %+v, %v", status, err)
	}
}
