package transporttest

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/transport"
)

const (
	hugeSize = 2<<30 + 1
	// Only the ends of the huge message hold a pattern. The rest is untouched
	// memory, and lands in one small window over and over, to spare the machine.
	hugeEnd = 8 << 20
)

func hugeEnds(b []byte) (head, tail []byte) { return b[:hugeEnd], b[hugeSize-hugeEnd-1:] }

var sendHuge = NewClient("send huge", func(a *Actor, c *transport.Conn) error {
	src, err := mapping(-1, hugeSize, readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if a.Kind == Memfd {
		src, err = memfd(hugeSize)
	}
	if err != nil {
		return err
	}
	_ = unix.Madvise(src.Bytes, unix.MADV_HUGEPAGE) // only saves page faults
	head, tail := hugeEnds(src.Bytes)
	Fill(head, 1)
	Fill(tail, 2)
	return c.Send(a.Ctx, 1, src.Bytes)
})

// HugeMessage receives 2 GiB + 1 byte from a child's Anonymous or Memfd memory.
// The second takes that much of the machine's.
func (f *Fixture) HugeMessage(kind Kind) {
	dst, err := mapping(-1, hugeSize, readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	f.Must(err)
	f.kept = append(f.kept, dst)
	window, err := unix.MemfdCreate("window", unix.MFD_CLOEXEC)
	f.Must(err)
	defer unix.Close(window)
	f.Must(unix.Ftruncate(window, hugeEnd))
	for at := hugeEnd; at < hugeSize-hugeEnd-1; at += hugeEnd {
		_, err := unix.MmapPtr(window, 0, unsafe.Pointer(&dst.Bytes[at]), hugeEnd, readWrite, unix.MAP_SHARED|unix.MAP_FIXED|unix.MAP_POPULATE)
		f.Must(err)
		if at == hugeEnd {
			Fill(dst.Bytes[at:at+hugeEnd], 3)
		}
	}

	child, c := f.Connect(sendHuge, Script{Kind: kind})
	status := f.Wait(f.StartRecv(c, 1, dst.Bytes))
	if status.Len != hugeSize || status.Path&f.Transport.Path(kind) == 0 {
		f.Errorf("the status is %+v", status)
	}
	head, tail := hugeEnds(dst.Bytes)
	f.Must(errors.Join(Verify(head, len(head), 1), Verify(tail, len(tail), 2)))
	if string(dst.Bytes[hugeEnd:2*hugeEnd]) != string(make([]byte, hugeEnd)) {
		f.Error("the middle of the message is wrong")
	}
	child.Succeeds()
}
