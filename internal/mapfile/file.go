package mapfile

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
)

// ErrLimit reports that the process holds as many files as it may.
var ErrLimit = errors.New("too many mapped files are held")

// An ID names a file for as long as the file exists.
type ID struct{ Device, Inode uint64 }

func idOf(m access.Mapping) ID { return ID{m.Device, m.Inode} }

// A File keeps a mapped file in existence, so that no other file gets its ID.
// All holders of a file share one descriptor.
type File struct {
	ID
	fd   int
	kind int64 // of its file system, as in unix.Statfs_t
	refs int   // guarded by held
}

var held = struct {
	sync.Mutex
	files map[ID]*File
}{files: map[ID]*File{}}

// maxFiles leaves most descriptors to the application.
func maxFiles() int {
	limit := unix.Rlimit{Cur: 1024}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // on failure the usual limit stands
	return int(min(limit.Cur/4, 1024))
}

// Hold returns the file that m maps, and a stamp that moves when the file loses
// a page. The caller must release the file.
//
// Until the stamp moves, any shared mapping with m's ID and protection shows the
// same pages. Where that cannot be told, the error is [ErrFilesystem] or [ErrChanged].
func Hold(m access.Mapping) (*File, Stamp, error) {
	switch {
	case !hasFile(m):
		return nil, Stamp{}, ErrNotFound
	case !mayBeTrusted(m.Filesystem):
		return nil, Stamp{}, ErrFilesystem
	}
	f, err := hold(m)
	if errors.Is(err, ErrNotFound) && hasOtherID(m) {
		err = ErrFilesystem
	}
	if err != nil {
		return nil, Stamp{}, err
	}
	stamp, err := f.settledStamp()
	// After the stamp, which shows any copy-up from here on.
	if f.kind == unix.OVERLAYFS_SUPER_MAGIC && !inOneLayer(f, m) {
		err = ErrFilesystem
	}
	if err != nil {
		f.Release()
		return nil, Stamp{}, err
	}
	return f, stamp, nil
}

func hold(m access.Mapping) (*File, error) {
	if f := share(idOf(m)); f != nil {
		return f, nil
	}
	fd, err := locate(m)
	if err != nil {
		return nil, err
	}
	f, err := adopt(idOf(m), fd)
	if err != nil || f.fd != fd {
		_ = unix.Close(fd)
	}
	return f, err
}

// share returns the file if it is held already, with one more holder.
func share(id ID) *File {
	held.Lock()
	defer held.Unlock()
	f := held.files[id]
	if f != nil {
		f.refs++
	}
	return f
}

// adopt holds the file of fd. It keeps fd unless another goroutine was faster.
func adopt(id ID, fd int) (*File, error) {
	kind, err := trustedFilesystem(fd)
	if err != nil {
		return nil, err
	}
	held.Lock()
	defer held.Unlock()
	f := held.files[id]
	if f == nil {
		if len(held.files) >= maxFiles() {
			return nil, ErrLimit
		}
		f = &File{ID: id, fd: fd, kind: kind}
		held.files[id] = f
	}
	f.refs++
	return f, nil
}

// Release undoes one [Hold].
func (f *File) Release() {
	held.Lock()
	f.refs--
	last := f.refs == 0
	if last {
		delete(held.files, f.ID)
	}
	held.Unlock()
	if last {
		_ = unix.Close(f.fd) // may free a deleted file, which takes long
	}
}
