package procmap

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// scan finds the first mapping that ends past addr in the text of the maps file,
// and stores its name if name is not nil.
func (m *mapsFile) scan(addr uintptr, name *string) (Area, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var offset int64
	for held := 0; ; { // buf[:held] is the start of a line
		if held == len(m.buf) {
			m.buf = append(m.buf, make([]byte, unix.PathMax)...)
		}
		n, err := unix.Pread(m.fd, m.buf[held:], offset)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case errors.Is(err, unix.ESRCH):
			if err := m.reopen(); err != nil {
				return Area{}, err
			}
			offset, held = 0, 0
			continue
		case err != nil:
			return Area{}, fmt.Errorf("access: read %s: %w", mapsPath, err)
		case n == 0:
			return Area{}, ErrUnmapped
		}
		offset += int64(n)
		text := m.buf[:held+n]
		whole := bytes.LastIndexByte(text, '\n') + 1
		if a, done, err := search(text[:whole], addr, name); done {
			return a, err
		}
		held = copy(m.buf, text[whole:])
	}
}

// reopen follows the end of the thread that opened the file. The number stays,
// since the ioctl, which outlives the thread, uses it without the lock.
func (m *mapsFile) reopen() error {
	fd, err := openMapsFile()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return os.NewSyscallError("access: dup3", unix.Dup3(fd, m.fd, unix.O_CLOEXEC))
}

// search looks through whole lines, and is done at the first that ends past addr.
func search(text []byte, addr uintptr, name *string) (_ Area, done bool, _ error) {
	for line := range bytes.Lines(text) {
		a, rawName, err := ParseLine(line[:len(line)-1])
		switch {
		case err != nil:
			return Area{}, true, fmt.Errorf("access: read %s: %w", mapsPath, err)
		case addr >= a.End:
			continue
		case name != nil:
			*name = strings.ReplaceAll(string(rawName), `\012`, "\n")
		}
		return a, true, nil
	}
	return Area{}, false, nil
}

func (m *mapsFile) queryText(addr uintptr) (Entry, error) {
	var name string
	a, err := m.scan(addr, &name)
	if err != nil {
		return Entry{}, err
	}
	if addr < a.Start {
		return Entry{}, ErrUnmapped
	}
	e := Entry{Area: a, PageSize: os.Getpagesize()}
	e.SetName(name)
	if mayBeHuge(e) {
		e.PageSize, err = pageSizeAt(addr)
	}
	return e, err
}

// mayBeHuge spares most mappings the reading of smaps, which walks page tables.
// A hugetlb mapping has a file on a virtual device and is aligned to its pages.
func mayBeHuge(e Entry) bool {
	smallest := uintptr(2 << 20)
	if runtime.GOARCH == "arm64" {
		smallest = 64 << 10
	}
	return e.Device != 0 && unix.Major(e.Device) == 0 && (e.Start|e.End)%smallest == 0
}

func pageSizeAt(addr uintptr) (int, error) {
	runtime.LockOSThread() // see ReadFile
	defer runtime.UnlockOSThread()
	f, err := os.Open(Self + "smaps")
	if err != nil {
		return 0, fmt.Errorf("access: %w", err)
	}
	defer f.Close()
	inside := false
	lines := bufio.NewScanner(f)
	for lines.Scan() {
		if a, _, err := ParseLine(lines.Bytes()); err == nil {
			inside = a.Start <= addr && addr < a.End
		} else if key, rest := nextField(lines.Bytes()); inside && string(key) == "KernelPageSize:" {
			value, _ := nextField(rest)
			if kib, ok := parseUint(value, 10); ok {
				return int(kib) << 10, nil
			}
		}
	}
	if err := lines.Err(); err != nil {
		return 0, fmt.Errorf("access: %w", err)
	}
	return 0, ErrUnmapped
}
