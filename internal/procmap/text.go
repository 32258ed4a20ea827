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
func (m *mapsFile) scan(addr uintptr, name *string) (found Area, err error) {
	err = m.eachLine(func(a Area, rawName []byte) bool {
		if found = a; addr < a.End && name != nil {
			*name = unescape(rawName)
		}
		return addr >= a.End
	})
	if err != nil {
		return Area{}, err
	}
	return found, nil
}

func unescape(name []byte) string { return strings.ReplaceAll(string(name), `\012`, "\n") }

// eachLine calls visit for each mapping until it reports false. If it never does,
// the error is [ErrUnmapped]. It may start again from the first.
func (m *mapsFile) eachLine(visit func(a Area, name []byte) bool) error {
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
				return err
			}
			offset, held = 0, 0
			continue
		case err != nil:
			return fmt.Errorf("access: read %s: %w", mapsPath, err)
		case n == 0:
			return ErrUnmapped
		}
		offset += int64(n)
		text := m.buf[:held+n]
		whole := bytes.LastIndexByte(text, '\n') + 1
		for line := range bytes.Lines(text[:whole]) {
			a, name, err := ParseLine(line[:len(line)-1])
			if err != nil {
				return fmt.Errorf("access: read %s: %w", mapsPath, err)
			}
			if !visit(a, name) {
				return nil
			}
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
