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

	seen   secret
	local  [2]unix.Iovec // the secret, then the payload
	remote [2]unix.RemoteIovec
}

func (m *peerMemory) init(s *socket, pid int, secretAddr uintptr, want secret) {
	m.socket, m.pid, m.want = s, pid, want
	m.local[0].Base = &m.seen[0]
	m.local[0].SetLen(len(m.seen))
	m.remote[0] = unix.RemoteIovec{Base: secretAddr, Len: len(m.seen)}
	if err := m.read(nil, 0); err != nil {
		m.denied = explainDenial("this process cannot read the peer's memory", err)
	}
}

func explainDenial(what string, cause error) error {
	remedy := "allow process_vm_readv between the two (seccomp, kernel.yama.ptrace_scope)"
	if !errors.Is(cause, unix.EPERM) && !errors.Is(cause, unix.ENOSYS) {
		remedy = "run both in one PID namespace"
	}
	return fmt.Errorf("shm: %s (%w); send from a pool buffer, or %s", what, cause, remedy)
}

// read fills dst from the peer's address addr. It reads the secret in the same
// call, and keeps nothing that came from a process without it.
func (m *peerMemory) read(dst []byte, addr uintptr) error {
	if m.pid <= 0 || m.socket.hungUp() {
		return unix.ESRCH
	}
	m.seen = secret{}
	m.aim(dst, addr)
	n, err := unix.ProcessVMReadv(m.pid, m.local[:], m.remote[:], 0)
	m.local[1].Base = nil
	switch {
	case err != nil:
		return err
	case m.seen != m.want || n < len(m.seen):
		clear(dst[:max(n-len(m.seen), 0)])
		return errNotThePeer
	case n < len(m.seen)+len(dst):
		return unix.EFAULT
	}
	return nil
}

// write copies src to the peer's address addr.
func (m *peerMemory) write(addr uintptr, src []byte) error {
	if err := m.read(nil, 0); err != nil {
		return err
	}
	m.aim(src, addr)
	n, err := unix.ProcessVMWritev(m.pid, m.local[1:], m.remote[1:], 0)
	m.local[1].Base = nil
	if err == nil && n < len(src) {
		return unix.EFAULT
	}
	return err
}

func (m *peerMemory) aim(own []byte, addr uintptr) {
	m.local[1].Base = unsafe.SliceData(own)
	m.local[1].SetLen(len(own))
	m.remote[1] = unix.RemoteIovec{Base: addr, Len: len(own)}
}
