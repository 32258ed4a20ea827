package inspect

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/smaps"
)

// maxRows keeps the findings on the screen when a process has thousands of buffers.
const maxRows = 30

// Print writes the report for a person.
func (r *Report) Print(page *report.Page) {
	if r.dumps != nil {
		for _, dump := range r.dumps {
			dump.Print(page)
		}
		return
	}
	page.Heading(r.title)
	shown := r.shown()
	var rows [][]string
	for _, m := range shown {
		rows = append(rows, m.cells())
	}
	if len(rows) > 0 {
		page.Table([]string{"ADDRESS", "SIZE", "PROT", "WRITABLE", "SHARING", "BACKING", "PAGE", "RESIDENT", "NODE:PAGES", "NAME"}, rows)
	}
	if omitted := r.Hidden + len(r.Mappings) - len(shown); omitted > 0 && !r.listAll {
		page.Prose(fmt.Sprintf("Not shown: %s. Use --all to list everything.", report.Count(omitted, "other mapping")))
	}
	if r.PID == 0 {
		page.Prose("A saved file does not show nodes, limits or the kernel. For those, run `pinpool inspect PID` on its machine.")
	}
	page.Findings(r.Findings, "Nothing seen here stands in the way of registration.")
}

// shown returns the rows to print, by address: of too many, those with findings
// and then the largest.
func (r *Report) shown() []*Mapping {
	rows := slices.Clone(r.Mappings)
	if r.listAll || len(rows) <= maxRows {
		return rows
	}
	slices.SortFunc(rows, func(a, b *Mapping) int {
		switch {
		case a.flagged == b.flagged:
			return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), byAddress(a, b))
		case a.flagged:
			return -1
		}
		return 1
	})
	slices.SortFunc(rows[:maxRows], byAddress)
	return rows[:maxRows]
}

func byAddress(a, b *Mapping) int { return cmp.Compare(a.source.Start, b.source.Start) }

func (m *Mapping) cells() []string {
	writable, sharing, pageSize, resident := "yes", "private", "?", "?"
	if !strings.Contains(m.Protection, "w") {
		writable = map[smaps.Answer]string{smaps.Yes: "could be", smaps.No: "never", smaps.Unknown: "not now"}[m.MayWrite]
	}
	if m.Shared {
		sharing = "shared"
	}
	if m.PageSize != 0 {
		pageSize = report.Bytes(uint64(m.PageSize))
	}
	if m.ResidentBytes != nil {
		resident = report.Bytes(uint64(*m.ResidentBytes))
	}
	name := m.Path
	if m.Deleted {
		name += " (deleted)"
	}
	var nodes []string
	for _, node := range slices.Sorted(maps.Keys(m.PagesByNode)) {
		nodes = append(nodes, fmt.Sprintf("%v:%d", node, m.PagesByNode[node]))
	}
	return []string{
		m.Start, report.Bytes(m.Bytes), m.Protection, writable, sharing, m.Backing,
		pageSize, resident, cmp.Or(strings.Join(nodes, " "), "-"), name,
	}
}
