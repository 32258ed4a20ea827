package shm

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/goheap"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// Each side sends a hello with its region, then whether it can read the other's memory.
// The hello's Extra is where the sender keeps its secret, and the secret; they are
// zero with CopyOnly. A hello without Extra, and without a region, turns the peer away.
const extraSize = 8 + len(secret{})

// setup is a handshake.Setup.
func (cfg Config) setup(_ context.Context, conn net.Conn, role handshake.Role, limits engine.Limits) (_ link.Link, theirs engine.Limits, err error) {
	l := &shmLink{socket: conn.(*socket), secret: new(secret)}
	if l.identity, err = identify(l.socket); err != nil {
		return nil, theirs, err
	}
	ours := handshake.Hello{Magic: handshake.SharedMemory, Terms: handshake.Terms{Limits: limits}}
	if !sameUser(l.identity.UID) {
		if !cfg.AllowOtherUsers {
			return nil, theirs, reject(l.socket, ours, l.identity)
		}
		cfg.CopyOnly, cfg.AllowPush = true, false
	}
	if theirs, err = l.greet(cfg, ours, role); err == nil {
		err = l.open()
	}
	if err != nil {
		return nil, theirs, errors.Join(err, l.unmapRegions())
	}
	return l, theirs, nil
}

func identify(s *socket) (link.Peer, error) {
	var cred *unix.Ucred
	var err error
	if closed := s.raw.Control(func(fd uintptr) {
		cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	}); closed != nil || err != nil {
		return link.Peer{}, fmt.Errorf("shm: asking who the peer is: %w", errors.Join(closed, err))
	}
	peer := link.Peer{Addr: s.path, PID: int(cred.Pid), UID: int(cred.Uid), GID: int(cred.Gid)}
	if peer.PID == 0 {
		peer.PID = -1
	}
	return peer, nil
}

// sameUser reports whether uid is surely this process's user. In a user
// namespace, every user without an id there appears as one overflow id.
func sameUser(uid int) bool {
	if uid != os.Geteuid() {
		return false
	}
	overflow, err := os.ReadFile("/proc/sys/kernel/overflowuid")
	if err != nil {
		overflow = []byte("65534")
	}
	if strings.TrimSpace(string(overflow)) != fmt.Sprint(uid) {
		return true
	}
	idMap, _ := os.ReadFile("/proc/thread-self/uid_map")
	return strings.Join(strings.Fields(string(idMap)), " ") == "0 0 4294967295"
}

// reject tells the peer why it is turned away.
func reject(s *socket, ours handshake.Hello, peer link.Peer) error {
	if s.send(ours.Encode(), noFD) == nil {
		// Closing with the peer's hello unread would reset the socket before it read ours.
		if p, err := s.await(); err == nil {
			p.close()
		}
	}
	return fmt.Errorf("%w: it runs as user %d and this process as %d; run both as one user, or set AllowOtherUsers at both ends",
		link.ErrRejected, peer.UID, os.Geteuid())
}

// greet exchanges hellos and regions, and settles the terms.
func (l *shmLink) greet(cfg Config, ours handshake.Hello, role handshake.Role) (engine.Limits, error) {
	ours.Extra = make([]byte, extraSize)
	if !cfg.CopyOnly {
		_, _ = rand.Read(l.secret[:]) // documented never to fail
		ours.Capabilities |= handshake.Direct
		ours.Extra = append(wire.AppendUint64(nil, uint64(goheap.Address(l.secret[:]))), l.secret[:]...)
	}
	if cfg.AllowPush {
		ours.Capabilities |= handshake.AcceptsPush
	}
	theirs, err := l.swapHellos(ours)
	if err != nil {
		return theirs.Limits, err
	}
	both := ours.Capabilities & theirs.Capabilities
	l.copyOnly, l.allowPush, l.forbid = both&handshake.Direct == 0, cfg.AllowPush, ours.Limits.Forbid|theirs.Limits.Forbid
	l.gpus.SameProcess, l.gpus.Forbidden = l.identity.PID == os.Getpid(), l.forbid&link.DeviceIPC != 0
	// Where both allow it, the listener makes the copies of both directions.
	l.gpus.Invites = cfg.AllowPush && !l.gpus.SameProcess && (both&handshake.AcceptsPush == 0 || role == handshake.Dialling)
	if !l.copyOnly {
		l.memory.init(l.socket, l.identity.PID, uintptr(wire.Uint64(theirs.Extra)), secret(theirs.Extra[8:]))
	}
	return theirs.Limits, l.swapProbes()
}

func (l *shmLink) swapHellos(ours handshake.Hello) (theirs handshake.Hello, err error) {
	own, fd, err := newRegion()
	if err != nil {
		return theirs, err
	}
	l.own = own
	err = l.socket.send(ours.Encode(), fd)
	_ = unix.Close(fd)
	if err != nil {
		return theirs, handshake.Lost(err)
	}
	p, err := l.socket.await()
	if err != nil {
		return theirs, err
	}
	defer p.close()
	switch theirs, err = handshake.Parse(p.data, ours.Magic); {
	case err != nil:
	case len(theirs.Extra) < extraSize:
		err = fmt.Errorf("%w: the other end admits only its own user; run both as one user, or set AllowOtherUsers at both ends", link.ErrRejected)
	case p.lostFD:
		err = fmt.Errorf("shm: receiving the peer's ring: %w", errNoDescriptors)
	default:
		l.peer, err = openRegion(p.fd)
	}
	return theirs, err
}

// swapProbes tells each side whether the other can read its memory, so that a
// sender knows its path, and why, before it offers a message.
func (l *shmLink) swapProbes() error {
	var code unix.Errno
	if l.memory.denied != nil {
		code = unix.ESRCH
		errors.As(l.memory.denied, &code)
	}
	if err := l.socket.send([]byte{packetProbe, byte(code)}, noFD); err != nil {
		return handshake.Lost(err)
	}
	p, err := l.socket.await()
	if err != nil {
		return err
	}
	p.close()
	if len(p.data) != 2 || p.data[0] != packetProbe {
		return link.Violation("its handshake is out of order")
	}
	if code := unix.Errno(p.data[1]); code != 0 {
		l.unreadable = explainDenial("the peer cannot read this process's memory", code)
	}
	return nil
}
