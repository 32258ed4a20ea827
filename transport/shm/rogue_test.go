package shm

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// rogue is a peer without an engine: after an honest handshake the test writes
// its frames and packets. victim is the ordinary connection at the other end.
type rogue struct {
	*tt.Fixture
	link   *shmLink
	victim *transport.Conn
}

func newRogue(f *tt.Fixture, cfg Config) rogue {
	listener := f.Listen(transport.Config{})
	l, _, err := cfg.setup(f.Ctx, newSocket(f.Socket(listener).(*net.UnixConn), ""), handshake.Dialling, engine.Config{}.Limits())
	f.Must(err)
	f.Cleanup(func() {
		l.Stop()
		_ = l.Close()
	})
	return rogue{f, l.(*shmLink), f.Accept(listener)}
}

// helloWith returns an honest hello of an end that has no secret.
func helloWith(c handshake.Capabilities) handshake.Hello {
	terms := handshake.Terms{Capabilities: c, Limits: engine.Config{}.Limits()}
	return handshake.Hello{Magic: handshake.SharedMemory, Terms: terms, Extra: make([]byte, extraSize)}
}

func (r rogue) send(frames ...link.Frame) {
	r.Helper()
	for _, frame := range frames {
		if sent, err := r.link.Send(frame.Header, frame.Payload); !sent {
			r.Fatalf("the ring takes no frame (%v)", err)
		}
	}
}

// expect returns the payload of the victim's next frame, which must be of a kind.
func (r rogue) expect(kind uint8) (payload []byte) {
	r.Helper()
	r.Eventually(func() error {
		frame, err := r.link.Peek()
		if r.Must(err); frame == nil {
			return fmt.Errorf("no frame of kind %d comes", kind)
		}
		if frame.Kind != kind {
			r.Fatalf("got a frame of kind %d, want %d", frame.Kind, kind)
		}
		payload = slices.Clone(frame.Payload)
		r.link.Advance()
		return nil
	})
	return payload
}

// sendPacket waits for room. It reports false once the victim has hung up.
func sendPacket(socket *net.UnixConn, data []byte, fds ...int) bool {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err := socket.WriteMsgUnix(data, rights, nil)
	return err == nil
}

func (r rogue) packet(data []byte, fds ...int) bool {
	return sendPacket(r.link.socket.UnixConn, data, fds...)
}

func segmentPacket(id, size uint64, writable byte) []byte {
	return slices.Concat([]byte{packetSegment}, tt.Words(id, size), []byte{writable})
}

// offer announces a message of tt.Large bytes with tag 1.
func (r rogue) offer(path transport.Path, d descriptor) {
	r.Helper()
	r.send(tt.Offer(0, tt.Large, path, d.append(nil)...))
}

// nextPacket returns what the victim has put into the socket, other than doorbells.
func (r rogue) nextPacket() (p packet, err error) {
	r.Must(r.link.socket.raw.Control(func(fd uintptr) {
		for p, err = r.link.socket.receive(fd); err == nil && p.data[0] == packetDoorbell; {
			p, err = r.link.socket.receive(fd)
		}
	}))
	if err == nil {
		r.Cleanup(p.close)
	}
	return p, err
}

// keep closes a descriptor when the test ends.
func keep(t testing.TB, fd int, err error) int {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}

func newMemfd(t testing.TB, size, seals int) int {
	t.Helper()
	fd, err := unix.MemfdCreate("rogue", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	keep(t, fd, err)
	err = unix.Ftruncate(fd, int64(size))
	if _, sealErr := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals); err != nil || sealErr != nil {
		t.Fatal(errors.Join(err, sealErr))
	}
	return fd
}

// notMemory returns a descriptor of something that cannot be mapped.
func notMemory(t testing.TB) int {
	t.Helper()
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	return keep(t, fd, err)
}
