package smaps

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unsafe"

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
	Label    string // its heading, or what the log put around its first line; no other has the same
	Mappings []*Mapping

	firstLine int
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
		r = r.byWriter(text)
	}
	taken := map[string]bool{"": true}
	for _, d := range r.dumps {
		if taken[d.Label] {
			d.Label = strings.TrimSpace(fmt.Sprint(d.Label, " from line ", d.firstLine))
		}
		taken[d.Label] = true
		trimSuffixes(d.Mappings)
		slices.SortStableFunc(d.Mappings, func(a, b *Mapping) int { return cmp.Compare(a.Start, b.Start) })
	}
	return r.dumps, r.notices(), nil
}

// byWriter reads text anew if the log's prefixes tell the processes apart better
// than its headings did. Otherwise it returns r.
func (r *reader) byWriter(text string) *reader {
	if key := findWriterKey(r.logged); len(key) > 0 {
		if keyed, err := readDumps(text, key); err == nil && (r.backwards != 0 || len(keyed.dumps) < len(r.dumps)) {
			return keyed
		}
	}
	return r
}

// A launcher tears a line now and then, where its buffer ends. A log with fewer
// mappings than this for each torn line is refused, as any other damaged text is.
const mappingsPerTear = 5

func readDumps(text string, key writerKey) (*reader, error) {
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

var terminalCode = regexp.MustCompile(`\x1b(\[[0-9;?]*[A-Za-z]|\(B)`)

// readText returns text with ordinary spaces and line ends, and no colours.
func readText(in io.Reader, limit int) (string, error) {
	all, err := io.ReadAll(io.LimitReader(transform.NewReader(in, unicode.BOMOverride(transform.Nop)), int64(limit)+1))
	if err != nil || len(all) > limit {
		return "", cmp.Or(err, ErrTooLarge)
	}
	text := unsafe.String(unsafe.SliceData(all), len(all)) // nothing else has these bytes, and they are many
	text = strings.ReplaceAll(text, "\u00a0", " ")
	text = strings.ReplaceAll(strings.ReplaceAll(text, "\r\n", "\n"), "\r", "\n")
	if strings.Contains(text, "\x1b") { // spares a copy
		text = terminalCode.ReplaceAllString(text, "")
	}
	return text, nil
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
	backwards      int  // the first mapping that is not above the one before
	baseNames      bool // some path lacks its directory
}

func (r *reader) take(l *line) error {
	if l.kind == prose || l.kind == fieldLine && r.latest == nil {
		r.takeProse(l)
		return nil
	}
	if r.cut {
		if len(words(l.log)) == 0 { // only a log tears lines
			return r.damaged
		}
		r.torn++
	}
	var err error
	switch {
	case l.kind == fieldLine:
		err = r.takeField(l)
	case r.count == MaxMappings:
		return ErrTooLarge
	default:
		err = r.takeMapping(l)
	}
	r.cut = err != nil
	if r.cut {
		r.damaged = cmp.Or(r.damaged, fmt.Errorf("%v: %w", l, err))
		return nil
	}
	r.last = *l
	if r.heading.number != 0 {
		r.skipped = cmp.Or(r.skipped, r.prose)
		r.prose, r.heading = line{}, line{}
	}
	return nil
}

func (r *reader) takeField(l *line) error {
	d := r.latest
	if len(r.key) > 0 {
		d = cmp.Or(r.open[r.key.of(l.log)], d)
	}
	if d.last().NoReserve != Unknown {
		return nil // VmFlags is the last field, so this is of a mapping whose line is lost
	}
	colon := strings.IndexByte(l.text, ':')
	return d.last().set(l.text[:colon], l.text[colon+1:])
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

// A log may drop the blank that ends the line of anonymous memory, and go on at once.
var gluedSuffix = regexp.MustCompile(`( 00:00 0)([[:punct:]])`)

func (r *reader) parse(text string) (*Mapping, error) {
	if isRange := strings.HasPrefix(text[leading(text, isHex):], "-"); !isRange {
		return r.columns.parse(text)
	}
	if m, err := parseMapping(text); err == nil {
		return m, nil
	}
	return parseMapping(gluedSuffix.ReplaceAllString(text, "$1 $2"))
}

func (r *reader) takeMapping(l *line) error {
	m, err := r.parse(l.text)
	writer := r.key.of(l.log)
	switch {
	case err != nil:
		return err
	case findMapping(m.Path) >= 0:
		return errors.New("another mapping follows on the same line; put the line ends back")
	case strings.HasPrefix(m.Path, "[rollup]"):
		r.rollup = cmp.Or(r.rollup, l.number)
		r.latest, r.prose = nil, line{}
		delete(r.open, writer)
		return nil
	}
	d := r.open[writer]
	backwards := d != nil && m.Start < d.last().End
	if d == nil || backwards && r.heading.number != 0 || len(r.key) == 0 && alike(r.heading.text, d.Label) {
		d = r.startDump(writer, l)
	} else if backwards {
		r.backwards = cmp.Or(r.backwards, l.number)
	}
	d.Mappings = append(d.Mappings, m)
	r.latest = d
	r.count++
	r.baseNames = r.baseNames || m.BaseName
	if l.log != "" {
		r.logged = append(r.logged, loggedMapping{log: l.log, address: m.Start})
	}
	return nil
}

// alike reports whether two lines are headings of one kind, as "rank 0:" and "rank 1:" are.
func alike(a, b string) bool {
	return strings.HasSuffix(a, ":") && strings.HasSuffix(b, ":") && len(words(a)) == len(words(b))
}

func (r *reader) startDump(writer string, first *line) *Dump {
	label := r.heading.text
	if len(r.key) > 0 {
		label = strings.TrimSpace(first.log)
	}
	d := &Dump{Label: label, firstLine: first.number}
	r.dumps = append(r.dumps, d)
	r.open[writer] = d
	r.prose = line{} // it was the dump's title
	return d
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
	notice(r.baseNames, "pmap left out the directories, so what holds each file is a guess; `pmap -Xp` keeps them")
	// A whole file ends with the stack or a mapping of the kernel's.
	notice(r.last.unended && !kernelsName.MatchString(r.dumps[len(r.dumps)-1].last().Path),
		"line %d has no line end and may be cut off; it was read as it stands", r.last.number)
	return notices
}
