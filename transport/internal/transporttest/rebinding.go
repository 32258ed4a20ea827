package transporttest

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/rcache/rcachetest"
	"github.com/pinpool/pinpool/transport"
)

// A persistent request lasts for as long as its buffer stays mapped, whatever
// becomes of its cache entry, and no longer.
var rebindTests = []test{
	{"RebindAfterNeighbourIsUnmapped", eachDirection(rebindAfterNeighbourIsUnmapped)},
	{"RebindAfterDiscardsElsewhere", eachDirection(rebindAfterDiscardsElsewhere)},
	{"RebindAfterBufferIsDiscarded", eachDirection(rebindAfterBufferIsDiscarded)},
	{"RebindAfterStoreIntoDiskFile", eachDirection(rebindAfterStoreIntoDiskFile)},
	{"StaleAfterBufferIsUnmapped", eachDirection(staleAfterBufferIsUnmapped)},
	{"StaleAfterUnmappingAmidDiscards", eachDirection(staleAfterUnmappingAmidDiscards)},
}

// pagedSize is that of a large message of whole pages, whatever their size.
const pagedSize = 256 << 10

// direction is a connection, seen from the end whose buffers are under test.
type direction struct {
	*Fixture
	sending   bool
	own, peer *transport.Conn
}

func eachDirection(run func(direction)) func(*Fixture) {
	with := func(sending bool) func(*Fixture) {
		return func(f *Fixture) {
			own, peer := f.Pair()
			run(direction{f, sending, own, peer})
		}
	}
	return func(f *Fixture) {
		f.Sub("send", with(true))
		f.Sub("receive", with(false))
	}
}

// boundRequest is a persistent request that has moved a message.
type boundRequest struct {
	direction
	handle transport.Request
	buf    []byte
	path   transport.Path
}

// bind makes a request for buf, which holds the pattern 1, and runs it once.
func (d direction) bind(buf []byte) boundRequest {
	d.Helper()
	newRequest := d.own.NewRecv
	if d.sending {
		newRequest = d.own.NewSend
	}
	r := boundRequest{direction: d, handle: d.request(newRequest(1, transport.Bytes(buf))), buf: buf}
	r.path = r.move("the first Start", 1)
	return r
}

// move passes one message. The buffer of a send holds its pattern already.
func (r boundRequest) move(what string, seed int) transport.Path {
	r.Helper()
	r.Is(what, r.handle.Start(), nil)
	if r.sending {
		r.Expect(r.peer, 1, len(r.buf), seed)
		return r.Wait(r.handle).Path
	}
	r.Must(r.peer.Send(r.Ctx, 1, Pattern(len(r.buf), seed)))
	status := r.Wait(r.handle)
	r.Must(Verify(r.buf[:status.Len], len(r.buf), seed))
	return status.Path
}

// outlives checks that the request uses the buffer's present pages after an event, and keeps its path.
func (r boundRequest) outlives(event string, seed int) {
	r.Helper()
	if r.sending {
		Fill(r.buf, seed)
	}
	if path := r.move("Start after "+event, seed); path != r.path {
		r.Errorf("after %s the path is %v, and it was %v", event, path, r.path)
	}
}

func rebindAfterNeighbourIsUnmapped(d direction) {
	// Only the first half is unmapped at the end, since the other's addresses may have a new owner by then.
	start, err := unix.MmapPtr(-1, 0, nil, 2*pagedSize, readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	d.Must(err)
	d.kept = append(d.kept, Buffer{Free: func() { _ = unix.MunmapPtr(start, pagedSize) }})
	both := unsafe.Slice((*byte)(start), 2*pagedSize)

	d.bind(Fill(both, 1)).handle.Free() // leaves one entry for both halves
	r := d.bind(both[:pagedSize])
	d.Must(unix.MunmapPtr(unsafe.Add(start, pagedSize), pagedSize))
	r.outlives("a neighbour was unmapped", 2)
	r.outlives("it was bound again", 3)
}

func rebindAfterDiscardsElsewhere(d direction) {
	both := d.Buffer(Anonymous, 2*pagedSize, 1).Bytes
	r := d.bind(both[:pagedSize])
	d.discardOften(both[pagedSize:])
	r.outlives("many discards elsewhere in the mapping", 2)
	r.outlives("it was bound again", 3)
}

// discardOften makes more events than the 8,192 that wait for a cache.
func (f *Fixture) discardOften(b []byte) {
	if testing.Short() {
		f.Skip("an emulated machine discards so slowly that the cache keeps up")
	}
	for range 20_000 {
		f.Must(unix.Madvise(b[:os.Getpagesize()], unix.MADV_DONTNEED))
	}
}

func rebindAfterBufferIsDiscarded(d direction) {
	r := d.bind(d.Buffer(Anonymous, pagedSize, 1).Bytes)
	d.Must(unix.Madvise(r.buf, unix.MADV_DONTNEED))
	r.outlives("the buffer was discarded", 2)
	d.Must(unix.Madvise(r.buf[pagedSize/2:], unix.MADV_DONTNEED))
	r.outlives("half of it was discarded", 3)
}

func rebindAfterStoreIntoDiskFile(d direction) {
	if d.DiskDir == "" {
		d.Skip(ErrNoDisk)
	}
	file, err := mappedFile(d.DiskDir, Pattern(pagedSize, 1), readWrite, unix.MAP_SHARED)
	d.Must(err)
	d.kept = append(d.kept, file)
	d.awaitCacheable(file.Bytes)
	r := d.bind(file.Bytes)
	for seed := 2; seed <= 3; seed++ {
		d.Must(unix.Msync(r.buf, unix.MS_SYNC)) // only a store into a clean page changes the file's time
		Fill(r.buf, -1)
		r.outlives("a store into the file", seed)
	}
}

// awaitCacheable waits out the clock tick in which b's file was changed. It skips
// the test where no cache can tell what becomes of b.
func (f *Fixture) awaitCacheable(b []byte) {
	f.Helper()
	cache, err := rcache.New(rcachetest.New(rcachetest.Config{}), rcache.Config{})
	f.Must(err)
	defer cache.Close()
	var reason rcache.Reason
	f.Eventually(func() error {
		h, err := cache.Acquire(b, access.ReadOnly)
		f.Must(err)
		defer h.Release()
		if reason = h.Uncached(); reason == rcache.ReasonFileChanged || reason == rcache.ReasonWatcherBusy {
			return fmt.Errorf("the buffer stays uncached: %v", reason)
		}
		return nil
	})
	testenv.Need(f, testenv.Userfaultfd, cache.Stats().WatchErr)
	if reason != 0 {
		f.Skipf("the buffer cannot be cached here: %v", reason)
	}
}

// An unmapping takes a buffer's memory, or some of it, away.
type unmapping struct {
	name  string
	kinds []Kind
	apply func(*Fixture, Buffer) error
}

var watchedKinds = []Kind{Anonymous, Shm, Memfd, Disk}

var unmappings = []unmapping{
	{"it was unmapped", watchedKinds, func(_ *Fixture, b Buffer) error { b.Free(); return nil }},
	{"private memory took its place", watchedKinds, func(_ *Fixture, b Buffer) error { return overlay(b.Bytes) }},
	{"another file took its place", watchedKinds, overlayFile},
	{"private memory took its last page", []Kind{Anonymous}, func(_ *Fixture, b Buffer) error {
		return overlay(b.Bytes[pagedSize-os.Getpagesize():])
	}},
	{"it was discarded, and private memory took its place", []Kind{Anonymous}, func(_ *Fixture, b Buffer) error {
		return errors.Join(unix.Madvise(b.Bytes, unix.MADV_DONTNEED), overlay(b.Bytes))
	}},
}

func overlayFile(f *Fixture, b Buffer) error {
	file, err := os.OpenFile(f.Buffer(Shm, pagedSize, 2).Path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = unix.MmapPtr(int(file.Fd()), 0, unsafe.Pointer(&b.Bytes[0]), pagedSize, readWrite, unix.MAP_SHARED|unix.MAP_FIXED)
	return err
}

// keepsEntry reports whether a request holds a cache entry for a kind of buffer,
// and so can tell that it is gone.
func (d direction) keepsEntry(kind Kind) bool {
	tr := d.Transport
	if !d.sending && !kind.Writable() {
		return false
	}
	if tr.SameMachine { // it has to find out whether the peer can map the buffer
		return tr.Path(Pool)&transport.PathPipelined == 0 && (d.sending || tr.Push)
	}
	return tr.Path(kind)&transport.PathPipelined == 0
}

func (d direction) needEntry() {
	if !d.keepsEntry(Anonymous) {
		d.Skip("the request keeps no entry that could go stale")
	}
}

func staleAfterBufferIsUnmapped(d direction) {
	d.needEntry()
	for _, kind := range watchedKinds {
		if d.keepsEntry(kind) {
			d.Sub(string(kind), func(f *Fixture) {
				own, peer := f.Pair()
				direction{f, d.sending, own, peer}.staleAfterEachUnmapping(kind)
			})
		}
	}
}

func (d direction) staleAfterEachUnmapping(kind Kind) {
	for _, u := range unmappings {
		if !slices.Contains(u.kinds, kind) {
			continue
		}
		b := d.Buffer(kind, pagedSize, 1)
		d.awaitCacheable(b.Bytes)
		r := d.bind(b.Bytes)
		d.Must(u.apply(d.Fixture, b))
		d.Is("Start after "+u.name, r.handle.Start(), transport.ErrStale)
		d.Is("a second Start after "+u.name, r.handle.Start(), transport.ErrStale)
		r.handle.Free()
	}
	d.Works(d.own, d.peer)
}

// staleAfterUnmappingAmidDiscards lets later events overwrite the one that matters.
func staleAfterUnmappingAmidDiscards(d direction) {
	d.needEntry()
	both := d.Buffer(Anonymous, 2*pagedSize, 1).Bytes
	d.awaitCacheable(both)
	r := d.bind(both[:pagedSize])
	d.Must(overlay(r.buf))
	d.discardOften(both[pagedSize:])
	d.Is("Start", r.handle.Start(), transport.ErrStale)
}
