package smaps

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// A LineError names the line that could not be read.
type LineError struct {
	Line int
	Text string // its beginning
	Err  error
}

func (e *LineError) Error() string { return fmt.Sprintf("line %d (%q): %v", e.Line, e.Text, e.Err) }

func (e *LineError) Unwrap() error { return e.Err }

func lineError(number int, line []byte, err error) *LineError {
	const shown = 60
	if len(line) > shown {
		line = append(line[:shown:shown], "..."...)
	}
	return &LineError{number, string(line), err}
}

// ReadPasted reads text that has been through mail, an editor or a web page,
// and returns the mappings by address. It skips text above and below them.
// Anything else between them is an error, since it may be part of a broken line.
// The notices name lines at which the result may differ from the original's.
func ReadPasted(r io.Reader) (mappings []Mapping, notices []string, err error) {
	var p pasteParser
	err = eachBlock(asUTF8(r), MaxBytes, func(block []byte) error {
		for line := range bytes.Lines(normalize(block)) {
			if err := p.take(line); err != nil {
				return err
			}
		}
		return nil
	})
	if errors.Is(err, bufio.ErrTooLong) {
		err = fmt.Errorf("line %d is too long to be part of a maps file", p.line+1)
	}
	if err != nil {
		return nil, nil, err
	}
	if len(p.mappings) == 0 {
		return nil, nil, p.nothingFound()
	}
	slices.SortStableFunc(p.mappings, func(a, b Mapping) int { return cmp.Compare(a.Start, b.Start) })
	return p.mappings, p.notices(), nil
}

// asUTF8 decodes text that starts with the byte-order mark of UTF-16.
func asUTF8(r io.Reader) io.Reader {
	buffered := bufio.NewReader(r)
	if first, _ := buffered.Peek(1); len(first) == 1 && first[0] >= 0xfe { // an error comes again with the next read
		return transform.NewReader(buffered, unicode.BOMOverride(transform.Nop))
	}
	return buffered
}

type pasteParser struct {
	parser
	line       int        // the number of the latest line
	title      *LineError // the first line above the mappings
	stray      *LineError // the first line below them, which is an error if more follow
	unfinished bool       // the latest line was read, but had no line end
	backwards  int        // the first line whose mapping is not above the one before
}

// resemblesMapping finds what is left of a damaged or prefixed line.
var resemblesMapping = regexp.MustCompile(`(?i)[0-9a-f]{8}-[0-9a-f]{8}|\s[r-][w-][x-][ps]\s+[0-9a-f]{8}`)

func (p *pasteParser) take(raw []byte) error {
	p.line++
	line := undecorate(raw)
	if len(line) == 0 {
		return nil
	}
	if p.stray != nil {
		return p.takeBelow(line)
	}
	before := len(p.mappings)
	switch err := p.add(line); {
	case errors.Is(err, ErrTooLarge):
		return err
	case err == nil:
		p.unfinished = raw[len(raw)-1] != '\n'
		if p.backwards == 0 && before > 0 && len(p.mappings) > before && p.mappings[before].Start < p.mappings[before-1].End {
			p.backwards = p.line
		}
	case before > 0:
		p.stray = lineError(p.line, line, err)
	case resemblesMapping.Match(line[:min(len(line), 256)]):
		return lineError(p.line, line, err)
	case p.title == nil:
		p.title = lineError(p.line, line, err)
	}
	return nil
}

// takeBelow checks that the stray line was the end of the mappings.
func (p *pasteParser) takeBelow(line []byte) error {
	trial := parser{mappings: []Mapping{{}}}
	// Prose such as "Kernel: 6.1" passes for a field, but changes nothing.
	if trial.add(line) == nil && (len(trial.mappings) > 1 || trial.mappings[0] != Mapping{}) {
		return p.stray
	}
	return nil
}

func (p *pasteParser) nothingFound() error {
	const remedy = "give the text of /proc/PID/maps or /proc/PID/smaps"
	if p.title == nil {
		return errors.New("it is empty; " + remedy)
	}
	return fmt.Errorf("no mappings from %w; %s", p.title, remedy)
}

func (p *pasteParser) notices() []string {
	var notices []string
	if p.backwards != 0 {
		notices = append(notices, fmt.Sprintf("line %d: addresses repeat or go backwards, so this may be more than one process", p.backwards))
	}
	if p.stray != nil {
		notices = append(notices, fmt.Sprintf("line %d (%q) is cut off or is no mapping; the text from there on was left out", p.stray.Line, p.stray.Text))
	}
	// A whole file ends with the stack or a mapping of the kernel's.
	last := p.mappings[len(p.mappings)-1].Path
	if whole := strings.HasPrefix(last, "[") && strings.HasSuffix(last, "]"); p.unfinished && !whole {
		notices = append(notices, fmt.Sprintf("line %d has no line end and may be cut off; it was read as it stands", p.line))
	}
	return notices
}

// undecorate strips indentation and quoting, and empties a line that is only a
// code fence or an ellipsis.
func undecorate(line []byte) []byte {
	line = bytes.TrimSpace(line)
	if len(line) > 0 && 'A' <= line[0] && line[0] <= 'Z' { // a field, as most lines of smaps are
		return line
	}
	for len(line) > 0 && line[0] == '>' {
		line = bytes.TrimSpace(line[1:])
	}
	switch string(line) {
	case "...", "…", "[...]", "[…]":
		return nil
	}
	if bytes.HasPrefix(line, []byte("```")) {
		return nil
	}
	if code, ok := bytes.CutPrefix(line, []byte("`")); ok {
		return bytes.TrimSpace(bytes.TrimSuffix(code, []byte("`")))
	}
	return line
}

// normalize returns text with plain spaces and no colours, in which lines end with a line feed.
func normalize(text []byte) []byte {
	replace := func(old, with string) {
		if bytes.Contains(text, []byte(old)) { // spares a copy
			text = bytes.ReplaceAll(text, []byte(old), []byte(with))
		}
	}
	replace("\ufeff", "")
	replace("\u00a0", " ")
	if bytes.IndexByte(text, '\n') < 0 {
		replace("\r", "\n")
	}
	if bytes.IndexByte(text, '\x1b') >= 0 {
		text = colourCode.ReplaceAll(text, nil)
	}
	return text
}

var colourCode = regexp.MustCompile(`\x1b\[[0-9;]*[mK]`)
