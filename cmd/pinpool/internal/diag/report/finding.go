// Package report holds what the diagnostic commands have in common: findings,
// and output that is safe and pleasant on a terminal.
package report

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Severity ranks findings.
type Severity string

// The severities.
const (
	Note    Severity = "note"    // good to know
	Warning Severity = "warning" // would slow or break some uses
	Problem Severity = "problem" // fails or is slow on this machine
)

func (s Severity) rank() int { return slices.Index([]Severity{Note, Warning, Problem}, s) }

// A Finding is one conclusion. It keeps what was seen apart from what follows.
type Finding struct {
	ID       string   `json:"id"` // stable, for scripts
	Severity Severity `json:"severity"`
	Title    string   `json:"title"`
	Observed []string `json:"observed"`
	Inferred string   `json:"inferred"`
	Remedy   string   `json:"remedy"`
	Dump     string   `json:"dump,omitempty"` // which of several in a saved file it is about
}

// Findings is the conclusions of one report.
type Findings []Finding

// Observed drops the findings for which there is no evidence. So a check can list
// all that it might find, each with what speaks for it.
func (fs Findings) Observed() Findings {
	return slices.DeleteFunc(fs, func(f Finding) bool { return len(f.Observed) == 0 })
}

// If returns the lines if what they say was seen.
func If(seen bool, lines ...string) []string {
	if !seen {
		return nil
	}
	return lines
}

// ErrorText returns the text of err, or "" for nil.
func ErrorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

// WorstFirst returns the findings by severity, and otherwise in their order. The
// result is not nil, so that it is a list in JSON.
func (fs Findings) WorstFirst() Findings {
	sorted := append(Findings{}, fs...)
	slices.SortStableFunc(sorted, func(a, b Finding) int { return cmp.Compare(b.Severity.rank(), a.Severity.rank()) })
	return sorted
}

// Reach reports whether any finding is at least as severe as s.
func (fs Findings) Reach(s Severity) bool {
	return slices.ContainsFunc(fs, func(f Finding) bool { return f.Severity.rank() >= s.rank() })
}

// Bytes writes a size as in "64 KiB" or "1.5 GiB".
func Bytes(n uint64) string {
	value, unit := float64(n), 0
	for ; value >= 1024; unit++ {
		value /= 1024
	}
	figure := strings.TrimSuffix(strconv.FormatFloat(value, 'f', 1, 64), ".0")
	return figure + " " + [...]string{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"}[unit]
}

// Count writes a number with its noun, as in "1 mapping" or "2 mappings".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
