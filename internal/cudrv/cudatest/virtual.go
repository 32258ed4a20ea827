package cudatest

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/cudrv"
)

func (c *context) Reserve(size int) (cudrv.Ptr, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if size <= 0 || size%PageSize != 0 || size > 1<<47 {
		return 0, cudrv.InvalidValue
	}
	return c.take(size), nil
}

func (c *context) Unreserve(p cudrv.Ptr, size int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s := (span{p, size}); slices.Contains(c.taken, s) && c.vacant(s) {
		c.giveBack(s)
		return nil
	}
	return cudrv.InvalidValue
}

func (f *fake) vacant(s span) bool {
	i, _ := f.search(s.base)
	return i == len(f.blocks) || f.blocks[i].Base >= s.end()
}

// mapAt puts the block that get returns at reserved addresses.
func (c *context) mapAt(s span, get func() (*block, error)) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.IndexFunc(c.taken, func(r span) bool { return r.base <= s.base && s.end() <= r.end() })
	if i < 0 || !c.vacant(s) || s.base%PageSize != 0 {
		return cudrv.InvalidValue
	}
	b, err := get()
	if err != nil {
		return err
	}
	b.ReservedBase, b.ReservedSize = c.taken[i].base, c.taken[i].size
	if c.insert(b, s.base); b.Size != s.size {
		_ = c.unmap(b)
		return cudrv.NotSupported
	}
	return nil
}

func (c *context) MapNew(p cudrv.Ptr, size int) error { return c.mapNew(span{p, size}, true) }

func (c *context) mapNew(s span, hasFile bool) error {
	return c.mapAt(s, func() (*block, error) {
		b, err := c.create(cudrv.Virtual, s.size)
		if err == nil {
			b.HasFile = hasFile
		}
		return b, err
	})
}

func (c *context) ExportFile(p cudrv.Ptr) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	b := c.find(p)
	if b == nil || !b.HasFile {
		return -1, cudrv.InvalidValue
	}
	return unix.Open(filepath.Join(c.dir, b.name), unix.O_RDWR|unix.O_CLOEXEC, 0)
}

// MapFile fails if the exporter has unmapped the memory and nobody else has it, where the real driver would not.
func (c *context) MapFile(p cudrv.Ptr, size int, fd uintptr, writable bool) error {
	return c.mapAt(span{p, size}, func() (*block, error) {
		var gpu int
		file := fmt.Sprint("/proc/self/fd/", fd)
		name, _ := os.Readlink(file)
		if _, err := fmt.Sscanf(filepath.Base(name), "%d-", &gpu); err != nil || !c.reaches(gpu) {
			return nil, cudrv.InvalidDevice
		}
		b, err := c.open(cudrv.Virtual, gpu, func(path string) error {
			return unix.Linkat(unix.AT_FDCWD, file, unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW)
		})
		if err != nil {
			return nil, cudrv.InvalidHandle
		}
		b.readOnly = !writable
		return b, nil
	})
}

func (c *context) Access(p cudrv.Ptr) (cudrv.Access, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch b := c.find(p); {
	case b == nil || b.Kind != cudrv.Virtual:
		return 0, cudrv.InvalidValue
	case b.unreadable:
		return cudrv.NoAccess, nil
	case b.readOnly:
		return cudrv.ReadOnly, nil
	}
	return cudrv.ReadWrite, nil
}

func (c *context) Unmap(p cudrv.Ptr, size int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for end := p + cudrv.Ptr(size); p < end; {
		b := c.find(p)
		if b == nil || b.Kind != cudrv.Virtual || b.Base != p || b.end() > end {
			return cudrv.InvalidValue
		}
		if err := c.unmap(b); err != nil {
			return err
		}
		p = b.end()
	}
	return nil
}
