package mapfile

import (
	"errors"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// ErrChanged reports a file that changed so recently that another change could
// leave the same stamp.
var ErrChanged = errors.New("the file changed within this clock tick")

// A Stamp changes when pages are taken out of a file.
type Stamp struct {
	Changed int64 // the change time, in nanoseconds
	Size    int64
}

// Stamp returns the file's present stamp, in one system call.
func (f *File) Stamp() (Stamp, error) {
	var st unix.Stat_t
	err := unix.Fstat(f.fd, &st)
	return Stamp{st.Ctim.Nano(), st.Size}, os.NewSyscallError("fstat", err)
}

// settledStamp is [File.Stamp] if every later change will give another stamp.
// Where change times move in clock ticks, that is not so until the tick of the
// last change is over.
func (f *File) settledStamp() (Stamp, error) {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now); err != nil {
		return Stamp{}, os.NewSyscallError("clock_gettime", err)
	}
	s, err := f.Stamp()
	if err != nil {
		return Stamp{}, err
	}
	age := time.Duration(now.Nano() - s.Changed)
	settled := age > 0 || f.kind != unix.OVERLAYFS_SUPER_MAGIC && multigrain()
	if s.Changed%int64(time.Second) == 0 && f.kind != unix.TMPFS_MAGIC { // a disk may keep only every other second
		settled = age >= 2*time.Second
	}
	if !settled {
		return Stamp{}, ErrChanged
	}
	return s, nil
}

var probedMultigrain atomic.Pointer[bool]

// multigrain reports whether tmpfs, ext4 and XFS give a file a fine-grained change
// time once someone has looked at it, as they do since Linux 6.13.
func multigrain() bool {
	if answer := probedMultigrain.Load(); answer != nil {
		return *answer
	}
	fd, err := unix.MemfdCreate("pinpool-probe", unix.MFD_CLOEXEC)
	if err != nil {
		return false // for now: the process may only be short of descriptors
	}
	defer unix.Close(fd)
	fine := true
	var last unix.Timespec
	for range 32 { // too many for a clock tick to fall between each pair
		var st unix.Stat_t
		fine = fine && unix.Fchmod(fd, 0o600) == nil && unix.Fstat(fd, &st) == nil && st.Ctim != last
		last = st.Ctim
	}
	probedMultigrain.Store(&fine)
	return fine
}
