package shm

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// A peer's socket outlives it in a child that it has forked. So each peer process
// is watched too, once for all its connections.
type peerProcess struct {
	pidfd   *os.File
	sockets map[*socket]struct{}
}

var peerProcesses = struct {
	sync.Mutex // also guards each one's sockets
	byID       map[int]*peerProcess
}{byID: map[int]*peerProcess{}}

// watchProcess stops s when the process at its other end has ended, where the kernel can tell.
func watchProcess(s *socket, pid int) (unwatch func()) {
	all := &peerProcesses
	all.Lock()
	defer all.Unlock()
	p := all.byID[pid]
	if p == nil {
		fd, err := openPidfd(s, pid)
		if err != nil {
			return func() {}
		}
		_ = unix.SetNonblock(fd, true) // without it, watch gives up
		p = &peerProcess{os.NewFile(uintptr(fd), "pidfd"), map[*socket]struct{}{}}
		if pid > 0 {
			all.byID[pid] = p
		}
		go p.watch(pid)
	}
	p.sockets[s] = struct{}{}
	return func() {
		all.Lock()
		defer all.Unlock()
		if delete(p.sockets, s); len(p.sockets) == 0 {
			p.forget(pid)
			_ = p.pidfd.Close()
		}
	}
}

// openPidfd is a variable so that tests can do without.
var openPidfd = func(s *socket, pid int) (fd int, err error) {
	if pid == os.Getpid() {
		return noFD, unix.EINVAL
	}
	// Before Linux 6.5, only a peer in this PID namespace can be opened.
	if closed := s.raw.Control(func(own uintptr) {
		fd, err = unix.GetsockoptInt(int(own), unix.SOL_SOCKET, unix.SO_PEERPIDFD)
	}); closed != nil || err != nil {
		return unix.PidfdOpen(pid, 0)
	}
	return fd, nil
}

func (p *peerProcess) watch(pid int) {
	raw, err := p.pidfd.SyscallConn()
	if err != nil || raw.Read(hasEnded) != nil {
		return
	}
	peerProcesses.Lock()
	defer peerProcesses.Unlock()
	p.forget(pid)
	for s := range p.sockets {
		s.stop()
	}
}

func hasEnded(pidfd uintptr) bool {
	n, _ := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0)
	return n > 0
}

func (p *peerProcess) forget(pid int) {
	if peerProcesses.byID[pid] == p {
		delete(peerProcesses.byID, pid)
	}
}
