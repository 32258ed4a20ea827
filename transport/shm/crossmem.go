package shm

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// secret is a random value that only the two ends of one connection know.
// Finding it at the agreed address shows that a process id still means the peer.
type secret [16]byte

var errNotThePeer = errors.New("shm: the peer's process has ended or runs another program")

// peerMemory reads and writes the peer's address space.
type peerMemory struct {
	socket *socket
	pid    int
	want   secret
	denied error // why the probe at connecting failed

	// The pieces of the next call, behind the secret.
	seen   secret
	local  []unix.Iovec
	remote []unix.RemoteIovec
	bytes  int
}

// maxPieces is what the kernel takes in one call.
const maxPieces = 1024

func (m *peerMemory) init(s *socket, pid int, secretAddr uintptr, want secret) {
	m.socket, m.pid, m.want = s, pid, want
	m.local = []unix.Iovec{iovecOf(m.seen[:])}
	m.remote = []unix.RemoteIovec{{Base: secretAddr, Len: len(m.seen)}}
	if err := m.read(0, 0); err != nil {
		m.denied = explainDenial("this process cannot read the peer's memory", err)
	}
}

func iovecOf(b []byte) unix.Iovec { return unix.Iovec{Base: unsafe.SliceData(b), Len: uint64(len(b))} }

func explainDenial(what string, cause error) error {
	remedy := "allow process_vm_readv between the two (seccomp, kernel.yama.ptrace_scope)"
	if !errors.Is(cause, unix.EPERM) && !errors.Is(cause, unix.ENOSYS) {
		remedy = "run both in one PID namespace"
	}
	return fmt.Errorf("shm: %s (%w); send from a pool buffer, or %s", what, cause, remedy)
}

// add makes own, and as many bytes at the peer's address addr, a piece of the next flush.
func (m *peerMemory) add(own []byte, addr uintptr) {
	m.local, m.bytes = append(m.local, iovecOf(own)), m.bytes+len(own)
	// The kernel pins each of the peer's pieces by itself, which costs as much as copying some KiB.
	if last := &m.remote[len(m.remote)-1]; len(m.remote) > 1 && last.Base+uintptr(last.Len) == addr {
		last.Len += len(own)
	} else {
		m.remote = append(m.remote, unix.RemoteIovec{Base: addr, Len: len(own)})
	}
}

func (m *peerMemory) full() bool { return len(m.local) == maxPieces }

// flush copies the pieces, to the peer or from it.
func (m *peerMemory) flush(writing bool) (err error) {
	switch {
	case m.bytes == 0:
	case writing:
		err = m.write()
	default:
		err = m.read(len(m.local)-1, len(m.remote)-1)
	}
	if m.forget(); err != nil {
		return fmt.Errorf("shm: copying between the processes: %w", err)
	}
	return nil
}

func (m *peerMemory) forget() {
	clear(m.local[1:])
	m.local, m.remote, m.bytes = m.local[:1], m.remote[:1], 0
}

// read reads the secret, and all pieces or none in the same call. It keeps nothing that came from a process without the secret.
func (m *peerMemory) read(local, remote int) error {
	if m.pid <= 0 || m.socket.hungUp() {
		return unix.ESRCH
	}
	m.seen = secret{}
	n, err := unix.ProcessVMReadv(m.pid, m.local[:1+local], m.remote[:1+remote], 0)
	switch n -= len(m.seen); {
	case err != nil:
		return err
	case m.seen != m.want || n < 0:
		m.wipe(n)
		return errNotThePeer
	case local > 0 && n < m.bytes:
		return unix.EFAULT
	}
	return nil
}

// wipe clears the first n bytes of the pieces.
func (m *peerMemory) wipe(n int) {
	for _, piece := range m.local[1:] {
		clear(unsafe.Slice(piece.Base, max(min(int(piece.Len), n), 0)))
		n -= int(piece.Len)
	}
}

func (m *peerMemory) write() error {
	if err := m.read(0, 0); err != nil {
		return err
	}
	n, err := unix.ProcessVMWritev(m.pid, m.local[1:], m.remote[1:], 0)
	if err == nil && n < m.bytes {
		return unix.EFAULT
	}
	return err
}
