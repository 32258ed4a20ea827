// Package mapfile finds the file behind a mapping, without privilege, and tells
// whether it has changed.
package mapfile

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/procmap"
)

// ErrNotFound reports a mapping whose file has neither a path nor an open descriptor.
var ErrNotFound = errors.New("the mapping's file cannot be found; keep it open or at its path")

// Open opens the regular file that m maps, anew. It looks at m's path and among
// the process's descriptors, and compares device and inode. A shortage of
// descriptors or memory is an error of its own, never [ErrNotFound].
//
// As with any descriptor, closing the result drops the process's fcntl locks on the file.
func Open(m access.Mapping, writable bool) (*os.File, error) {
	if !hasFile(m) {
		return nil, ErrNotFound
	}
	if f := share(idOf(m)); f != nil {
		defer f.Release()
		return reopen(f.fd, m.Path, writable)
	}
	found, err := locate(m)
	if err != nil {
		return nil, err
	}
	defer unix.Close(found)
	return reopen(found, m.Path, writable)
}

func reopen(found int, path string, writable bool) (*os.File, error) {
	mode := unix.O_RDONLY
	if writable {
		mode = unix.O_RDWR
	}
	fd, err := unix.Open(procmap.Descriptor(found), mode|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// hasFile rules out shared anonymous memory, and System V segments, whose inode
// number is an id that a memfd may have too.
func hasFile(m access.Mapping) bool {
	b := m.Backing()
	return (b == access.SharedMemory || b == access.DiskFile) && m.Path != "/dev/zero"
}

// locate returns an O_PATH descriptor of m's file. Such a descriptor needs no
// permission, wakes no driver, and can be closed without dropping locks.
func locate(m access.Mapping) (int, error) {
	if !m.Deleted {
		if fd, err := openIfSame(m.Path, idOf(m)); !errors.Is(err, ErrNotFound) {
			return fd, err
		}
	}
	if theirs, ok := announcedFile(idOf(m)); ok {
		if fd, err := openDescriptor(theirs, idOf(m)); !errors.Is(err, ErrNotFound) {
			return fd, err
		}
	}
	return descriptors.find(m)
}

// openIfSame returns [ErrNotFound] unless path is the file, or the process is short of something.
func openIfSame(path string, id ID) (int, error) {
	fd, err := openPath(path)
	if err != nil {
		return -1, err
	}
	if found, ok := identify(fd); !ok || found != id {
		_ = unix.Close(fd)
		return -1, ErrNotFound
	}
	return fd, nil
}

func openPath(path string) (int, error) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	switch {
	case err == nil:
		return fd, nil
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE), errors.Is(err, unix.ENOMEM):
		return -1, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return -1, ErrNotFound
}

// openDescriptor is openIfSame for a descriptor that is not ours, and may be closed at any time.
func openDescriptor(theirs int, id ID) (int, error) {
	if found, ok := identify(theirs); !ok || found != id {
		return -1, ErrNotFound
	}
	return openIfSame(procmap.Descriptor(theirs), id)
}

// identify reports false unless fd is a regular file.
func identify(fd int) (ID, bool) {
	var st unix.Stat_t
	if unix.Fstat(fd, &st) != nil {
		return ID{}, false
	}
	return ID{st.Dev, st.Ino}, st.Mode&unix.S_IFMT == unix.S_IFREG
}
