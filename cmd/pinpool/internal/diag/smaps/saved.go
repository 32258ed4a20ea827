package smaps

import (
	"bufio"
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

// The most that is read.
const (
	MaxBytes    = 256 << 20
	MaxMappings = 1 << 20
)

// Reasons to refuse a whole text.
var (
	ErrTooLarge = fmt.Errorf("more than %d MiB or %d mappings; keep the lines of interest, or use maps in place of smaps", MaxBytes>>20, MaxMappings)
	ErrRollup   = errors.New("this is smaps_rollup, which has only totals; give the text of /proc/PID/smaps")
)

// A Dump is the mappings of one process, by address.
type Dump struct {
	Label    string // its heading, or what the log put around its first line
	Mappings []*Mapping
}

func (d *Dump) last() *Mapping { return d.Mappings[len(d.Mappings)-1] }

// ReadSaved finds the dumps of maps, smaps or pmap -X in text that has been
// through a log, mail or an editor. The notices say where the result may differ
// from the original's.
func ReadSaved(in io.Reader) (dumps []*Dump, notices []string, err error) {
	text, err := readText(in, MaxBytes)
	if err != nil {
		return nil, nil, err
	}
	r, err := readDumps(text, nil)
	if err != nil {
		return nil, nil, err
	}
	if r.backwards != 0 || len(r.dumps) > 1 {
		// Headings tell the processes apart, unless the log's prefixes do it better.
		if keyed, err := readDumps(text, findWriterKey(r.logged)); err == nil && (r.backwards != 0 || len(keyed.dumps) < len(r.dumps)) {
			r = keyed
		}
	}
	for _, d := range r.dumps {
		trimSuffixes(d.Mappings)
		slices.SortStableFunc(d.Mappings, func(a, b *Mapping) int { return cmp.Compare(a.Start, b.Start) })
	}
	return r.dumps, r.notices(), nil
}

// A launcher tears a line now and then, where its buffer ends. A log with fewer
// mappings than this for each torn line is refused, as any other damaged text is.
const mappingsPerTear = 5

func readDumps(text []string, key writerKey) (*reader, error) {
	r := &reader{key: key, open: map[string]*Dump{}}
	for l := range lines(text) {
		if err := r.take(l); err != nil {
			return nil, err
		}
	}
	switch {
	case len(r.dumps) == 0:
		return nil, r.whyNone()
	case r.torn > r.count/mappingsPerTear:
		return nil, r.damaged
	}
	return r, nil
}

var colourCode = regexp.MustCompile(`\x1b\[[0-9;]*[mK]`)

// readText returns text with ordinary spaces and line ends, and no colours. It is
// in blocks of whole lines, since one string would be copied as it grew.
func readText(in io.Reader, limit int) (blocks []string, err error) {
	text := bufio.NewReader(io.LimitReader(transform.NewReader(in, unicode.BOMOverride(transform.Nop)), int64(limit)+1))
	for buf := make([]byte, 32<<10); ; {
		n, _ := io.ReadFull(text, buf) // the next read fails in the same way
		rest, err := text.ReadString('\n')
		if limit -= n + len(rest); limit < 0 {
			return nil, ErrTooLarge
		}
		block := strings.ReplaceAll(string(buf[:n])+rest, "\u00a0", " ")
		block = strings.ReplaceAll(strings.ReplaceAll(block, "\r\n", "\n"), "\r", "\n")
		if strings.Contains(block, "\x1b") { // spares a copy
			block = colourCode.ReplaceAllString(block, "")
		}
		if blocks = append(blocks, block); errors.Is(err, io.EOF) {
			return blocks, nil
		} else if err != nil {
			return nil, err
		}
	}
}

// A reader sorts lines into dumps. Of its lines and line numbers, zero is none.
type reader struct {
	key     writerKey
	columns pmapColumns
	dumps   []*Dump
	open    map[string]*Dump // the latest of each writer
	latest  *Dump
	count   int             // of mappings
	logged  []loggedMapping // those with a log around them

	last           line  // that was taken
	prose, heading line  // the first and the last line of prose since then
	skipped        line  // the first line of prose inside a dump
	damaged        error // about the first line that could not be read
	cut            bool  // the latest was such a line, and perhaps only the cut-off end
	torn           int   // how many were not the end
	rollup         int
	backwards      int // the first mapping that is not above the one before
}

func (r *reader) take(l *line) (err error) {
	if l.kind == prose || l.kind == fieldLine && r.latest == nil {
		r.takeProse(l)
		return nil
	}
	if r.cut {
		if r.torn++; len(words(l.log)) == 0 {
			return r.damaged
		}
	}
	switch {
	case l.kind == fieldLine:
		// VmFlags is the last field. Any after it are those of a mapping whose line is lost.
		d := r.latest
		if len(r.key) > 0 {
			d = cmp.Or(r.open[r.key.of(l.log)], d)
		}
		if colon := strings.IndexByte(l.text, ':'); d.last().NoReserve == Unknown {
			err = d.last().set(l.text[:colon], l.text[colon+1:])
		}
	case r.count == MaxMappings:
		return ErrTooLarge
	default:
		err = r.takeMapping(l)
	}
	if r.cut = err != nil; r.cut {
		r.damaged = cmp.Or(r.damaged, fmt.Errorf("%v: %w", l, err))
		return nil
	}
	if r.last = *l; r.heading.number != 0 {
		r.skipped, r.prose, r.heading = cmp.Or(r.skipped, r.prose), line{}, line{}
	}
	return nil
}

func (r *reader) takeProse(l *line) {
	if columns := parsePmapHeader(l.text); columns != nil {
		r.columns = columns
		return
	}
	pmapTotals := r.columns != nil && (strings.HasSuffix(l.text, "==") || strings.HasSuffix(l.text, " KB"))
	// A rule, an ellipsis or the log's prefix alone says nothing.
	own := len(words(l.text))
	empty := own == 0 || strings.Contains(l.text, "```") || r.last.log != "" && own == len(words(r.last.log)) && l.text[0] == r.last.log[0]
	if !pmapTotals && !empty {
		r.prose, r.heading = cmp.Or(r.prose, *l), *l
	}
}

func (r *reader) takeMapping(l *line) error {
	parse := r.columns.parse
	if strings.HasPrefix(l.text[leading(l.text, isHex):], "-") {
		parse = parseMapping
	}
	m, err := parse(l.text)
	writer := r.key.of(l.log)
	switch {
	case err != nil:
		return err
	case findMapping(m.Path) >= 0:
		return errors.New("another mapping follows on the same line; put the line ends back")
	case strings.HasPrefix(m.Path, "[rollup]"):
		r.rollup, r.latest, r.prose = cmp.Or(r.rollup, l.number), nil, line{}
		delete(r.open, writer)
		return nil
	}
	d := r.open[writer]
	backwards := d != nil && m.Start < d.last().End
	headed := d != nil && strings.HasSuffix(r.heading.text, ":") && strings.HasSuffix(d.Label, ":") && len(r.key) == 0
	if d == nil || headed || backwards && r.heading.number != 0 {
		d = &Dump{Label: cmp.Or(r.heading.text, fmt.Sprint("from line ", l.number))}
		if len(r.key) > 0 {
			d.Label = strings.TrimSpace(l.log)
		}
		r.dumps, r.open[writer], r.prose = append(r.dumps, d), d, line{}
	} else if backwards {
		r.backwards = cmp.Or(r.backwards, l.number)
	}
	d.Mappings, r.latest = append(d.Mappings, m), d
	r.count++
	if l.log != "" {
		r.logged = append(r.logged, loggedMapping{log: l.log, address: m.Start})
	}
	return nil
}

func (r *reader) whyNone() error {
	const remedy = "give the text of /proc/PID/maps, /proc/PID/smaps or `pmap -Xp PID`"
	switch {
	case r.rollup != 0:
		return fmt.Errorf("line %d: %w", r.rollup, ErrRollup)
	case r.damaged != nil:
		return r.damaged
	case r.prose.number != 0:
		return fmt.Errorf("no mappings from %v on; %s", r.prose, remedy)
	}
	return errors.New("it is empty; " + remedy)
}

func (r *reader) notices() (notices []string) {
	notice := func(applies bool, format string, args ...any) {
		if applies {
			notices = append(notices, fmt.Sprintf(format, args...))
		}
	}
	skipped := cmp.Or(r.skipped, r.prose)
	notice(skipped.number != 0 && skipped.kind == prose, "%v is cut off or is no mapping; it and any others like it were left out", skipped)
	notice(r.damaged != nil && r.torn == 0, "%v; it may be cut off, and was left out", r.damaged)
	notice(r.torn > 0, "%v; the log has torn lines (%d), which were left out, so a finding may be missing", r.damaged, r.torn)
	notice(r.rollup != 0, "line %d: smaps_rollup has only totals, and was left out", r.rollup)
	notice(r.backwards != 0, "line %d: addresses repeat or go backwards, so this may be more than one process", r.backwards)
	final := r.dumps[len(r.dumps)-1]
	notice(slices.ContainsFunc(final.Mappings, func(m *Mapping) bool { return m.BaseName }),
		"pmap left out the directories, so what holds each file is a guess; `pmap -Xp` keeps them")
	// A whole file ends with the stack or a mapping of the kernel's.
	notice(r.last.unended && !kernelsName.MatchString(final.last().Path),
		"line %d has no line end and may be cut off; it was read as it stands", r.last.number)
	return notices
}
