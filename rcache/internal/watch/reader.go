package watch

// #cgo LDFLAGS: -pthread
// void *pinpool_start_reader(int fd);
import "C"

import "os"

var errNoReader error

func startReader(fd int) (*queue, error) {
	q, err := C.pinpool_start_reader(C.int(fd))
	if q == nil {
		return nil, os.NewSyscallError("pthread_create", err)
	}
	return (*queue)(q), nil
}
