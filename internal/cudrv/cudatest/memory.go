package cudatest

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/rcache"
)

const (
	// Device addresses mean nothing to the processor, and the lowest free one is always the next to be used.
	firstAddress = 1 << 60
	gpuPageSize  = 2 << 20

	// A file's name says which GPU it is on, which process holds it, and its buffer id there.
	// An importer holds another link to the same file, so the memory stays in use until both have let go.
	nameFormat = "%d-%d-%d"
)

// A block is an allocation, or the mapping of another process's.
type block struct {
	cudrv.PointerInfo
	bytes  []byte // nil once it is unmapped
	name   string
	origin string // the exporter's name for it
	opens  int
}

func (b *block) end() cudrv.Ptr { return b.Base + cudrv.Ptr(b.Size) }

func (f *fake) find(p cudrv.Ptr) *block {
	for _, b := range f.blocks {
		if b.Base <= p && p < b.end() {
			return b
		}
	}
	return nil
}

func (f *fake) Pointer(p cudrv.Ptr) (cudrv.PointerInfo, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.visible == nil {
		return cudrv.PointerInfo{}, cudrv.NotInitialized
	}
	if b := f.find(p); b != nil {
		return b.PointerInfo, nil
	}
	return cudrv.PointerInfo{}, nil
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
	switch {
	case size <= 0:
		return 0, cudrv.InvalidValue
	case int64(size) > c.free():
		return 0, cudrv.OutOfMemory
	}
	b, err := c.place(kind, c.visible[c.ordinal], func(path string) error {
		if err := os.WriteFile(path, nil, 0o600); err != nil {
			return err
		}
		return os.Truncate(path, int64(size))
	})
	if err != nil {
		return 0, err
	}
	return b.Base, nil
}

// place maps the file that create makes, and gives it an address.
func (c *context) place(kind cudrv.Kind, gpu int, create func(path string) error) (*block, error) {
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
	b.PointerInfo = cudrv.PointerInfo{Kind: kind, Ordinal: c.ordinal, BufferID: c.lastID, Base: firstAddress, Size: len(b.bytes)}
	i := 0
	for ; i < len(c.blocks) && c.blocks[i].Base < b.end(); i++ {
		b.Base = (c.blocks[i].end() + gpuPageSize - 1) &^ (gpuPageSize - 1)
	}
	c.blocks = slices.Insert(c.blocks, i, b)
	return b, nil
}

func (f *fake) unmap(b *block) error {
	f.blocks = slices.DeleteFunc(f.blocks, func(other *block) bool { return other == b })
	memory := b.bytes
	b.bytes = nil
	if err := unix.Munmap(memory); err != nil {
		return err
	}
	return os.Remove(filepath.Join(f.dir, b.name))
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
	case err != nil, origin != fmt.Sprintf(nameFormat, gpu, pid, id), !slices.Contains(c.visible, gpu):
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
	b, err := c.place(cudrv.Plain, gpu, func(path string) error { return os.Link(filepath.Join(c.dir, origin), path) })
	if err != nil {
		return 0, cudrv.InvalidHandle
	}
	b.origin, b.opens = origin, 1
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

type pin struct {
	rcache.Range
	readOnly bool
}

func (p pin) overlaps(r rcache.Range) bool { return p.Addr < r.End() && r.Addr < p.End() }

func (c *context) Pin(addr uintptr, size int, readOnly bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := rcache.Range{Addr: addr, Len: uintptr(size)}
	if slices.ContainsFunc(c.pins, func(p pin) bool { return p.overlaps(r) }) {
		return cudrv.AlreadyPinned
	}
	for addr < r.End() {
		m, err := access.Query(addr)
		if err != nil || m.Prot&access.ProtRead == 0 || m.Prot&access.ProtWrite == 0 && !readOnly {
			return cudrv.InvalidValue
		}
		addr = m.End
	}
	c.pins = append(c.pins, pin{r, readOnly})
	return nil
}

func (c *context) Unpin(addr uintptr) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.awaitAll()
	i := slices.IndexFunc(c.pins, func(p pin) bool { return p.Addr == addr })
	if i < 0 {
		return cudrv.NotPinned
	}
	c.pins = slices.Delete(c.pins, i, i+1)
	return nil
}

// pinned reports whether host is pinned, or why the driver would not copy it.
func (f *fake) pinned(host []byte, write bool) (bool, error) {
	r := rcache.RangeOf(host)
	for _, p := range f.pins {
		if !p.overlaps(r) {
			continue
		}
		if !p.Contains(r) || write && p.readOnly {
			return false, cudrv.InvalidValue
		}
		return true, nil
	}
	return false, nil
}
