package rcache_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/rcache"
)

var differentialSeeds = flag.Int("seeds", 0, "how many programs TestDifferential runs, if not a few seconds' worth")

const (
	slotPages  = 8
	filePages  = 32
	slotsBegin = 1 << 38 // far from where the kernel puts mappings
)

// A slot is a stretch of addresses with a gap on each side.
type slot struct {
	b []byte
	// pieced says that separate calls made its mappings. Whether the kernel joins
	// those is its own choice, and a watch changes it, so mremap takes one page of them.
	pieced bool
}

// A program changes its memory at random, and writes down what each system call gave.
// Its choices depend only on its seed and on those results.
type program struct {
	t      *testing.T
	random *rand.Rand
	cache  *holder // nil in the run without one
	held   []rcache.Handle[pipe]
	trace  []string

	slots     [3]slot
	files     []file
	heap      []byte // from the program break at the start to the present one
	lastValue byte
}

type file struct{ readOnly, writable int }

func (p *program) note(err error, call string, args ...any) bool {
	p.trace = append(p.trace, fmt.Sprintf("%s%v: %v", call, args, err))
	return err == nil
}

func oneOf[T any](p *program, choices ...T) T { return choices[p.random.IntN(len(choices))] }

func (p *program) anySlot() *slot { return &p.slots[p.random.IntN(len(p.slots))] }

// part favours the start, so that calls often meet the same pages.
func (p *program) part(b []byte) []byte {
	n := len(b) / page
	from := oneOf(p, 0, p.random.IntN(n))
	return pages(b, from, from+1+p.random.IntN(n-from))
}

func (p *program) anyPart() []byte { return p.part(p.anySlot().b) }

func (p *program) mapOver(b []byte) {
	prot, flags, fd, offset := oneOf(p, rw, rw, unix.PROT_NONE), anon, -1, 0
	if p.random.IntN(3) == 0 {
		f := oneOf(p, p.files...)
		prot, flags = oneOf(p, rw, ro), oneOf(p, unix.MAP_SHARED, unix.MAP_SHARED, unix.MAP_PRIVATE)
		fd, offset = oneOf(p, f.writable, f.writable, f.readOnly), oneOf(p, 0, page)
	}
	_, err := unix.MmapPtr(fd, int64(offset), pointer(b), uintptr(len(b)), prot, flags|unix.MAP_FIXED)
	p.note(err, "mmap", rcache.RangeOf(b), prot, flags, offset)
}

func (p *program) empty(s *slot) {
	unmap(p.t, s.b)
	s.pieced = false
}

func (p *program) mapSlot() {
	s := p.anySlot()
	p.empty(s)
	p.mapOver(pages(s.b, 0, oneOf(p, slotPages, slotPages, slotPages/2)))
}

func (p *program) mapPart() {
	s := p.anySlot()
	s.pieced = true
	p.mapOver(p.part(s.b))
}

func (p *program) munmap() {
	b := p.anyPart()
	p.note(unix.MunmapPtr(pointer(b), uintptr(len(b))), "munmap", rcache.RangeOf(b))
}

func (p *program) mprotect() {
	b, prot := p.anyPart(), oneOf(p, rw, rw, rw, ro, unix.PROT_NONE)
	p.note(unix.Mprotect(b, prot), "mprotect", rcache.RangeOf(b), prot)
}

func (p *program) madvise() {
	b := p.anyPart()
	advice := oneOf(p, unix.MADV_DONTNEED, unix.MADV_DONTNEED, unix.MADV_FREE, unix.MADV_REMOVE, unix.MADV_DONTFORK, unix.MADV_DOFORK)
	p.note(unix.Madvise(b, advice), "madvise", rcache.RangeOf(b), advice)
}

func (p *program) mremap() {
	from, to := p.anySlot(), p.anySlot()
	b := p.part(from.b)
	if from.pieced {
		b = b[:page]
	}
	call := func(n, flags int, target unsafe.Pointer) bool {
		_, err := unix.MremapPtr(pointer(b), uintptr(len(b)), target, uintptr(n), flags)
		return p.note(err, "mremap", rcache.RangeOf(b), n, flags, target)
	}
	const move = unix.MREMAP_MAYMOVE | unix.MREMAP_FIXED
	switch n := (1 + p.random.IntN(slotPages)) * page; {
	case from == to:
		if n = min(n, cap(b)); call(n, 0, nil) && n > len(b) && n < cap(b) {
			_, err := access.Query(rcache.RangeOf(b).Addr + uintptr(n))
			from.pieced = from.pieced || err == nil // it has grown up to another
		}
	case n != len(b):
		p.empty(to)
		call(n, move, pointer(to.b))
	default: // since Linux 6.17 this kind takes several mappings, but not watched ones
		p.empty(to)
		b = b[:page]
		call(page, move|oneOf(p, 0, unix.MREMAP_DONTUNMAP), pointer(to.b))
	}
}

func brk(addr uintptr) uintptr {
	now, _, _ := unix.RawSyscall(unix.SYS_BRK, addr, 0, 0)
	return now
}

// moveBreak also grows the heap by mremap for a moment, which fails if it is in pieces.
func (p *program) moveBreak() {
	start, n := uintptr(pointer(p.heap)), (1+p.random.IntN(slotPages))*page
	p.note(nil, "brk", n, brk(start+uintptr(n))-start)
	p.heap = p.heap[:n]
	_, err := unix.MremapPtr(pointer(p.heap), uintptr(n), nil, uintptr(n+page), 0)
	if p.note(err, "mremap the heap") {
		unmap(p.t, p.heap[n:n+page])
	}
	p.use(p.part(p.heap))
}

func (p *program) changeFile() {
	fd, offset := oneOf(p, p.files...).writable, int64(p.random.IntN(slotPages)*page)
	switch p.random.IntN(3) {
	case 0:
		p.note(unix.Ftruncate(fd, offset), "ftruncate", offset)
		check(p.t, unix.Ftruncate(fd, int64(filePages*page)))
	case 1:
		p.note(unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, int64(page)), "fallocate", offset)
	}
	p.lastValue++
	_, err := unix.Pwrite(fd, []byte{p.lastValue}, offset)
	p.note(err, "pwrite", offset)
}

// usable stores to the first pages of b that can be registered, and returns them.
// A private page has to be written first, or a pipe would hold the one that it is
// still to be copied from.
func (p *program) usable(b []byte) []byte {
	p.lastValue++
	for i := 0; i < len(b); i += page {
		addr := rcache.RangeOf(b[i:]).Addr
		m, err := access.Query(addr)
		switch {
		case err != nil, m.Inode != 0 && m.Offset+uint64(addr-m.Start) >= uint64(filePages*page):
			return b[:i]
		case m.Prot&access.ProtWrite != 0:
			b[i] = p.lastValue
		case !m.Shared || m.Prot&access.ProtRead == 0:
			return b[:i]
		}
	}
	return b
}

func (p *program) use(b []byte) {
	b, keep := p.usable(b), p.random.IntN(8) == 0
	p.note(nil, "use", len(b), pointer(b), keep)
	if p.cache == nil || len(b) == 0 {
		return
	}
	if err := p.cache.compare(b); err != nil {
		p.t.Fatalf("%v, after:\n%s", err, strings.Join(p.trace, "\n"))
	}
	if keep && len(p.held) < 4 {
		p.held = append(p.held, p.cache.hold(b, access.ReadOnly))
	}
}

func (p *program) useAny() { p.use(p.anyPart()) }

func (p *program) letGo() {
	for i := range p.held {
		p.held[i].Release()
	}
	p.held = nil
	if b := p.anyPart(); p.note(nil, "invalidate", rcache.RangeOf(b)) && p.cache != nil {
		rcache.Invalidate(rcache.RangeOf(b))
	}
}

func (p *program) run(seed uint64) []string {
	p.random = rand.New(rand.NewPCG(seed, 0))
	for i := range p.slots {
		p.slots[i].b = unsafe.Slice((*byte)(address(uintptr(slotsBegin+2*i*slotPages*page))), slotPages*page)
		p.mapOver(p.slots[i].b)
		defer p.empty(&p.slots[i])
	}
	oldBreak := brk(0)
	defer brk(oldBreak)
	p.heap = unsafe.Slice((*byte)(address((oldBreak+uintptr(page-1))&^uintptr(page-1))), (slotPages+1)*page)
	defer p.letGo()
	for range 150 {
		oneOf(p, p.mapSlot, p.mapSlot, p.mapPart, p.munmap, p.mprotect, p.mprotect, p.mprotect, p.madvise, p.madvise,
			p.mremap, p.mremap, p.mremap, p.moveBreak, p.changeFile, p.letGo,
			p.useAny, p.useAny, p.useAny, p.useAny, p.useAny, p.useAny, p.useAny)()
	}
	return p.trace
}

func openTwice(t *testing.T, path string) file {
	f := mappedFile{t: t, path: path}
	check(t, os.Truncate(path, int64(filePages*page)))
	return file{f.open(unix.O_RDONLY), f.open(unix.O_RDWR)}
}

// TestDifferential runs each program without a cache and with one.
func TestDifferential(t *testing.T) {
	// It moves the program break behind the C library's back.
	if *differentialSeeds == 0 && testenv.Rerun(t, testenv.Confinement{}) {
		return
	}
	path := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(path, nil, 0o600))
	files := []file{openTwice(t, path), openTwice(t, fmt.Sprint("/proc/self/fd/", newMemfd(t, 0)))}
	c := newHolder(t)
	for seed := range uint64(max(rounds(300), *differentialSeeds)) {
		want := (&program{t: t, files: files}).run(seed)
		got := (&program{t: t, files: files, cache: &c}).run(seed)
		c.Trim()
		for i := range want {
			if got[i] != want[i] {
				t.Fatalf("seed %d:\n%s\nbut without a cache the last is\n%s", seed, strings.Join(got[:i+1], "\n"), want[i])
			}
		}
	}
	s := c.Stats()
	t.Logf("%d hits, %d misses, %d invalidations; uncached: %v", s.Hits, s.Misses, s.Invalidations, s.Uncached)
	if s.WatchErr == nil && (s.Hits == 0 || s.Invalidations == 0) {
		t.Error("the programs did not exercise the cache")
	}
}
