// Package mapfile finds the file behind a mapping, without privilege, and tells
// whether it has changed.
package mapfile

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
)

// ErrNotFound reports a mapping whose file has neither a path nor an open descriptor.
var ErrNotFound = errors.New("the mapping's file cannot be found; keep it open or at its path")

const descriptors = "/proc/self/fd/"

// Open opens the regular file that m maps, anew. It looks at m's path and then
// among the process's descriptors, and compares device and inode.
//
// As with any descriptor, closing the result drops the process's fcntl locks on the file.
func Open(m access.Mapping, writable bool) (*os.File, error) {
	found, err := locate(m)
	if err != nil {
		return nil, err
	}
	defer unix.Close(found)
	mode := unix.O_RDONLY
	if writable {
		mode = unix.O_RDWR
	}
	fd, err := unix.Open(descriptors+strconv.Itoa(found), mode|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: m.Path, Err: err}
	}
	return os.NewFile(uintptr(fd), m.Path), nil
}

// locate returns an O_PATH descriptor of m's file. Such a descriptor needs no
// permission, wakes no driver, and can be closed without dropping locks.
func locate(m access.Mapping) (int, error) {
	// A System V segment's inode number is its id, which a memfd may have too.
	if b := m.Backing(); b != access.SharedMemory && b != access.DiskFile || m.Path == "/dev/zero" {
		return -1, ErrNotFound
	}
	if !m.Deleted {
		if fd, ok := openIfSame(m.Path, m); ok {
			return fd, nil
		}
	}
	if theirs, ok := announcedFile(ID{m.Device, m.Inode}); ok {
		if fd, ok := openIfSame(descriptors+strconv.Itoa(theirs), m); ok {
			return fd, nil
		}
	}
	dir, err := os.Open(descriptors)
	if err != nil {
		return -1, fmt.Errorf("looking for the mapping's file: %w", err)
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	if err != nil {
		return -1, fmt.Errorf("looking for the mapping's file: %w", err)
	}
	for _, name := range names {
		if theirs, err := strconv.Atoi(name); err == nil && isFileOf(theirs, m) {
			if fd, ok := openIfSame(descriptors+name, m); ok {
				return fd, nil
			}
		}
	}
	return -1, ErrNotFound
}

func openIfSame(path string, m access.Mapping) (int, bool) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, false
	}
	if !isFileOf(fd, m) {
		_ = unix.Close(fd)
		return -1, false
	}
	return fd, true
}

func isFileOf(fd int, m access.Mapping) bool {
	var st unix.Stat_t
	return unix.Fstat(fd, &st) == nil && st.Mode&unix.S_IFMT == unix.S_IFREG && st.Dev == m.Device && st.Ino == m.Inode
}
