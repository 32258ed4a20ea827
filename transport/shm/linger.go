package shm

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// A peer chooses which descriptors it passes, and the last close of a socket
// with SO_LINGER waits as long as its maker likes. So does closing a Unix socket
// that has such a descriptor in its queue. A signal ends that wait.

// interruptAfter is far above what an honest close takes.
const interruptAfter = 5 * time.Millisecond

// guardClose runs a close, and interrupts it if it lingers. SIGURG is the signal
// with which the Go runtime preempts, so every thread expects it at any time.
func guardClose(closeIt func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread, done := unix.Gettid(), make(chan struct{})
	defer close(done)
	defer time.AfterFunc(interruptAfter, func() {
		for {
			_ = unix.Tgkill(unix.Getpid(), thread, unix.SIGURG)
			select {
			case <-done:
				return
			case <-time.After(interruptAfter):
			}
		}
	}).Stop()
	closeIt()
}

// closeForeign closes a descriptor that came from the peer.
func closeForeign(fd int) { guardClose(func() { _ = unix.Close(fd) }) }

// Close closes a socket that the peer has sent to. A duplicate makes the
// last close happen here, and not on a goroutine that was still using it.
func (s *socket) Close() (err error) {
	last := noFD
	_ = s.raw.Control(func(fd uintptr) { last, _ = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	guardClose(func() {
		if err = s.UnixConn.Close(); last != noFD {
			_ = unix.Close(last)
		}
	})
	return err
}
