package transporttest

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/mpool"
)

// Kind is a kind of host memory.
type Kind string

// The kinds.
const (
	Heap        Kind = "heap"
	Anonymous   Kind = "anon"
	Pool        Kind = "pool"
	Shm         Kind = "shm"    // a file in /dev/shm, whose descriptor is closed
	ShmReadOnly Kind = "shm-ro" // the same, opened O_RDONLY and mapped PROT_READ
	ShmPrivate  Kind = "shm-private"
	Memfd       Kind = "memfd" // the program's own, unsealed, with its descriptor open
	SystemV     Kind = "sysv"
	Disk        Kind = "disk-ro" // a shared read-only mapping of a file on disk
)

// Kinds lists them all.
var Kinds = []Kind{Heap, Anonymous, Pool, Shm, ShmReadOnly, ShmPrivate, Memfd, SystemV, Disk}

// Writable reports whether the kind can be received into.
func (k Kind) Writable() bool { return k != ShmReadOnly && k != Disk }

// ErrNoDisk says that the machine has no writable directory outside memory.
var ErrNoDisk = errors.New("no temporary directory is on a disk")

// Store makes buffers of every kind. Child processes get a copy, whose files
// their parent removes however they end.
type Store struct {
	ShmDir, DiskDir string
	Push            bool

	once sync.Once
	pool *mpool.Pool
	err  error
	kept []Buffer
}

func newStore(t *testing.T, push bool) *Store {
	s := &Store{ShmDir: OpenDir(t, "/dev/shm"), Push: push}
	for _, dir := range []string{os.Getenv("GUEST_DISK"), os.TempDir(), "/var/tmp"} {
		var fs unix.Statfs_t
		if unix.Statfs(dir, &fs) == nil && fs.Type != unix.TMPFS_MAGIC && unix.Access(dir, unix.W_OK) == nil {
			s.DiskDir = OpenDir(t, dir)
			break
		}
	}
	t.Cleanup(func() {
		if err := s.close(); err != nil {
			t.Error(err)
		}
	})
	return s
}

// OpenDir makes a directory for one test that every user can write to. Its name
// is short enough for a socket's.
func OpenDir(t testing.TB, parent string) string {
	t.Helper()
	dir, err := os.MkdirTemp(parent, "pinpool")
	if err == nil {
		t.Cleanup(func() { _ = os.RemoveAll(dir) })
		err = os.Chmod(dir, 0o777)
	}
	if err != nil {
		t.Fatal(err)
	}
	return dir
}

func (s *Store) close() error {
	for _, b := range s.kept {
		b.Free()
	}
	if s.pool == nil {
		return nil
	}
	return s.pool.Close()
}

// Buffer is memory from a Store.
type Buffer struct {
	Bytes []byte
	Path  string // of its file, if it has one
	Free  func()
}

// Buffer returns Pattern(size, seed) in memory that lasts as long as the test.
func (f *Fixture) Buffer(kind Kind, size, seed int) Buffer {
	f.Helper()
	b, err := f.Alloc(kind, size, seed)
	if errors.Is(err, ErrNoDisk) {
		f.Skip(err)
	}
	f.Must(err)
	b.Free = sync.OnceFunc(b.Free)
	f.kept = append(f.kept, b)
	return b
}

const readWrite = unix.PROT_READ | unix.PROT_WRITE

// Alloc returns Pattern(size, seed) in memory of a kind. size is not zero.
func (s *Store) Alloc(kind Kind, size, seed int) (b Buffer, err error) {
	switch kind {
	case Heap:
		b = Buffer{Bytes: make([]byte, size), Free: func() {}}
	case Anonymous:
		b, err = mapping(-1, size, readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	case Pool:
		b, err = s.pooled(size)
	case Shm:
		b, err = mappedFile(s.ShmDir, make([]byte, size), readWrite, unix.MAP_SHARED)
	case ShmPrivate: // the file holds other bytes than the buffer will
		b, err = mappedFile(s.ShmDir, make([]byte, size), readWrite, unix.MAP_PRIVATE)
	case Memfd:
		b, err = memfd(size)
	case SystemV:
		b, err = systemV(size)
	case ShmReadOnly:
		return mappedFile(s.ShmDir, Pattern(size, seed), unix.PROT_READ, unix.MAP_SHARED)
	case Disk:
		if s.DiskDir == "" {
			return Buffer{}, ErrNoDisk
		}
		return mappedFile(s.DiskDir, Pattern(size, seed), unix.PROT_READ, unix.MAP_SHARED)
	default:
		err = fmt.Errorf("unknown kind of memory %q", kind)
	}
	Fill(b.Bytes, seed)
	return b, err
}

func (s *Store) pooled(size int) (Buffer, error) {
	s.once.Do(func() { s.pool, s.err = mpool.New(mpool.Config{AllowPush: s.Push}) })
	if s.err != nil {
		return Buffer{}, s.err
	}
	b, err := s.pool.Alloc(size)
	return Buffer{Bytes: b.Bytes(), Free: b.Free}, err
}

func mapping(fd, size, prot, flags int) (Buffer, error) {
	b, err := unix.Mmap(fd, 0, size, prot, flags)
	return Buffer{Bytes: b, Free: func() { _ = unix.Munmap(b) }}, os.NewSyscallError("mmap", err)
}

func mappedFile(dir string, content []byte, prot, flags int) (Buffer, error) {
	file, err := os.CreateTemp(dir, "buffer")
	if err != nil {
		return Buffer{}, err
	}
	_, err = file.Write(content)
	if err = errors.Join(err, file.Close()); err != nil {
		return Buffer{}, err
	}
	path, mode := file.Name(), unix.O_RDONLY
	if prot == readWrite {
		mode = unix.O_RDWR
	}
	fd, err := unix.Open(path, mode|unix.O_CLOEXEC, 0)
	if err != nil {
		return Buffer{}, os.NewSyscallError("open", err)
	}
	defer unix.Close(fd)
	b, err := mapping(fd, len(content), prot, flags)
	return Buffer{Bytes: b.Bytes, Path: path, Free: func() { b.Free(); _ = os.Remove(path) }}, err
}

func memfd(size int) (Buffer, error) {
	fd, err := unix.MemfdCreate("buffer", unix.MFD_CLOEXEC)
	if err == nil {
		err = unix.Ftruncate(fd, int64(size))
	}
	if err != nil {
		return Buffer{}, os.NewSyscallError("memfd", err)
	}
	b, err := mapping(fd, size, readWrite, unix.MAP_SHARED)
	return Buffer{Bytes: b.Bytes, Free: func() { b.Free(); _ = unix.Close(fd) }}, err
}

func systemV(size int) (Buffer, error) {
	id, err := unix.SysvShmGet(unix.IPC_PRIVATE, size, 0o600)
	if err != nil {
		return Buffer{}, os.NewSyscallError("shmget", err)
	}
	b, err := unix.SysvShmAttach(id, 0, 0)
	_, _ = unix.SysvShmCtl(id, unix.IPC_RMID, nil)
	return Buffer{Bytes: b, Free: func() { _ = unix.SysvShmDetach(b) }}, os.NewSyscallError("shmat", err)
}
