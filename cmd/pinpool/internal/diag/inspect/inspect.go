// Package inspect explains which mappings of a process can be registered, and
// what stands in the way of the others.
package inspect

import (
	"cmp"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/smaps"
	"github.com/pinpool/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/numa"
)

// Options choose what a report covers. The zero value covers every mapping that
// could be a message buffer.
type Options struct {
	Only Selector
	All  bool           // also list libraries and other noise
	Near numa.Placement // where the card or GPU is, if the machine is not to be asked
}

// A Report describes the mappings of a process or of a saved file.
type Report struct {
	PID      int             `json:"pid,omitempty"`
	Command  string          `json:"command,omitempty"`
	Mappings []Mapping       `json:"mappings"`
	Hidden   int             `json:"hidden"` // mappings that are not listed
	Findings report.Findings `json:"findings"`

	// Notices name lines of a saved file that may have been damaged.
	Notices []string `json:"-"`

	listAll bool
}

// A Mapping is one row of a report. What is not known is left out.
type Mapping struct {
	Start         string              `json:"start"` // hexadecimal, as JSON numbers are too short
	End           string              `json:"end"`
	Bytes         uint64              `json:"bytes"`
	Protection    string              `json:"protection"`
	MayWrite      smaps.Answer        `json:"may_write"`
	Shared        bool                `json:"shared"`
	Backing       string              `json:"backing"`
	Filesystem    string              `json:"filesystem,omitempty"`
	Path          string              `json:"path"`
	Deleted       bool                `json:"deleted"`
	PageSize      int                 `json:"page_size,omitempty"`
	ResidentBytes *int64              `json:"resident_bytes,omitempty"`
	PagesByNode   map[numa.Node]int64 `json:"pages_by_node,omitempty"`

	source   *smaps.Mapping
	obstacle access.Reason // to registering it for writing, or 0
	flagged  bool          // a finding is about it
}

// Saved reports on the text of a maps or smaps file.
func Saved(r io.Reader, opts Options) (*Report, error) {
	mappings, notices, err := smaps.ReadPasted(r)
	if err != nil {
		return nil, err
	}
	rep, buffers, err := newReport(mappings, opts)
	if err != nil {
		return nil, err
	}
	rep.Notices = notices
	rep.Findings = protectionFindings(buffers).WorstFirst()
	return rep, nil
}

// newReport lists the mappings that opts choose, and returns those among them
// that findings may be about.
func newReport(mappings []smaps.Mapping, opts Options) (rep *Report, buffers []*Mapping, err error) {
	rep = &Report{Mappings: make([]Mapping, 0, len(mappings)), listAll: opts.All}
	wanted := opts.Only.matches
	if opts.Only == (Selector{}) {
		wanted = bufferFilter(mappings)
	}
	for i := range mappings {
		m := &mappings[i]
		switch {
		case wanted(m):
			rep.Mappings = append(rep.Mappings, describe(m)) // within its capacity, so the pointers stay good
			buffers = append(buffers, &rep.Mappings[len(rep.Mappings)-1])
		case opts.All && opts.Only == Selector{}:
			rep.Mappings = append(rep.Mappings, describe(m))
		default:
			rep.Hidden++
		}
	}
	if len(rep.Mappings) == 0 && opts.Only != (Selector{}) {
		return nil, nil, fmt.Errorf("no mapping %v; --all lists them all", opts.Only)
	}
	return rep, buffers, nil
}

func describe(m *smaps.Mapping) Mapping {
	row := Mapping{
		Start: hex(m.Start), End: hex(m.End), Bytes: m.Size(),
		Protection: m.Prot.String(), MayWrite: m.MayWrite, Shared: m.Shared,
		Backing: m.Backing().String(), Filesystem: m.Filesystem, Path: m.Path, Deleted: m.Deleted,
		PageSize: m.PageSize, source: m, obstacle: obstacleOf(m),
	}
	if m.Resident >= 0 {
		row.ResidentBytes = &m.Resident
	}
	return row
}

func hex(addr uintptr) string { return "0x" + strconv.FormatUint(uint64(addr), 16) }

func (m *Mapping) name() string {
	if m.Deleted {
		return m.Path + " (deleted)"
	}
	return m.Path
}

// label names the mapping in a sentence.
func (m *Mapping) label() string {
	return fmt.Sprintf("%s (%s at %s)", cmp.Or(m.Path, "anonymous memory"), report.Bytes(m.Bytes), m.Start)
}

// smallestBuffer is where malloc starts to map memory. Smaller private mappings
// are nearly always the loader's or a runtime's.
const smallestBuffer = 128 << 10

// bufferFilter returns a test for mappings that could hold messages.
func bufferFilter(all []smaps.Mapping) func(*smaps.Mapping) bool {
	isCode := map[string]bool{}
	for i := range all {
		if m := &all[i]; m.Prot&access.ProtExec != 0 && !m.Shared && m.Inode != 0 {
			isCode[m.Path] = true
		}
	}
	return func(m *smaps.Mapping) bool {
		if m.Prot&access.ProtRead == 0 || launcherFile(m.Path) {
			return false
		}
		switch m.Backing() {
		case access.Anonymous:
			return m.Path == "[heap]" || m.Size() >= smallestBuffer && m.Prot&access.ProtExec == 0 && !runtimeMemory(m.Path)
		case access.SharedMemory, access.SystemV:
			// A peer's pool is mapped read-only to be copied from, never to be registered.
			peersPool := m.Path == "/memfd:pinpool" && m.Prot&access.ProtWrite == 0
			return !isCode[m.Path] && !peersPool
		case access.DiskFile:
			return !isCode[m.Path] && !systemDirectory.MatchString(m.Path) && !library(m.Path)
		}
		return false
	}
}

var systemDirectory = regexp.MustCompile(`^/(usr|lib|lib64|etc|var/cache|var/lib/sss|var/db|nix/store)/`)

func library(path string) bool {
	return strings.HasSuffix(path, ".so") || strings.Contains(path, ".so.") || strings.HasSuffix(path, ".jar")
}

// launcherFile recognises the job's data, which PMIx maps into every rank.
func launcherFile(path string) bool {
	return strings.Contains(path, "/pmix-gds-") || strings.Contains(path, "/pmix_dstor_")
}

func runtimeMemory(name string) bool {
	return strings.HasPrefix(name, "[stack") || strings.HasPrefix(name, "[anon: Go:") && !strings.HasPrefix(name, "[anon: Go: heap]")
}
