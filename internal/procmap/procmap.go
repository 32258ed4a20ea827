// Package procmap asks the kernel about the mappings of this process.
//
// It uses the PROCMAP_QUERY ioctl of Linux 6.11 and later, and otherwise reads
// the maps file up to the address in question.
package procmap

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrUnmapped reports an address that lies in no mapping.
var ErrUnmapped = errors.New("access: the address is not mapped; keep a buffer mapped while it is in use")

// An Area is a mapping without its name. Areas are comparable.
type Area struct {
	Start, End uintptr
	Offset     uint64
	Device     uint64 // as in unix.Stat_t
	Inode      uint64
	Prot       uint8 // unix.PROT_READ, PROT_WRITE and PROT_EXEC
	Shared     bool
}

// An Entry is a mapping with the facts that cost more to learn.
type Entry struct {
	Area
	Path     string
	Deleted  bool
	PageSize int
}

// SetName sets Path and Deleted from a name as the kernel gives it.
func (e *Entry) SetName(name string) {
	e.Path, e.Deleted = strings.CutSuffix(name, " (deleted)")
}

// Stat returns the mapping that contains addr. It allocates nothing, and makes
// one system call where the kernel has PROCMAP_QUERY.
func Stat(addr uintptr) (Area, error) {
	m, err := self()
	if err != nil {
		return Area{}, err
	}
	return m.stat(addr)
}

// Next is like [Stat], but for an address in no mapping it returns the first one
// above it, if there is any.
func Next(addr uintptr) (Area, error) {
	m, err := self()
	if err != nil {
		return Area{}, err
	}
	return m.next(addr)
}

// Query is [Stat] with the name and the page size.
func Query(addr uintptr) (Entry, error) {
	m, err := self()
	if err != nil {
		return Entry{}, err
	}
	return m.query(addr)
}

// Fast reports whether [Stat] takes one system call. If not, its time grows
// with the number of mappings below the address.
func Fast() bool {
	m, err := self()
	return err == nil && m.hasIoctl
}

// A mapsFile is an open maps file of this process.
type mapsFile struct {
	fd       int
	hasIoctl bool

	mu  sync.Mutex // guards buf and the kernel's position in the text
	buf []byte
}

var opened atomic.Pointer[mapsFile]

// self opens the process's maps file once. A failure is not remembered, since
// the process may only be short of descriptors.
func self() (*mapsFile, error) {
	if m := opened.Load(); m != nil {
		return m, nil
	}
	m, err := openMaps()
	if err != nil {
		return nil, err
	}
	if !opened.CompareAndSwap(nil, m) {
		_ = unix.Close(m.fd)
	}
	return opened.Load(), nil
}

func openMaps() (*mapsFile, error) {
	fd, err := openMapsFile()
	if err != nil {
		return nil, err
	}
	m := &mapsFile{fd: fd}
	m.hasIoctl = m.ioctl(&request{flags: coveringOrNext}) == nil
	return m, nil
}

const mapsPath = Self + "maps"

func openMapsFile() (int, error) {
	fd, err := unix.Open(mapsPath, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		return fd, nil
	}
	remedy := "/proc must be mounted"
	if errors.Is(err, unix.EMFILE) {
		remedy = "close descriptors or raise RLIMIT_NOFILE"
	}
	return -1, fmt.Errorf("access: %w; %s", &fs.PathError{Op: "open", Path: mapsPath, Err: err}, remedy)
}

func (m *mapsFile) stat(addr uintptr) (Area, error) {
	a, err := m.next(addr)
	if err == nil && addr < a.Start {
		return Area{}, ErrUnmapped
	}
	return a, err
}

func (m *mapsFile) next(addr uintptr) (Area, error) {
	if !m.hasIoctl {
		return m.scan(addr, nil)
	}
	req := request{addr: uint64(addr), flags: coveringOrNext}
	if err := m.ioctl(&req); err != nil {
		return Area{}, err
	}
	return req.area(), nil
}

var nameBuffers = sync.Pool{New: func() any { return new([unix.PathMax]byte) }}

func (m *mapsFile) query(addr uintptr) (Entry, error) {
	if !m.hasIoctl {
		return m.queryText(addr)
	}
	e, err := m.queryIoctl(addr, 0)
	if errors.Is(err, unix.ENAMETOOLONG) {
		return m.queryText(addr)
	}
	return e, err
}

func (m *mapsFile) queryIoctl(addr uintptr, flags uint64) (Entry, error) {
	name := nameBuffers.Get().(*[unix.PathMax]byte)
	defer nameBuffers.Put(name)
	req := request{addr: uint64(addr), flags: flags, name: name, nameSize: unix.PathMax}
	if err := m.ioctl(&req); err != nil {
		return Entry{}, err
	}
	e := Entry{Area: req.area(), PageSize: int(req.pageSize)}
	if req.nameSize > 0 {
		e.SetName(string(name[:req.nameSize-1]))
	}
	return e, nil
}

// request is struct procmap_query of <linux/fs.h>.
type request struct {
	size, flags, addr           uint64
	start, end, perms, pageSize uint64
	offset, inode               uint64
	major, minor, nameSize, _   uint32
	name                        *[unix.PathMax]byte
	_                           uint64
}

const (
	procmapQuery   = 0xc0686611 // _IOWR('f', 17, struct procmap_query)
	permsProt      = 0x07
	permsShared    = 0x08
	coveringOrNext = 0x10
)

func (m *mapsFile) ioctl(req *request) error {
	req.size = uint64(unsafe.Sizeof(*req))
	for {
		// Not a raw call: it can wait for a thread that is changing the mappings.
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(m.fd), procmapQuery, uintptr(unsafe.Pointer(req)))
		switch errno {
		case 0:
			return nil
		case unix.EINTR:
		case unix.ENOENT:
			return ErrUnmapped
		default:
			return os.NewSyscallError("access: PROCMAP_QUERY", errno)
		}
	}
}

func (r *request) area() Area {
	return Area{
		Start:  uintptr(r.start),
		End:    uintptr(r.end),
		Offset: r.offset,
		Device: unix.Mkdev(r.major, r.minor),
		Inode:  r.inode,
		Prot:   uint8(r.perms & permsProt),
		Shared: r.perms&permsShared != 0,
	}
}
