package report

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"golang.org/x/sys/unix"
)

// Safe replaces whatever a terminal might act on with an escape such as \x1b.
func Safe(s string) string {
	return escape(s, func(char string) string { return strings.Trim(strconv.QuoteToASCII(char), `"`) })
}

func escape(s string, with func(char string) string) string {
	var done strings.Builder
	for {
		i := strings.IndexFunc(s, func(r rune) bool { return r < ' ' || r > '~' && (r == utf8.RuneError || !unicode.IsPrint(r)) })
		if i < 0 {
			return done.String() + s
		}
		_, size := utf8.DecodeRuneInString(s[i:])
		done.WriteString(s[:i] + with(s[i:i+size]))
		s = s[i+size:]
	}
}

// WriteJSON writes a report as one line, in one write.
func WriteJSON[T any](w io.Writer, report T) error {
	text, err := json.Marshal(report)
	if err != nil {
		return err
	}
	// The encoder leaves DEL, the C1 controls and direction marks as they are.
	_, err = fmt.Fprintln(w, escape(string(text), func(char string) (escaped string) {
		for _, unit := range utf16.Encode([]rune(char)) {
			escaped += fmt.Sprintf(`\u%04x`, unit)
		}
		return escaped
	}))
	return err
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
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, max(len(row), len(header))) // a short row would end the columns
		for i, cell := range row {
			cells[i] = Safe(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	_ = table.Flush() // into memory
	for line := range strings.Lines(text.String()) {
		if line = "  " + strings.TrimSuffix(line, "\n"); header != nil {
			line, header = p.styled(dim, line), nil
		}
		p.put(line)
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
