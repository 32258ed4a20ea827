// Package smaps reads the text of /proc/PID/maps and /proc/PID/smaps, from the
// kernel or as it turns up in a log or a bug report.
package smaps

import (
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/procmap"
)

// An Answer is yes, no or unknown.
type Answer string

// The answers.
const (
	Yes     Answer = "yes"
	No      Answer = "no"
	Unknown Answer = "unknown"
)

func answer(yes bool) Answer {
	if yes {
		return Yes
	}
	return No
}

// A Mapping is a line of a maps file, with what smaps adds.
type Mapping struct {
	access.Mapping
	MayWrite  Answer // whether mprotect could make it writable
	NoReserve Answer // whether it was made with MAP_NORESERVE
	Resident  int64  // bytes, or -1 if not known
	Huge      bool   // hugetlb pages are resident
	BaseName  bool   // Path lacks its directory
}

// Size returns the length in bytes.
func (m *Mapping) Size() uint64 { return uint64(m.End - m.Start) }

// Parse reads text exactly as the kernel wrote it.
func Parse(text string) (mappings []*Mapping, err error) {
	for line := range strings.Lines(text) {
		line = strings.TrimSuffix(line, "\n")
		if key, value, _ := strings.Cut(line, ":"); len(mappings) > 0 && !strings.Contains(key, " ") {
			err = mappings[len(mappings)-1].set(key, value)
		} else {
			var m *Mapping
			m, err = parseMapping(line)
			mappings = append(mappings, m)
		}
		if err != nil {
			return nil, err
		}
	}
	return mappings, nil
}

func parseMapping(line string) (*Mapping, error) {
	area, name, err := procmap.ParseLine([]byte(line))
	if err == nil && area.Inode != 0 && len(name) == 0 {
		err = errors.New("the file's name is missing after its inode number")
	}
	m := &Mapping{MayWrite: Unknown, NoReserve: Unknown, Resident: -1, Mapping: access.Mapping{
		Start: area.Start, End: area.End, Prot: access.Prot(area.Prot), Shared: area.Shared,
		Offset: area.Offset, Device: area.Device, Inode: area.Inode,
	}}
	m.setName(string(name))
	if m.Prot&access.ProtWrite != 0 || !m.Shared {
		m.MayWrite = Yes
	}
	return m, err
}

func (m *Mapping) setName(name string) { m.Path, m.Deleted = strings.CutSuffix(name, " (deleted)") }

// set takes a field of smaps.
func (m *Mapping) set(key, value string) error {
	switch key {
	case "VmFlags":
		flags := strings.Fields(value)
		m.MayWrite = answer(m.Prot&access.ProtWrite != 0 || slices.Contains(flags, "mw"))
		m.NoReserve = answer(slices.Contains(flags, "nr"))
	case "KernelPageSize", "Rss", "Shared_Hugetlb", "Private_Hugetlb": // Rss leaves huge pages out
		size, ok := parseSize(value)
		switch {
		case !ok:
			return errors.New("expected a size such as 4 kB")
		case key == "KernelPageSize":
			m.PageSize = int(size)
		default:
			m.Resident = min(max(m.Resident, 0)+size, 1<<62)
			m.Huge = m.Huge || key != "Rss" && size > 0
		}
	}
	return nil
}

func parseSize(value string) (bytes int64, ok bool) {
	figure, _, ok := strings.Cut(value, "kB")
	kib, err := strconv.ParseUint(strings.TrimSpace(figure), 10, 50)
	return int64(kib) << 10, ok && err == nil
}
