package inspect

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/trial"
)

// A target is a file to try. The file itself is only opened for reading. Merely
// pinning a shared page for writing would dirty it and change the file's times,
// so whatever needs O_RDWR uses a nameless scratch file on the same file system.
type target struct {
	file       *os.File
	scratch    *os.File // nil if scratchErr says why
	scratchErr error

	size     int64
	length   int  // of each trial
	writable bool // this user could open the file for writing
	holes    bool // reading through a mapping would fill them
}

const trialBytes = 4 << 20

func openTarget(path string, lockable proc.Limit) (*target, error) {
	// Opening a device or a pipe can itself have an effect.
	info, err := os.Stat(path)
	var fs unix.Statfs_t
	switch err := cmp.Or(err, os.NewSyscallError("statfs", unix.Statfs(path, &fs))); {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file", path)
	case info.Size() == 0:
		return nil, fmt.Errorf("%s is empty, so there is nothing to map", path)
	}
	t := &target{size: info.Size(), writable: unix.Access(path, unix.W_OK) == nil}
	if t.file, err = os.OpenFile(path, os.O_RDONLY|unix.O_NOATIME, 0); errors.Is(err, unix.EPERM) {
		t.file, err = os.Open(path) // only the owner may keep the access time
	}
	if err != nil {
		return nil, err
	}
	page := int64(os.Getpagesize())
	if fs.Type == unix.HUGETLBFS_MAGIC {
		page = fs.Bsize
	}
	// Well under the limit, so that a refusal is about the mapping.
	length := min(t.size, int64(min(lockable/4, trialBytes)))
	t.length = int(max(length/page, 1) * page)
	if fs.Type == unix.TMPFS_MAGIC || fs.Type == unix.HUGETLBFS_MAGIC {
		t.holes = info.Sys().(*syscall.Stat_t).Blocks*512 < t.size
	}
	if path, t.scratchErr = filepath.EvalSymlinks(path); t.scratchErr == nil {
		t.scratch, t.scratchErr = trial.Scratch(filepath.Dir(path), int64(t.length))
	}
	return t, nil
}

func (t *target) close() { _, _ = t.file.Close(), t.scratch.Close() }

// A way is one way to map a file.
type way struct {
	name        string
	prot, flags int
	needsWrite  bool // the file is opened O_RDWR
}

const readWrite = unix.PROT_READ | unix.PROT_WRITE

var (
	anonymous      = way{"anonymous, for comparison", readWrite, unix.MAP_PRIVATE | unix.MAP_ANONYMOUS, false}
	sharedWritable = way{"shared, read-write", readWrite, unix.MAP_SHARED, true}
	sharedReadOnly = way{"shared, read-only, O_RDONLY", unix.PROT_READ, unix.MAP_SHARED, false}

	ways = []way{
		sharedReadOnly,
		{"shared, read-only, O_RDWR", unix.PROT_READ, unix.MAP_SHARED, true},
		sharedWritable,
		{"private, read-only", unix.PROT_READ, unix.MAP_PRIVATE, false},
		{"private, read-write", readWrite, unix.MAP_PRIVATE, false},
		anonymous,
	}
)

// mmap maps the file, or the scratch file in its place.
func (t *target) mmap(w way) (b []byte, scratch bool, err error) {
	f := t.file
	if scratch = w != anonymous && (w.needsWrite || t.holes); scratch {
		if t.scratch == nil {
			return nil, true, t.scratchErr
		}
		f = t.scratch
		if !w.needsWrite {
			if f, err = os.Open(fmt.Sprint("/proc/self/fd/", f.Fd())); err != nil {
				return nil, true, err
			}
			defer f.Close()
		}
	}
	b, err = unix.Mmap(int(f.Fd()), 0, t.length, w.prot, w.flags) // an anonymous mapping ignores the file
	return b, scratch, os.NewSyscallError("mmap", err)
}
