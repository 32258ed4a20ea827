package shm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

func TestCopyOnlyShowsNothingButMessages(t *testing.T) {
	f := copyOnly.Fixture(t)
	s := newSocket(f.Socket(f.Listen(transport.Config{})).(*net.UnixConn), "")
	p, err := s.await()
	f.Must(err)
	p.close()
	if !bytes.Equal(p.data, helloWith(0).Encode()) {
		t.Errorf("the hello is %x", p.data)
	}

	r := newRogue(f, Config{AllowPush: true})
	const neighbour = 0xee
	chunk := f.Buffer(tt.Pool, 3*tt.Large, 0).Bytes
	copy(chunk, bytes.Repeat([]byte{neighbour}, len(chunk)))
	message := chunk[tt.Large:][:maxPayload+3]
	clear(message)
	f.Must(r.victim.Send(f.Ctx, 1, message[len(message)-3:]))
	r.expect(tt.FrameEager)
	f.StartSend(r.victim, 1, message)
	if offer := r.expect(tt.FrameOffer); !bytes.Equal(offer, tt.Offer(0, maxPayload+3, transport.PathPipelined).Payload) {
		t.Errorf("the offer is %x", offer)
	}

	loot := make([]byte, len(message))
	r.send(tt.Frame(tt.FrameInvite, 0, 0, descriptor{}.append(nil)...))
	r.expect(tt.FramePushed)
	r.send(tt.Pull(0))
	for got := 0; got < len(message); {
		got += len(r.expect(tt.FrameData))
	}
	if bytes.Contains(r.link.peer.bytes(), []byte{neighbour, neighbour}) {
		t.Error("the ring holds bytes from beside the message")
	}
	if p, err := r.nextPacket(); !errors.Is(err, unix.EAGAIN) {
		t.Errorf("the peer got the packet %x (%v)", p.data, err)
	}

	// Nor does this side follow the peer's pointers, or take its files.
	recv := f.StartRecv(r.victim, 1, loot)
	r.send(tt.Offer(0, uint64(len(loot)), transport.PathCrossMemory, descriptor{addr: 8}.append(nil)...))
	r.expect(tt.FramePull)
	r.packet(segmentPacket(1, 1, 0), newMemfd(t, 1, 0))
	f.Fails(recv, transport.ErrProtocol)
}

// canWrite tries every way to change a file through a descriptor of it.
func canWrite(fd int) bool {
	file, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", fd), os.O_RDWR, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	mapped, mapErr := unix.Mmap(int(file.Fd()), 0, 1, unix.PROT_WRITE, unix.MAP_SHARED)
	defer unix.Munmap(mapped) //nolint:errcheck // fails if the mapping did
	_, writeErr := file.Write([]byte{1})
	return mapErr == nil || writeErr == nil || file.Truncate(1) == nil ||
		unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, 4096) == nil
}

func TestPeerCannotWriteWhatItIsGiven(t *testing.T) {
	_, ring, err := newRegion()
	if canWrite(keep(t, ring, err)) {
		t.Error("a peer can write this side's ring")
	}
	for _, setting := range []*tt.Transport{plain, pushing} {
		r := newRogue(setting.Fixture(t), Config{})
		r.StartSend(r.victim, 1, r.Buffer(tt.Pool, tt.Large, 1).Bytes)
		p, err := r.nextPacket()
		r.Must(err)
		if got := canWrite(p.fd); got != setting.Push {
			t.Errorf("%s: a peer can write the pool's chunk: %v", setting.Name, got)
		}
	}
}

var anyUser = register("any-user", Config{AllowOtherUsers: true, AllowPush: true}, transport.PathMapped, transport.PathCrossMemory)

var otherUser = testenv.Confinement{Unprivileged: true, UID: 61234}

var dialRejected = tt.NewRole("dial rejected", func(a *tt.Actor) error {
	_, err := Dial(context.Background(), a.Address, Config{AllowOtherUsers: a.Seed == 1})
	if !errors.Is(err, transport.ErrRejected) || !strings.Contains(err.Error(), "AllowOtherUsers") {
		return errors.Join(errors.New("it was not rejected with the remedy"), err)
	}
	return nil
})

func TestOtherUser(t *testing.T) {
	testenv.NeedRoot(t)
	t.Run("the socket is closed to it", func(t *testing.T) {
		f := plain.Fixture(t)
		address := f.Listen(transport.Config{}).Addr().String()
		f.Start(dialRejected, tt.Script{Address: address, Seed: 1, Confinement: otherUser}).Succeeds()
	})
	t.Run("the listener turns it away", func(t *testing.T) {
		f := plain.Fixture(t)
		l, rejected := f.ListenForRejects(transport.Config{})
		f.Must(os.Chmod(l.Addr().String(), 0o666))
		f.Start(dialRejected, tt.Script{Address: l.Addr().String(), Seed: 1, Confinement: otherUser}).Succeeds()
		f.Is("the reason", rejected(), transport.ErrRejected)
	})
	t.Run("the dialer turns it away", func(t *testing.T) {
		f := anyUser.Fixture(t)
		l, rejected := f.ListenForRejects(transport.Config{})
		f.Start(dialRejected, tt.Script{Address: l.Addr().String(), Confinement: otherUser}).Succeeds()
		f.Is("the reason", rejected(), transport.ErrRejected)
	})
	t.Run("admitted", func(t *testing.T) {
		f := anyUser.Fixture(t)
		child, c := f.Connect(tt.SendKind, tt.Script{Kind: tt.Pool, Confinement: otherUser})
		if peer := c.Peer(); peer.UID != otherUser.UID || peer.GID != otherUser.UID {
			t.Errorf("the peer is %+v", peer)
		}
		if f.ExpectKind(child, c, transport.PathPipelined).Pushed {
			t.Error("another user has pushed")
		}
		child, c = f.Connect(tt.SendKind, tt.Script{Kind: tt.Pool})
		f.ExpectKind(child, c, transport.PathMapped)
	})
}
