// Package smaps reads the text of /proc/PID/maps and /proc/PID/smaps, from the
// kernel or as someone pasted it into a bug report.
package smaps

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/procmap"
)

// The most that is read.
const (
	MaxBytes    = 256 << 20
	MaxMappings = 1 << 20
)

// ErrTooLarge reports text past [MaxBytes] or [MaxMappings].
var ErrTooLarge = fmt.Errorf("more than %d MiB or %d mappings; keep the lines of interest, or use maps in place of smaps", MaxBytes>>20, MaxMappings)

// An Answer is yes, no or unknown.
type Answer string

// The answers.
const (
	Yes     Answer = "yes"
	No      Answer = "no"
	Unknown Answer = "unknown"
)

// A Mapping is a line of a maps file, with what smaps adds.
type Mapping struct {
	access.Mapping
	MayWrite Answer // whether mprotect could make it writable
	Resident int64  // bytes, or -1 if not known
}

// Size returns the length in bytes.
func (m *Mapping) Size() uint64 { return uint64(m.End - m.Start) }

// Read reads text exactly as the kernel wrote it.
func Read(r io.Reader) ([]Mapping, error) {
	var p parser
	err := eachBlock(r, MaxBytes, func(block []byte) error {
		for line := range bytes.Lines(block) {
			if err := p.add(bytes.TrimSuffix(line, []byte("\n"))); err != nil {
				return err
			}
		}
		return nil
	})
	return p.mappings, err
}

// eachBlock passes on the text in blocks of whole lines, so that it is never all
// in memory. Where there is no line feed, a carriage return ends a line.
func eachBlock(r io.Reader, limit int, use func(block []byte) error) error {
	const longestLine = 1 << 20
	blocks := bufio.NewScanner(r)
	blocks.Buffer(make([]byte, 64<<10), longestLine)
	blocks.Split(func(text []byte, atEnd bool) (int, []byte, error) {
		n := bytes.LastIndexByte(text, '\n') + 1
		switch {
		case n > 0:
		case atEnd:
			n = len(text)
		case len(text) == longestLine:
			n = bytes.LastIndexByte(text, '\r') + 1
		}
		if n == 0 {
			return 0, nil, nil
		}
		return n, text[:n], nil
	})
	for blocks.Scan() {
		if limit -= len(blocks.Bytes()); limit < 0 {
			return ErrTooLarge
		}
		if err := use(blocks.Bytes()); err != nil {
			return err
		}
	}
	return blocks.Err()
}

type parser struct{ mappings []Mapping }

var (
	errNoName = errors.New("the file's name is missing after its inode number")
	errNoSize = errors.New("expected a size such as 4 kB")
)

// add takes a mapping's line, or a field of the latest mapping. After an error
// the parser is as it was.
func (p *parser) add(line []byte) error {
	if key, value, ok := cutField(line); ok && len(p.mappings) > 0 {
		return p.mappings[len(p.mappings)-1].set(key, value)
	}
	return p.addMapping(line)
}

func (p *parser) addMapping(line []byte) error {
	area, name, err := procmap.ParseLine(line)
	switch {
	case err != nil:
		return err
	case area.Inode != 0 && len(name) == 0:
		return errNoName
	case len(p.mappings) == MaxMappings:
		return ErrTooLarge
	}
	var e procmap.Entry
	e.SetName(string(name))
	m := Mapping{MayWrite: Unknown, Resident: -1, Mapping: access.Mapping{
		Start: area.Start, End: area.End, Prot: access.Prot(area.Prot), Shared: area.Shared,
		Offset: area.Offset, Device: area.Device, Inode: area.Inode, Path: e.Path, Deleted: e.Deleted,
	}}
	if m.Prot&access.ProtWrite != 0 || !m.Shared {
		m.MayWrite = Yes
	}
	if len(p.mappings) == cap(p.mappings) { // append alone would copy a long list five times over
		p.mappings = slices.Grow(p.mappings, len(p.mappings))
	}
	p.mappings = append(p.mappings, m)
	return nil
}

// cutField splits a line such as "Rss:  4 kB". Only VmFlags has a value that is
// not a number, which tells fields from prose such as "Note: see below".
func cutField(line []byte) (key, value []byte, ok bool) {
	if len(line) == 0 || line[0] < 'A' || line[0] > 'Z' {
		return nil, nil, false
	}
	colon := bytes.IndexByte(line, ':')
	if colon < 0 || bytes.IndexByte(line[:colon], ' ') >= 0 {
		return nil, nil, false
	}
	key, value = line[:colon], line[colon+1:]
	for len(value) > 0 && value[0] <= ' ' {
		value = value[1:]
	}
	return key, value, len(value) > 0 && '0' <= value[0] && value[0] <= '9' || string(key) == "VmFlags"
}

func (m *Mapping) set(key, value []byte) error {
	switch string(key) {
	case "VmFlags":
		m.MayWrite = No
		if m.Prot&access.ProtWrite != 0 || bytes.Contains(value, []byte("mw")) {
			m.MayWrite = Yes
		}
	case "KernelPageSize":
		size, err := parseSize(value)
		if err != nil {
			return err
		}
		m.PageSize = int(size)
	case "Rss", "Shared_Hugetlb", "Private_Hugetlb": // Rss leaves huge pages out
		size, err := parseSize(value)
		if err != nil {
			return err
		}
		m.Resident = min(max(m.Resident, 0)+size, 1<<62)
	}
	return nil
}

func parseSize(value []byte) (int64, error) {
	figure, ok := bytes.CutSuffix(value, []byte("kB"))
	kib, err := strconv.ParseUint(string(bytes.TrimSpace(figure)), 10, 50)
	if !ok || err != nil {
		return 0, errNoSize
	}
	return int64(kib) << 10, nil
}
