package inspect

import (
	"fmt"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/smaps"
)

// A Selector narrows a report to some mappings. The zero value does not narrow it.
type Selector struct {
	text   string
	real   string // text as a path here, without symbolic links
	addr   uintptr
	isAddr bool
}

// Select takes an address, or a part of a path. An address is hexadecimal and
// starts with 0x or has at least eight digits, as in a maps file.
func Select(text string) Selector {
	s := Selector{text: text}
	digits, marked := strings.CutPrefix(strings.ToLower(text), "0x")
	digits, _, _ = strings.Cut(digits, "-") // a whole range stands for its start
	if addr, err := strconv.ParseUint(digits, 16, 64); err == nil && (marked || len(digits) >= 8) {
		s.addr, s.isAddr = uintptr(addr), true
	}
	if absolute, err := filepath.Abs(text); err == nil && strings.Contains(text, "/") {
		s.real, _ = filepath.EvalSymlinks(absolute)
	}
	return s
}

func (s Selector) matches(m *smaps.Mapping) bool {
	return s.isAddr && m.Start <= s.addr && s.addr < m.End ||
		strings.Contains(m.Path, s.text) || s.real != "" && strings.HasPrefix(m.Path, s.real) ||
		m.BaseName && m.Path == filepath.Base(s.text)
}

// check returns an error if s left nothing of a report.
func (s Selector) check(rep *Report) error {
	switch {
	case s.text == "" || len(rep.Mappings) > 0:
		return nil
	case s.isAddr:
		return fmt.Errorf("no mapping contains the address %#x; --all lists them all", s.addr)
	}
	return fmt.Errorf("no mapping has %q in its path; --all lists them all", s.text)
}
