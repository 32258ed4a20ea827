package procmap

import (
	"fmt"
	"io"
	"math"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Mounts gives the type of the file system on each device, such as "tmpfs".
type Mounts map[uint64]string

// ParseMounts reads the text of a mountinfo file. The tmpfs that a container
// has at /dev counts as "devtmpfs", since it holds device files.
func ParseMounts(text string) Mounts {
	mounts := Mounts{}
	for line := range strings.Lines(text) {
		before, after, _ := strings.Cut(line, " - ")
		fields := strings.Fields(before)
		var major, minor uint32
		if len(fields) < 5 {
			continue
		}
		if _, err := fmt.Sscanf(fields[2], "%d:%d", &major, &minor); err != nil {
			continue
		}
		device := unix.Mkdev(major, minor)
		kind, _, _ := strings.Cut(after, " ")
		if kind == "tmpfs" && fields[4] == "/dev" {
			mounts[device] = "devtmpfs"
		} else if mounts[device] == "" {
			mounts[device] = kind
		}
	}
	return mounts
}

var mounted struct {
	sync.Mutex
	info   *os.File // mountinfo, which polls as urgent after a mount or unmount
	mounts Mounts   // nil when it has to be read
}

// Filesystem returns the type of the file system that this process has mounted
// from device, or "" if it cannot tell.
func Filesystem(device uint64) string {
	mounted.Lock()
	defer mounted.Unlock()
	if mounted.info == nil {
		if mounted.info = openMountinfo(); mounted.info == nil {
			return ""
		}
	}
	// Virtual devices' numbers are reused, so an old table can be wrong.
	changes := [...]unix.PollFd{{Fd: int32(mounted.info.Fd()), Events: unix.POLLPRI}}
	if n, err := unix.Poll(changes[:], 0); n != 0 || err != nil {
		mounted.mounts = nil
	}
	if mounted.mounts == nil {
		// Through the open file, so that a process that is out of descriptors gets the same answer.
		text, err := io.ReadAll(io.NewSectionReader(mounted.info, 0, math.MaxInt64))
		if err != nil {
			return ""
		}
		mounted.mounts = ParseMounts(string(text))
	}
	return mounted.mounts[device]
}

// openMountinfo prefers the main thread's, since the caller's may have mounts of
// its own. Either stays readable when its thread ends.
func openMountinfo() *os.File {
	for _, path := range []string{"/proc/self/mountinfo", Self + "mountinfo"} {
		// Not os.Open, after which the runtime's poller would take the notices.
		if fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
			return os.NewFile(uintptr(fd), path)
		}
	}
	return nil
}
