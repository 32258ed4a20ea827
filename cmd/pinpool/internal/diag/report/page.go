package report

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"golang.org/x/sys/unix"
)

// Safe replaces whatever a terminal might act on with an escape such as \x1b.
func Safe(s string) string {
	if !strings.ContainsFunc(s, unsafeRune) {
		return s
	}
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		if unsafeRune(r) {
			b.WriteString(strings.Trim(strconv.QuoteToASCII(s[:size]), `"`))
		} else {
			b.WriteRune(r)
		}
		s = s[size:]
	}
	return b.String()
}

func unsafeRune(r rune) bool {
	return r < ' ' || r > '~' && (r == utf8.RuneError || !unicode.IsPrint(r))
}

// WriteJSON writes a report as one line, in one write.
func WriteJSON[T any](w io.Writer, report T) error {
	text, err := json.Marshal(report)
	if err != nil {
		return err
	}
	// The encoder leaves DEL, the C1 controls and direction marks as they are.
	if slices.ContainsFunc(text, func(c byte) bool { return c > '~' }) {
		text = escapeJSON(text)
	}
	_, err = w.Write(append(text, '\n'))
	return err
}

func escapeJSON(text []byte) (escaped []byte) {
	for _, r := range string(text) {
		if !unsafeRune(r) {
			escaped = utf8.AppendRune(escaped, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			escaped = fmt.Appendf(escaped, `\u%04x`, unit)
		}
	}
	return escaped
}

// A Page collects text for a person. Everything given to it passes through
// [Safe]. The zero value writes plain text.
type Page struct {
	Colour bool
	Label  string // starts every line
	text   strings.Builder
}

// WantsColour reports whether w is a terminal whose user has not declined colour.
func WantsColour(w io.Writer) bool {
	f, ok := w.(*os.File)
	return ok && IsTerminal(f) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
}

// IsTerminal reports whether f is a terminal.
func IsTerminal(f *os.File) bool {
	_, err := unix.IoctlGetTermios(int(f.Fd()), unix.TCGETS)
	return err == nil
}

// String returns the text so far.
func (p *Page) String() string { return p.text.String() }

const (
	bold = "1"
	dim  = "2"

	width = 100 // of wrapped prose
)

var severityStyles = map[Severity]string{Problem: "1;31", Warning: "1;33", Note: "1;36"}

func (p *Page) styled(style, s string) string {
	if !p.Colour {
		return s
	}
	return "\x1b[" + style + "m" + s + "\x1b[0m"
}

func (p *Page) put(line string) {
	p.text.WriteString(strings.TrimRight(Safe(p.Label)+line, " "))
	p.text.WriteByte('\n')
}

// Heading starts a section.
func (p *Page) Heading(title string) {
	if p.text.Len() > 0 {
		p.put("")
	}
	p.put(p.styled(bold, Safe(title)))
}

// Line adds a line to a section as it is.
func (p *Page) Line(s string) { p.put("  " + Safe(s)) }

// Prose adds wrapped text to a section.
func (p *Page) Prose(s string) { p.wrap("  ", 2, s) }

// wrap writes s after lead, which is indent columns wide.
func (p *Page) wrap(lead string, indent int, s string) {
	line, column := lead, indent
	for word := range strings.FieldsSeq(Safe(s)) {
		length := utf8.RuneCountInString(word)
		if column > indent && column+length > width {
			p.put(line)
			line, column = strings.Repeat(" ", indent), indent
		}
		line, column = line+word+" ", column+length+1
	}
	p.put(line)
}

// Table adds aligned rows under a header, which may be nil.
func (p *Page) Table(header []string, rows [][]string) {
	if header != nil {
		rows = append([][]string{header}, rows...)
	}
	var widths []int
	for _, row := range rows {
		for i, cell := range row {
			if i == len(widths) {
				widths = append(widths, 0)
			}
			widths[i] = max(widths[i], utf8.RuneCountInString(Safe(cell)))
		}
	}
	for n, row := range rows {
		var line []byte
		for i, cell := range row {
			cell = Safe(cell)
			line = append(append(line, "  "...), cell...)
			if i < len(row)-1 {
				line = append(line, strings.Repeat(" ", widths[i]-utf8.RuneCountInString(cell))...)
			}
		}
		if n == 0 && header != nil {
			p.put(p.styled(dim, string(line)))
		} else {
			p.put(string(line))
		}
	}
}

// Findings adds the closing section. Without findings it says none.
func (p *Page) Findings(fs Findings, none string) {
	p.Heading("Findings")
	if len(fs) == 0 {
		p.Prose(none)
	}
	for i, f := range fs {
		if i > 0 {
			p.put("")
		}
		p.put("  " + p.styled(severityStyles[f.Severity], strings.ToUpper(string(f.Severity))+":") + " " + p.styled(bold, Safe(f.Title)))
		p.labelled("observed", f.Observed...)
		p.labelled("inferred", f.Inferred)
		p.labelled("remedy", f.Remedy)
	}
}

func (p *Page) labelled(label string, paragraphs ...string) {
	const indent = 14
	lead := "    " + p.styled(dim, fmt.Sprintf("%-*s", indent-4, label))
	for _, s := range paragraphs {
		p.wrap(lead, indent, s)
		lead = strings.Repeat(" ", indent)
	}
}
