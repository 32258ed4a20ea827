package procmap

import (
	"os"
	"runtime"
	"strconv"
)

// Self is where the kernel describes this process. /proc/self will not do: it
// is the main thread's, and has no mappings, descriptors or mounts once that
// thread has ended. A file opened here can be read for as long as the thread
// that opened it lives.
const Self = "/proc/thread-self/"

// Descriptor returns a path that opens the file of fd anew.
func Descriptor(fd int) string { return Self + "fd/" + strconv.Itoa(fd) }

// ReadFile returns a file in [Self], such as "cgroup".
func ReadFile(name string) ([]byte, error) {
	runtime.LockOSThread() // or the thread could pass to a goroutine that ends it
	defer runtime.UnlockOSThread()
	return os.ReadFile(Self + name)
}

// Descriptors lists the open descriptors of this process.
func Descriptors() ([]int, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	dir, err := os.Open(Self + "fd")
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	fds := make([]int, len(names))
	for i, name := range names {
		fds[i], _ = strconv.Atoi(name) // the kernel lists only numbers
	}
	return fds, err
}
