package watch

import (
	"fmt"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From <linux/userfaultfd.h>.
const (
	userModeOnly = 1
	apiVersion   = 0xaa

	featureRemap  = 1 << 2
	featureRemove = 1 << 3
	featureUnmap  = 1 << 6

	modeWriteProtect = 1 << 1

	ioctlAPI          = 0xc018aa3f
	ioctlRegister     = 0xc020aa00
	ioctlUnregister   = 0x8010aa01
	ioctlWriteProtect = 0xc018aa06
)

// arguments is large enough for each of the ioctls.
type arguments [4]uint64

// A source is a userfaultfd and the queue that its reader fills. It lasts as
// long as the process.
type source struct {
	fd    int
	queue *queue
}

func openSource() (*source, error) {
	if errNoReader != nil {
		return nil, errNoReader
	}
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC|unix.O_NONBLOCK|userModeOnly, 0, 0)
	if errno != 0 {
		return nil, fmt.Errorf("userfaultfd: %w; allow it in the seccomp profile, or declare the memory", errno)
	}
	s := &source{fd: int(fd)}
	err := s.ioctl("UFFDIO_API", ioctlAPI, arguments{apiVersion, featureRemap | featureRemove | featureUnmap})
	if err == nil {
		s.queue, err = startReader(s.fd)
	}
	if err != nil {
		_ = unix.Close(s.fd)
		return nil, err
	}
	return s, nil
}

func (s *source) ioctl(name string, request uintptr, args arguments) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(s.fd), request, uintptr(unsafe.Pointer(&args))); errno != 0 {
		return os.NewSyscallError(name, errno)
	}
	return nil
}

// register asks for events only: no page is ever protected, so none faults.
func (s *source) register(start, end uintptr) error {
	return s.ioctl("UFFDIO_REGISTER", ioctlRegister, arguments{uint64(start), uint64(end - start), modeWriteProtect})
}

// unregister stops watching [start, end), and reports false if some of it is not
// ours. Many kernels would also take a mapping from another userfaultfd, but none
// lets us register such a mapping.
func (s *source) unregister(start, end uintptr) bool {
	return s.register(start, end) == nil &&
		s.ioctl("UFFDIO_UNREGISTER", ioctlUnregister, arguments{uint64(start), uint64(end - start)}) == nil
}

// quiet reports whether the reader has taken the event of every change so far.
// The kernel frees an address before it sends the event, and in between it
// answers this empty request with EAGAIN in place of EINVAL.
func (s *source) quiet() bool {
	_, _, errno := syscall.RawSyscall6(unix.SYS_IOCTL, uintptr(s.fd), ioctlWriteProtect, uintptr(unsafe.Pointer(&noRange)), 0, 0, 0)
	return errno == unix.EINVAL
}

var noRange arguments
