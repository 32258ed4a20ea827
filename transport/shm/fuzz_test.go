package shm

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

func socketPair(t *testing.T) (ends [2]*net.UnixConn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "socket")
		conn, err := net.FileConn(file)
		if err = errors.Join(err, file.Close()); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		ends[i] = conn.(*net.UnixConn)
	}
	return ends
}

// someDescriptors returns the right one, none, a wrong one, or too many.
func someDescriptors(t *testing.T, choice uint8) []int {
	ring := newMemfd(t, regionSize, regionSeals)
	return [][]int{{ring}, nil, {notMemory(t)}, {newMemfd(t, 1, 0)}, {ring, ring, ring}}[choice%5]
}

// greeted runs this side's handshake against a peer that has said all it will.
func greeted(t *testing.T, speak func(peer *net.UnixConn)) (link.Link, error) {
	ends := socketPair(t)
	speak(ends[1])
	if err := ends[1].CloseWrite(); err != nil {
		t.Fatal(err)
	}
	l, _, err := Config{}.setup(t.Context(), newSocket(ends[0], ""), handshake.Listening, engine.Config{}.Limits())
	if err == nil {
		t.Cleanup(func() {
			l.Stop()
			if err := l.Close(); err != nil || processImports.segments.Load() != 0 || processImports.bytes.Load() != 0 {
				t.Errorf("Close gives %v, and leaves %d segments", err, processImports.segments.Load())
			}
		})
	}
	return l, err
}

func FuzzHandshake(f *testing.F) {
	f.Add(helloWith(handshake.Direct).Encode(), uint8(0), []byte{packetProbe, 0})
	f.Add(helloWith(0).Encode(), uint8(0), []byte{})
	f.Add(helloWith(handshake.Direct|handshake.AcceptsPush).Encode(), uint8(0), []byte{packetProbe, 255})
	f.Add(handshake.Hello{Magic: handshake.SharedMemory, Terms: helloWith(0).Terms}.Encode(), uint8(1), []byte{})
	f.Fuzz(func(t *testing.T, first []byte, fds uint8, second []byte) {
		if len(first)+len(second) > 4096 {
			return // the socket has to hold both
		}
		_, err := greeted(t, func(peer *net.UnixConn) {
			sendPacket(peer, first, someDescriptors(t, fds)...)
			sendPacket(peer, second, someDescriptors(t, fds/5+1)...)
		})
		if err == nil {
			if h, err := handshake.Parse(first, handshake.SharedMemory); err != nil || !bytes.Equal(h.Encode(), first) || fds%5 != 0 {
				t.Errorf("the hello %x with descriptors %d was accepted", first, fds%5)
			}
		} else if !link.Fatal(err) && !errors.Is(err, link.ErrVersion) && !errors.Is(err, link.ErrRejected) {
			t.Error(err)
		}
	})
}

// FuzzPackets sends packets after the handshake, and then fetches by a descriptor.
func FuzzPackets(f *testing.F) {
	inSegment := descriptor{segment: 1, offset: 8}.append(nil)
	f.Add(segmentPacket(1, 4096, 0), uint8(0), []byte{packetDoorbell}, inSegment)
	f.Add(segmentPacket(1, 1<<30, 1), uint8(3), append([]byte{packetRetire}, tt.Words(1)...), inSegment)
	f.Add([]byte{packetNotice, 1}, uint8(1), segmentPacket(1, 1, 0), descriptor{addr: 8}.append(nil))
	f.Fuzz(func(t *testing.T, first []byte, fds uint8, second, where []byte) {
		if len(first)+len(second) > 4096 {
			return
		}
		l, err := greeted(t, func(peer *net.UnixConn) {
			sendPacket(peer, helloWith(handshake.Direct).Encode(), someDescriptors(t, 0)...)
			sendPacket(peer, []byte{packetProbe, 0})
			sendPacket(peer, first, someDescriptors(t, fds)...)
			sendPacket(peer, second, someDescriptors(t, fds/5+1)...)
		})
		if err != nil {
			t.Fatal(err)
		}
		const size = 1000
		got := make([]byte, size)
		b, _ := l.(link.Lane).Bind(link.Buffer{Host: got}, access.LocalWrite, link.Full)
		defer b.Release()
		if fetch, _, err := b.Start(link.Copy{End: size, Remote: link.Offer{Len: size, Path: link.Mapped, Descriptor: where}}); err == nil {
			_, _ = fetch.Poll()
		}
		if slices.Max(got) != 0 {
			t.Error("the fetch has read something other than the peer's empty files")
		}
		for err == nil {
			err = l.Sleep()
		}
		if !link.Fatal(err) {
			t.Error(err)
		}
	})
}

// FuzzRing reads a ring whose slots and counters are anything, and writes while the reader says anything.
func FuzzRing(f *testing.F) {
	stamp := func(n uint32, length int) []byte {
		return tt.Words(stampOf(firstCursor.slots+n, link.Header{Kind: tt.FrameEager}, length))
	}
	f.Add(slices.Concat(stamp(0, 8), stamp(1, maxPayload), stamp(2, inlineSize+1)), firstCursor.word(), uint64(0))
	f.Add(slices.Concat(stamp(0, inAnnex), stamp(1, inAnnex|maxPayload), stamp(2, maxPayload)), firstCursor.word(), uint64(0))
	f.Add(stamp(0, maxPayload+1), uint64(0), uint64(1))
	theirAnnex := new([annexSize]byte)
	f.Fuzz(func(t *testing.T, stamps []byte, consumed, ended uint64) {
		own, peer := new(region), new(region)
		for i := 0; i < slotCount && len(stamps) >= 8; i, stamps = i+1, stamps[8:] {
			peer.slots[(int(firstCursor.slots)+i)%slotCount].stamp.Store(wire.Uint64(stamps))
		}
		peer.consumed.Store(consumed)
		peer.ended.Store(ended)
		var r ring
		r.init(own, peer, func() {}, func(int) error { return errors.ErrUnsupported })
		r.peerAnnex.Store(theirAnnex)
		defer r.annex.close()

		frame, err := r.Peek()
		for frames := 1; frame != nil; frames++ {
			if len(frame.Payload) > maxPayload || frames > slotCount {
				t.Fatalf("frame %d has %d bytes", frames, len(frame.Payload))
			}
			r.Advance()
			frame, err = r.Peek()
		}
		if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, link.ErrProtocol) {
			t.Error(err)
		}
		for frames, sent := 0, true; sent; frames++ {
			if sent, _ = r.Send(link.Header{}, make([]byte, ended%maxPayload)); frames > 2*slotCount {
				t.Fatal("the ring never fills")
			}
		}
	})
}
