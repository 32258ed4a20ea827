package main

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache"
)

// A crowd is what a process has many of.
type crowd string

const (
	descriptors crowd = "descriptors"
	mappings    crowd = "mappings"
	entries     crowd = "entries"
)

// crowds holds each workload among 10,000 of something against the same among 10.
func (t *table) crowds() {
	for _, w := range slices.Sorted(maps.Keys(workloads)) {
		for _, c := range []crowd{descriptors, mappings, entries} {
			few := job{Bench: crowdBench, Peer: pinpool, Workload: w, Crowd: c, Count: 10}
			many := few
			many.Count = 10_000
			t.add(name("crowd", w, c), latency, 3, many, few)
		}
	}
}

// A stage is a process in which a workload runs. Its end frees what the stage takes.
// The first error is kept, and ends the measurement.
type stage struct {
	ctx    context.Context
	counts map[crowd]int
	err    error
}

func (s *stage) note(errs ...error) {
	if s.err == nil {
		s.err = errors.Join(errs...)
	}
}

func measureInCrowd(ctx context.Context, j job, quick bool) (f figures, err error) {
	s := &stage{ctx: ctx, counts: map[crowd]int{j.Crowd: j.Count}}
	// The workload's own descriptors lie in the middle, where no guess finds them.
	s.openDescriptors(s.counts[descriptors] / 2)
	step := workloads[j.Workload](s, s.mapAmongOthers())
	s.openDescriptors(s.counts[descriptors] / 2)

	batch, limit := 0, 30*time.Millisecond
	if quick {
		limit /= 10
	}
	for start := time.Now(); s.err == nil && time.Since(start) < limit; batch++ {
		step()
	}
	if s.err != nil {
		return f, s.err
	}
	f.LatencyNS, err = timeCalls(batch, func() error { step(); return s.err })
	return f, err
}

func (s *stage) openDescriptors(n int) {
	for ; n > 0 && s.err == nil; n-- {
		_, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		s.note(os.NewSyscallError("open", err))
	}
}

const (
	messageLen = 64 << 10
	readWrite  = unix.PROT_READ | unix.PROT_WRITE
)

var pageLen = os.Getpagesize()

// mmap is not unix.Mmap, whose table of mappings would be measured too.
func (s *stage) mmap(fd, n, prot, flags int) []byte {
	if s.err != nil {
		return nil
	}
	p, err := unix.MmapPtr(fd, 0, nil, uintptr(n), prot, flags)
	if s.note(os.NewSyscallError("mmap", err)); err != nil {
		return nil
	}
	return unsafe.Slice((*byte)(p), n)
}

func (s *stage) munmap(b []byte) {
	s.note(os.NewSyscallError("munmap", unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(b)), uintptr(len(b)))))
}

// mapAmongOthers makes the crowd of mappings, side by side, and returns a private
// buffer in their middle. That is where a watch costs most.
func (s *stage) mapAmongOthers() []byte {
	side := (s.counts[mappings]/2 + 1) * pageLen // with a gap at its end
	all := s.mmap(-1, 2*side+messageLen, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if s.err != nil {
		return nil
	}
	for at := 0; at < len(all); at += 2 * pageLen {
		s.note(unix.Mprotect(all[at:][:pageLen], unix.PROT_READ))
	}
	b := all[side:][:messageLen]
	s.note(unix.Mprotect(b, readWrite))
	s.munmap(all[:pageLen])
	s.munmap(all[len(all)-pageLen:])
	return b
}

func (s *stage) memfd() (fd int, b []byte) {
	fd, err := unix.MemfdCreate("crowd", unix.MFD_CLOEXEC)
	s.note(os.NewSyscallError("memfd_create", err), unix.Ftruncate(fd, messageLen))
	return fd, s.mmap(fd, messageLen, readWrite, unix.MAP_SHARED)
}

func (s *stage) declared(n int) []byte {
	b := s.mmap(-1, n, readWrite, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	_, err := rcache.Declare(rcache.RangeOf(b))
	s.note(err)
	return b
}

type freeRegistrar struct{}

func (freeRegistrar) Register(rcache.Region, access.Flags) (int, error) { return 0, nil }
func (freeRegistrar) Deregister(int) error                              { return nil }

// cache returns a function that acquires and releases. The cache has room for one
// entry beside the crowd, whose nth is held with the given rights.
func (s *stage) cache(cfg rcache.Config, flags access.Flags, nth func(int) []byte) (use func([]byte)) {
	cfg.MaxEntries += s.counts[entries] + 1
	c, err := rcache.New(freeRegistrar{}, cfg)
	s.note(err)
	for i := 0; i < s.counts[entries] && s.err == nil; i++ {
		_, err := c.Acquire(nth(i), flags)
		s.note(err)
	}
	return func(b []byte) {
		h, err := c.Acquire(b, flags)
		h.Release()
		s.note(err)
	}
}

// cacheOfPages is cache with a page for each entry of the crowd.
func (s *stage) cacheOfPages(cfg rcache.Config) (use func([]byte)) {
	b := s.declared((s.counts[entries] + 1) * pageLen)
	return s.cache(cfg, access.ReadOnly, func(i int) []byte { return b[i*pageLen:][:pageLen] })
}

// sender returns a function that sends within this process. The crowd of entries
// comes from sending one file at as many addresses.
func (s *stage) sender() (send func([]byte)) {
	near, far, err := connect(s.ctx)
	s.note(err)
	in := make([]byte, messageLen)
	send = func(b []byte) {
		if s.err == nil {
			s.note(pass(s.ctx, near, far, 0, b, in))
		}
	}
	fd, _ := s.memfd()
	for range s.counts[entries] {
		send(s.mmap(fd, messageLen, unix.PROT_READ, unix.MAP_SHARED))
	}
	return send
}
