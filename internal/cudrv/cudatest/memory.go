package cudatest

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sort"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/cudrv"
)

const (
	// Device addresses mean nothing to the processor, and the lowest free one is always the next to be used.
	firstAddress = 1 << 60

	// A file's name says which GPU it is on, which process holds it, and its buffer id there.
	// An importer holds another link to the same file, so the memory stays in use until both have let go.
	nameFormat = "%d-%d-%d"
)

// A block is an allocation, the mapping of another process's, or pinned memory.
type block struct {
	cudrv.PointerInfo
	bytes  []byte // nil once it is unmapped
	name   string
	origin string // the exporter's name for it
	opens  int

	readOnly, unreadable bool
}

func (b *block) end() cudrv.Ptr { return b.Base + cudrv.Ptr(b.Size) }

// search returns the index of the first block that ends after p, and whether p lies in it.
func (f *fake) search(p cudrv.Ptr) (i int, found bool) {
	i = sort.Search(len(f.blocks), func(i int) bool { return f.blocks[i].end() > p })
	return i, i < len(f.blocks) && f.blocks[i].Base <= p
}

func (f *fake) find(p cudrv.Ptr) *block {
	if i, found := f.search(p); found {
		return f.blocks[i]
	}
	return nil
}

func (f *fake) Pointer(p cudrv.Ptr) (cudrv.PointerInfo, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.visible == nil {
		return cudrv.PointerInfo{}, cudrv.NotInitialized
	}
	if b := f.find(p); b != nil && b.Kind != cudrv.NotDevice {
		return b.PointerInfo, nil
	}
	return cudrv.PointerInfo{}, nil
}

func (f *fake) BufferIDs(at []cudrv.Ptr, ids []uint64) error {
	for i, p := range at {
		info, err := f.Pointer(p)
		if ids[i] = info.BufferID; err != nil {
			return err
		}
	}
	return nil
}

func (c *context) MemInfo() (free, total int64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.free(), FakeGPUBytes, nil
}

// free is the memory that no living process holds.
func (c *context) free() int64 {
	free, seen := int64(FakeGPUBytes), map[uint64]bool{}
	files, _ := os.ReadDir(c.dir)
	for _, file := range files {
		var gpu, pid, id int
		var stat unix.Stat_t
		if _, err := fmt.Sscanf(file.Name(), nameFormat, &gpu, &pid, &id); err != nil || gpu != c.visible[c.ordinal] ||
			unix.Kill(pid, 0) == unix.ESRCH || unix.Stat(filepath.Join(c.dir, file.Name()), &stat) != nil || seen[stat.Ino] {
			continue
		}
		seen[stat.Ino] = true
		free -= stat.Size
	}
	return free
}

func (c *context) Alloc(size int) (cudrv.Ptr, error) { return c.alloc(cudrv.Plain, size) }

func (c *context) alloc(kind cudrv.Kind, size int) (cudrv.Ptr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	b, err := c.create(kind, size)
	if err != nil {
		return 0, err
	}
	c.insert(b, c.take(size))
	return b.Base, nil
}

// create makes new memory, which has no address yet.
func (c *context) create(kind cudrv.Kind, size int) (*block, error) {
	switch {
	case size <= 0:
		return nil, cudrv.InvalidValue
	case int64(size) > c.free():
		return nil, cudrv.OutOfMemory
	}
	return c.open(kind, c.visible[c.ordinal], func(path string) error {
		if err := os.WriteFile(path, nil, 0o600); err != nil {
			return err
		}
		return os.Truncate(path, int64(size))
	})
}

// open maps the file that create makes.
func (c *context) open(kind cudrv.Kind, gpu int, create func(path string) error) (*block, error) {
	c.lastID++
	b := &block{name: fmt.Sprintf(nameFormat, gpu, os.Getpid(), c.lastID)}
	path := filepath.Join(c.dir, b.name)
	if err := create(path); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	stat, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if b.bytes, err = unix.Mmap(int(file.Fd()), 0, int(stat.Size()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return nil, err
	}
	b.PointerInfo = cudrv.PointerInfo{Kind: kind, Ordinal: c.ordinal, BufferID: c.lastID, Size: len(b.bytes)}
	if kind == cudrv.Plain {
		b.Context = c.ID()
	}
	return b, nil
}

// A span is some addresses.
type span struct {
	base cudrv.Ptr
	size int
}

func (s span) end() cudrv.Ptr { return s.base + cudrv.Ptr(s.size) }

// take returns the lowest free addresses.
func (f *fake) take(size int) cudrv.Ptr {
	s, i := span{firstAddress, size}, 0
	for ; i < len(f.taken) && f.taken[i].base < s.end(); i++ {
		s.base = (f.taken[i].end() + PageSize - 1) &^ (PageSize - 1)
	}
	f.taken = slices.Insert(f.taken, i, s)
	return s.base
}

func (f *fake) giveBack(s span) {
	f.taken = slices.DeleteFunc(f.taken, func(other span) bool { return other == s })
}

func (f *fake) insert(b *block, p cudrv.Ptr) {
	i, _ := f.search(p)
	b.Base, f.blocks = p, slices.Insert(f.blocks, i, b)
}

func (f *fake) remove(b *block) {
	b.bytes, f.blocks = nil, slices.DeleteFunc(f.blocks, func(other *block) bool { return other == b })
	if b.Kind != cudrv.Virtual {
		f.giveBack(span{b.Base, b.Size})
	}
}

func (f *fake) unmap(b *block) error {
	memory := b.bytes
	f.remove(b)
	return errors.Join(unix.Munmap(memory), os.Remove(filepath.Join(f.dir, b.name)))
}

func (c *context) Free(p cudrv.Ptr) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.awaitAll()
	b := c.find(p)
	if b == nil || b.Base != p || b.origin != "" {
		return cudrv.InvalidValue
	}
	return c.unmap(b)
}

func (c *context) ExportIPC(base cudrv.Ptr) (h cudrv.IPCHandle, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	b := c.find(base)
	if b == nil || b.Kind != cudrv.Plain || b.origin != "" {
		return h, cudrv.InvalidValue
	}
	copy(h[:], b.name)
	return h, nil
}

func (c *context) OpenIPC(h cudrv.IPCHandle) (cudrv.Ptr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	origin := string(bytes.TrimRight(h[:], "\x00"))
	var gpu, pid, id int
	switch _, err := fmt.Sscanf(origin, nameFormat, &gpu, &pid, &id); {
	case err != nil, origin != fmt.Sprintf(nameFormat, gpu, pid, id), !c.reaches(gpu):
		return 0, cudrv.InvalidValue
	case pid == os.Getpid():
		return 0, cudrv.InvalidContext
	}
	for _, b := range c.blocks {
		if b.origin == origin && b.Ordinal == c.ordinal {
			b.opens++
			return b.Base, nil
		}
	}
	b, err := c.open(cudrv.Plain, gpu, func(path string) error { return os.Link(filepath.Join(c.dir, origin), path) })
	if err != nil {
		return 0, cudrv.InvalidHandle
	}
	b.origin, b.opens = origin, 1
	c.insert(b, c.take(b.Size))
	return b.Base, nil
}

func (c *context) CloseIPC(p cudrv.Ptr) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.awaitAll()
	b := c.find(p)
	if b == nil || b.Base != p || b.origin == "" {
		return cudrv.InvalidValue
	}
	if b.opens--; b.opens > 0 {
		return nil
	}
	return c.unmap(b)
}

func (c *context) SyncCopies(cudrv.Ptr) error { return nil }

func (c *context) ExportDMABuf(cudrv.Ptr, int) (int, error) { return -1, cudrv.NotSupported }
