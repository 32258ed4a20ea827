package transporttest

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/transport"
)

var bufferTests = []test{
	{"SendFromEachKind", sendFromEachKind},
	{"ReceiveIntoEachKind", receiveIntoEachKind},
	{"Remapping", remapping},
	{"SpanningTwoMappings", spanningTwoMappings},
	{"UnreadableSendBuffer", func(f *Fixture) { f.smallAndLarge(unreadableSendBuffer) }},
	{"UnwritableReceiveBuffer", func(f *Fixture) { f.smallAndLarge(unwritableReceiveBuffer) }},
}

// offset puts a message behind the first page of its buffer.
const offset = 5000

// SendKind is a client that sends a buffer of the script's kind, and says which
// path that took. Fixture.ExpectKind is its other half.
var SendKind = NewClient("send kind", func(a *Actor, c *transport.Conn) error {
	b, err := a.Alloc(a.Kind, Large, 1)
	if err != nil {
		return err
	}
	r, err := c.NewSend(1, transport.Bytes(b.Bytes))
	if err != nil {
		return err
	}
	for range 2 {
		if err := r.Start(); err != nil {
			return err
		}
		status, err := r.Wait(a.Ctx)
		if err != nil {
			return err
		}
		a.Say(status.Path)
	}
	return errors.Join(c.Send(a.Ctx, 1, b.Bytes[:Small]), c.Send(a.Ctx, 1, b.Bytes[offset:]), Verify(b.Bytes, Large, 1))
})

// ExpectKind receives from a child that plays SendKind, by one of a set of paths.
func (f *Fixture) ExpectKind(child *Child, c *transport.Conn, paths transport.Path) (status transport.Status) {
	f.Helper()
	got := make([]byte, Large)
	for range 2 {
		clear(got)
		status = f.Wait(f.StartRecv(c, 1, got))
		f.Must(Verify(got, Large, 1))
		if status.Path&paths == 0 {
			f.Errorf("the path is %v, want %v; the fallback is %v", status.Path, paths, status.Fallback)
		}
		child.Says(status.Path.String())
	}
	f.Expect(c, 1, Small, 1)
	clear(got[offset:])
	_, err := c.Recv(f.Ctx, 1, got[offset:])
	f.Must(errors.Join(err, Verify(got, Large, 1)))
	child.Succeeds()
	return status
}

func sendFromEachKind(f *Fixture) {
	for _, kind := range Kinds {
		f.Sub(string(kind), func(f *Fixture) {
			f.Buffer(kind, 1, 0) // skips where the machine lacks the kind
			child, c := f.Connect(SendKind, Script{Kind: kind})
			status := f.ExpectKind(child, c, f.Transport.Path(kind))
			if status.Path == transport.PathPipelined && status.Fallback == nil {
				f.Error("the slow path comes without a reason")
			}
			if status.Pushed && !f.Transport.Push {
				f.Error("the message was pushed")
			}
		})
	}
}

func receiveIntoEachKind(f *Fixture) {
	a, b := f.Pair()
	for seed, kind := range Kinds {
		if !kind.Writable() {
			continue
		}
		for _, from := range []Kind{Heap, Pool} {
			for _, size := range []int{Small, 4 * Large} {
				dst, src := f.Buffer(kind, offset+size, -1), f.Buffer(from, size, seed)
				f.Transfer(a, b, src.Bytes, dst.Bytes[offset:])
				if err := errors.Join(Verify(dst.Bytes[:offset], offset, -1), Verify(dst.Bytes[offset:], size, seed)); err != nil {
					f.Errorf("from %s into %s: %v", from, kind, err)
				}
				dst.Free()
				src.Free()
			}
		}
	}
}

// remapping gives new pages to both buffers for each message. The kernel hands
// out the same addresses again, and file systems the same inode numbers.
func remapping(f *Fixture) {
	a, b := f.Pair()
	for _, kind := range Kinds {
		into := kind
		if !into.Writable() {
			into = Anonymous
		}
		for round := range scaled(15) {
			src, dst := f.Buffer(kind, Large, round), f.Buffer(into, Large, -1)
			f.Transfer(a, b, src.Bytes, dst.Bytes)
			if err := Verify(dst.Bytes, Large, round); err != nil {
				f.Fatalf("%s: %v", kind, err)
			}
			src.Free()
			dst.Free()
		}
	}
}

// spanningTwoMappings sends a buffer that begins in a shared file and goes on
// in private memory, where the file holds other bytes.
func spanningTwoMappings(f *Fixture) {
	const size = 1 << 20
	a, b := f.Pair()
	src, got := f.Buffer(Shm, size, 1).Bytes, make([]byte, size)
	f.Transfer(a, b, src, got)
	f.Must(overlay(src[size/2:]))
	f.Transfer(a, b, Fill(src, 2), got)
	f.Must(Verify(got, size, 2))
}

// overlay replaces whole pages with private memory.
func overlay(b []byte) error {
	_, err := unix.MmapPtr(-1, 0, unsafe.Pointer(&b[0]), uintptr(len(b)), readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED)
	return err
}

func unreadableSendBuffer(f *Fixture, size int) {
	a, b := f.Pair()
	src := f.Buffer(Shm, size, 1)
	f.Must(os.Truncate(src.Path, 0))
	recv := f.StartRecv(b, 1, make([]byte, size))
	f.Is("Send", a.Send(f.Ctx, 1, src.Bytes), transport.ErrFault)
	if size == Large {
		f.Fails(recv, transport.ErrWithdrawn)
	} else {
		f.StaysActive(recv)
	}
	f.Works(a, b)
}

func unwritableReceiveBuffer(f *Fixture, size int) {
	a, b := f.Pair()
	dst := f.Buffer(ShmReadOnly, size, -1).Bytes
	for _, kind := range []Kind{Heap, Pool} {
		recv := f.StartRecv(b, 1, dst)
		send := f.StartSend(a, 1, f.Buffer(kind, size, 1).Bytes)
		f.Fails(recv, transport.ErrFault)
		if size == Large {
			f.Fails(send, transport.ErrRefused)
		}
		if err := Verify(dst, size, -1); err != nil {
			f.Fatalf("the read-only buffer has changed: %v", err)
		}
	}
	f.Works(a, b)
}
