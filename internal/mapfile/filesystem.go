package mapfile

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
)

// ErrFilesystem reports a file whose ID and stamp are not known to follow its pages.
var ErrFilesystem = errors.New("the file system can replace a file's pages unseen")

// A file system is trusted only if TestFilesystems in package rcache covers it.
// Btrfs is not: a mapping of a file and one of its snapshot have the same ID.

// mayBeTrusted goes by the name in the mount table, which is empty for a memfd.
// It is needed beside the magic number, since 9p passes on that of its server.
func mayBeTrusted(name string) bool {
	switch name {
	case "", "tmpfs", "devtmpfs", "rootfs", "ext2", "ext3", "ext4", "xfs", "overlay":
		return true
	}
	return false
}

// trustedFilesystem returns the magic number of fd's file system, if that is trusted.
func trustedFilesystem(fd int) (int64, error) {
	var fs unix.Statfs_t
	if err := unix.Fstatfs(fd, &fs); err != nil {
		return 0, os.NewSyscallError("fstatfs", err)
	}
	switch fs.Type {
	case unix.TMPFS_MAGIC, unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC:
		return fs.Type, nil
	case unix.OVERLAYFS_SUPER_MAGIC:
		if fs.Files != 0 { // the figure is the top layer's, and Btrfs has none
			return fs.Type, nil
		}
	}
	return 0, ErrFilesystem
}

// hasOtherID reports whether m's file is at its path, on a file system where stat
// can name it otherwise than the mapping does. An overlay does so before Linux
// 6.8, and where its layers' inode numbers can collide.
func hasOtherID(m access.Mapping) bool {
	var fs unix.Statfs_t
	return !m.Deleted && unix.Statfs(m.Path, &fs) == nil &&
		(fs.Type == unix.OVERLAYFS_SUPER_MAGIC || fs.Type == unix.BTRFS_SUPER_MAGIC)
}

// inOneLayer reports whether all mappings like m of the overlay file f are of the
// layer that its stamp comes from.
//
// A file that has been copied up has two sets of pages under one ID: whatever
// was opened before still maps the lower layer's. Nothing tells the two apart.
func inOneLayer(f *File, m access.Mapping) bool {
	if originOf(f.fd) == upperLayer {
		return true
	}
	dir, err := unix.Open(filepath.Dir(m.Path), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(dir)
	// A hard link that is copied up becomes another file, but its mappings keep the
	// old ID. So f counts only if it is the one at m's path.
	var file unix.Statx_t
	if m.Deleted || unix.Statx(dir, filepath.Base(m.Path), unix.AT_SYMLINK_NOFOLLOW, unix.STATX_INO|unix.STATX_NLINK, &file) != nil ||
		(ID{unix.Mkdev(file.Dev_major, file.Dev_minor), file.Ino}) != f.ID {
		return false
	}
	if m.Prot&access.ProtWrite != 0 { // opening it for writing has copied it up
		return true
	}
	// A copy-up takes the directory along, and a directory that lies in several
	// layers has one link.
	var st unix.Stat_t
	return file.Nlink == 1 && file.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0 &&
		originOf(dir) == lowerLayer && unix.Fstat(dir, &st) == nil && st.Nlink > 1
}

// A layer is where a file or directory of an overlay was made.
type layer uint8

const (
	unknownLayer layer = iota
	lowerLayer
	upperLayer
)

// originOf reads the layer from the file handle, which is overlayfs's format on disk too.
func originOf(fd int) layer {
	const (
		atHandleFID                = 0x200
		handleType, magic, isUpper = 0xf8, 0xfb, 1 << 2
		magicAt, flagsAt           = 4, 6
	)
	h, _, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH|atHandleFID)
	switch {
	case err != nil || h.Type() != handleType || h.Size() <= flagsAt || h.Bytes()[magicAt] != magic:
		return unknownLayer
	case h.Bytes()[flagsAt]&isUpper != 0:
		return upperLayer
	}
	return lowerLayer
}
