// Package inspect explains which mappings of a process can be registered, and
// what stands in the way of the others.
package inspect

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/smaps"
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
	Mappings []*Mapping      `json:"mappings"`
	Hidden   int             `json:"hidden"` // mappings that are not listed
	Findings report.Findings `json:"findings"`

	// Notices name lines of a saved file that may have been damaged.
	Notices []string `json:"-"`

	listAll bool
	title   string
	dumps   []*Report // of a saved file, which are printed in its place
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
	Dump          string              `json:"dump,omitempty"` // which of several in a saved file

	source   *smaps.Mapping
	inMemory bool          // it is shared memory of any kind
	obstacle access.Reason // to registering it for writing, or 0
	peerView bool          // pinpool only copies from it
	flagged  bool          // a finding is about it
}

// Saved reports on the dumps of maps, smaps or pmap -X in a text.
func Saved(r io.Reader, opts Options) (*Report, error) {
	dumps, notices, err := smaps.ReadSaved(r)
	if err != nil {
		return nil, err
	}
	whole := &Report{Mappings: []*Mapping{}, Notices: notices}
	for i, dump := range dumps {
		s := newSurvey(dump.Mappings, opts)
		rep, buffers := s.list()
		rep.Findings, rep.title = s.findings(buffers).WorstFirst(), "Saved mappings"
		if len(dumps) > 1 {
			rep.title += fmt.Sprintf(", %d of %d: %s", i+1, len(dumps), dump.Label)
			for _, m := range rep.Mappings {
				m.Dump = dump.Label
			}
			for i := range rep.Findings {
				rep.Findings[i].Dump = dump.Label
			}
		}
		whole.Mappings = append(whole.Mappings, rep.Mappings...)
		whole.Findings = append(whole.Findings, rep.Findings...)
		whole.Hidden += rep.Hidden
		whole.dumps = append(whole.dumps, rep)
	}
	whole.Findings = whole.Findings.WorstFirst()
	return whole, opts.Only.check(whole)
}

// list reports the mappings that the options choose, and returns those among
// them that findings may be about.
func (s *survey) list() (rep *Report, buffers []*Mapping) {
	rep = &Report{Mappings: []*Mapping{}, listAll: s.All}
	for _, m := range s.mappings {
		judged := s.judge(m)
		wanted := s.named && s.Only.matches(m) || !s.named && s.couldBeBuffer(m, judged)
		if !wanted && (s.named || !s.All) {
			rep.Hidden++
			continue
		}
		row := s.describe(m, judged)
		rep.Mappings = append(rep.Mappings, row)
		if wanted {
			buffers = append(buffers, row)
		}
	}
	return rep, buffers
}

func (s *survey) describe(m *smaps.Mapping, judged access.Mapping) *Mapping {
	backing := judged.Backing()
	row := &Mapping{
		Start: hex(m.Start), End: hex(m.End), Bytes: m.Size(),
		Protection: m.Prot.String(), MayWrite: m.MayWrite, Shared: m.Shared,
		Backing: backing.String(), Filesystem: m.Filesystem, Path: m.Path, Deleted: m.Deleted, PageSize: m.PageSize,
		source: m, inMemory: m.Shared && (backing == access.SharedMemory || backing == access.SystemV),
		peerView: s.isPeerView(m, judged),
	}
	if refusal, ok := errors.AsType[*access.RefusalError](judged.Explain(access.ReadWrite)); ok && !row.peerView {
		row.obstacle = refusal.Reason
	}
	if m.Resident >= 0 {
		row.ResidentBytes = &m.Resident
	}
	return row
}

func hex(addr uintptr) string { return "0x" + strconv.FormatUint(uint64(addr), 16) }

// label names the mapping in a sentence.
func (m *Mapping) label() string {
	return fmt.Sprintf("%s (%s at %s)", cmp.Or(m.Path, "anonymous memory"), report.Bytes(m.Bytes), m.Start)
}
