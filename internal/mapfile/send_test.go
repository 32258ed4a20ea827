package mapfile_test

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/shm"
)

const (
	messageLen  = 64 << 10
	descriptors = 5000
)

func check(t *testing.T, errs ...error) {
	if err := errors.Join(errs...); err != nil {
		t.Helper()
		t.Fatal(err)
	}
}

func openMany(t *testing.T, n int) {
	for range n {
		fd, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if errors.Is(err, unix.EMFILE) {
			t.Skip("RLIMIT_NOFILE is too low")
		}
		check(t, err)
		t.Cleanup(func() { _ = unix.Close(fd) })
	}
}

func mapMessage(t *testing.T, fd int) []byte {
	check(t, unix.Ftruncate(fd, messageLen))
	b, err := unix.Mmap(fd, 0, messageLen, unix.PROT_READ, unix.MAP_SHARED)
	check(t, err)
	t.Cleanup(func() { _ = unix.Munmap(b) })
	return b
}

func newMemfd(t *testing.T) int {
	fd, err := unix.MemfdCreate("message", unix.MFD_CLOEXEC)
	check(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}

// mapLost maps a file that has neither a path nor a descriptor.
func mapLost(t *testing.T) []byte {
	f, err := os.CreateTemp("/dev/shm", "pinpool-test-")
	check(t, err)
	b := mapMessage(t, int(f.Fd()))
	check(t, os.Remove(f.Name()), f.Close())
	return b
}

// connect returns a function that sends over shared memory, and gives the path taken.
func connect(t *testing.T) (send func([]byte) transport.Path) {
	ctx, address := t.Context(), filepath.Join(t.TempDir(), "s")
	listener, err := shm.Listen(address, shm.Config{})
	check(t, err)
	defer listener.Close()
	sender, err := shm.Dial(ctx, address, shm.Config{})
	check(t, err)
	receiver, err := listener.Accept(ctx)
	check(t, err)
	t.Cleanup(func() { _, _ = sender.Close(), receiver.Close() })
	in := make([]byte, messageLen)
	return func(b []byte) transport.Path {
		r, err := sender.StartSend(0, transport.Bytes(b))
		check(t, err)
		defer r.Free()
		_, err = receiver.Recv(ctx, 0, in)
		check(t, err)
		status, err := r.Wait(ctx)
		check(t, err)
		return status.Path
	}
}

// sources return the buffer for each of their sends.
var sources = map[string]struct {
	sends  int
	mapped bool
	start  func(t *testing.T) (next func(i int) []byte)
}{
	"a lost file": {100, false, func(t *testing.T) func(int) []byte {
		b := mapLost(t)
		openMany(t, descriptors)
		return func(int) []byte { return b }
	}},
	"a new lost file each time": {400, false, func(t *testing.T) func(int) []byte {
		openMany(t, descriptors)
		return func(int) []byte { return mapLost(t) }
	}},
	"a memfd after each write": {100, true, func(t *testing.T) func(int) []byte {
		openMany(t, descriptors/2)
		fd := newMemfd(t)
		openMany(t, descriptors/2)
		b := mapMessage(t, fd)
		return func(i int) []byte {
			_, err := unix.Pwrite(fd, []byte{byte(i)}, 0)
			check(t, err)
			return b
		}
	}},
	"a new memfd each time": {100, true, func(t *testing.T) func(int) []byte {
		openMany(t, descriptors)
		return func(int) []byte { return mapMessage(t, newMemfd(t)) }
	}},
	"more files than are held": {2400, true, func(t *testing.T) func(int) []byte {
		buffers := make([][]byte, 1200)
		for i := range buffers {
			buffers[i] = mapMessage(t, newMemfd(t))
		}
		rand.New(rand.NewPCG(1, 2)).Shuffle(len(buffers), func(i, j int) { buffers[i], buffers[j] = buffers[j], buffers[i] })
		openMany(t, descriptors)
		return func(i int) []byte { return buffers[i%len(buffers)] }
	}},
	"a new pool chunk each time": {20, true, func(t *testing.T) func(int) []byte {
		buffers := make([][]byte, 20)
		for i := range buffers {
			pool, err := mpool.New(mpool.Config{})
			check(t, err)
			buf, err := pool.Alloc(messageLen)
			check(t, err)
			t.Cleanup(func() { buf.Free(); _ = pool.Close() })
			buffers[i] = buf.Bytes()
		}
		openMany(t, descriptors)
		return func(i int) []byte { return buffers[i] }
	}},
}

// A scan allocates a name for each descriptor, which is how it is counted here.
func TestSendsDoNotScanTheDescriptors(t *testing.T) {
	if testing.Short() {
		t.Skip("takes too long under emulation")
	}
	for name, source := range sources {
		t.Run(name, func(t *testing.T) {
			if testenv.Rerun(t, testenv.Confinement{}) { // for a process that has not searched yet
				return
			}
			send, next := connect(t), source.start(t)
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			for i := range source.sends {
				if path := send(next(i)); (path == transport.PathMapped) != source.mapped {
					t.Fatalf("send %d took the path %v", i, path)
				}
			}
			runtime.ReadMemStats(&after)
			if each := int(after.Mallocs-before.Mallocs) / source.sends; each > descriptors/5 {
				t.Errorf("%d allocations for each send", each)
			}
		})
	}
}
