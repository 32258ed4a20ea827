package main

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache"
)

// A workload is what is timed in a crowd.
type workload string

// workloads prepare a stage, and return the step to time. private is anonymous memory.
var workloads = map[workload]func(s *stage, private []byte) (step func()){
	"hit/watched": func(s *stage, private []byte) func() {
		use := s.cacheOfPages(rcache.Config{})
		return func() { use(private) }
	},
	"hit/shared": func(s *stage, _ []byte) func() {
		use := s.cacheOfPages(rcache.Config{})
		_, b := s.memfd()
		return func() { use(b) }
	},
	"miss/watched": func(s *stage, private []byte) func() {
		use := s.cacheOfPages(rcache.Config{})
		return func() { use(private); rcache.Invalidate(rcache.RangeOf(private)) }
	},
	"miss/rewritten": func(s *stage, _ []byte) func() { return s.rewritten(s.cacheOfPages(rcache.Config{})) },
	"miss/full": func(s *stage, _ []byte) func() {
		use, b := s.cacheOfPages(rcache.Config{}), s.declared(2*pageLen)
		return inTurn(use, b[:len(b)/2], b[len(b)/2:])
	},
	"miss/remote": func(s *stage, _ []byte) func() {
		b := s.declared(pageLen)
		use := s.cache(rcache.Config{NoRemoteReuse: true}, access.RemoteRead, func(int) []byte { return b })
		return func() { use(b) }
	},
	"miss/heap": func(s *stage, _ []byte) func() {
		use := s.cacheOfPages(rcache.Config{MaxEntries: 1, MaxHeapBytes: messageLen})
		return inTurn(use, make([]byte, messageLen), make([]byte, messageLen))
	},
	"send/private": func(s *stage, private []byte) func() {
		send := s.sender()
		return func() { send(private) }
	},
	"send/rewritten": func(s *stage, _ []byte) func() { return s.rewritten(s.sender()) },
	"send/lost": func(s *stage, _ []byte) func() {
		send := s.sender()
		fd, b := s.memfd()
		s.note(unix.Close(fd))
		return func() { send(b) }
	},
	"send/new": func(s *stage, _ []byte) func() {
		send := s.sender()
		return func() {
			fd, b := s.memfd()
			send(b)
			s.munmap(b)
			s.note(unix.Close(fd))
		}
	},
	"send/files": func(s *stage, _ []byte) func() {
		send, buffers := s.sender(), make([][]byte, 1200) // more than a process holds
		for i := range buffers {
			_, buffers[i] = s.memfd()
			send(buffers[i])
		}
		return inTurn(send, buffers...)
	},
}

// rewritten uses a memfd after each write, which ends its entries.
func (s *stage) rewritten(use func([]byte)) (step func()) {
	fd, b := s.memfd()
	one := []byte{1}
	return func() {
		_, err := unix.Pwrite(fd, one, 0)
		s.note(os.NewSyscallError("pwrite", err))
		use(b)
	}
}

func inTurn(use func([]byte), buffers ...[]byte) (step func()) {
	i := 0
	return func() {
		use(buffers[i%len(buffers)])
		i++
	}
}
