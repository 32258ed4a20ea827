package smaps

import (
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

type lineKind uint8

const (
	prose lineKind = iota
	mappingLine
	fieldLine
)

// A line is told apart by its own shape, wherever that starts. So nothing here
// knows any log's format.
type line struct {
	number  int
	kind    lineKind
	unended bool // the file stops before its line end
	text    string
	log     string // what stands around the text
}

func (l line) String() string { return fmt.Sprintf("line %d (%.60q)", l.number, l.text) }

// lines yields the lines of a text, and in place of a quotation the lines inside
// it. Each is valid until the next.
func lines(text string) iter.Seq[*line] {
	return func(yield func(*line) bool) {
		var l line
		for raw := range strings.Lines(text) {
			l.number++
			l.kind, l.log, l.text = dissect(raw)
			inside, log := cutQuoted(l.log, l.text)
			l.unended = inside == "" && !strings.HasSuffix(raw, "\n")
			if inside == "" && !yield(&l) {
				return
			}
			for raw := range strings.Lines(inside) { // one string may hold a whole file
				l.kind, _, l.text = dissect(raw)
				l.log = log
				if !yield(&l) {
					return
				}
			}
		}
	}
}

func dissect(raw string) (kind lineKind, log, text string) {
	raw = strings.TrimSpace(raw)
	if i := findMapping(raw); i >= 0 {
		return mappingLine, raw[:i], raw[i:]
	}
	if i := findField(raw); i >= 0 {
		return fieldLine, raw[:i], raw[i:]
	}
	return prose, "", raw
}

// findMapping returns where a mapping starts in s, or -1. It looks for
// permissions after an address or before an offset, so it finds a damaged one too.
func findMapping(s string) int {
	const addressDigits = 8 // at least

	if !strings.Contains(s, "-") && !strings.Contains(s, "rwx") { // as on most lines of smaps
		return -1
	}
	for i := 0; i+4 <= len(s); i++ {
		if !isPermissions(s[i:i+4]) || i > 0 && s[i-1] > ' ' || i+4 < len(s) && s[i+4] > ' ' {
			continue
		}
		before := strings.TrimRight(s[:i], " \t")
		digits := trailing(before, isHex)
		start := len(before) - digits
		if first, ok := strings.CutSuffix(before[:start], "-"); ok && digits > 0 {
			// A range starts with no more digits than it ends with; any others are the log's.
			if n := min(trailing(first, isHex), digits); n >= min(digits, addressDigits) {
				return len(first) - n
			}
		}
		if digits >= addressDigits || leading(strings.TrimSpace(s[i+4:]), isHex) >= addressDigits {
			return start
		}
	}
	return -1
}

// namedFields are known without "kB": some have no unit, and damage to the others has to be noticed.
var namedFields = []string{"VmFlags", "THPeligible", "ProtectionKey", "KernelPageSize", "Rss", "Shared_Hugetlb", "Private_Hugetlb"}

// findField returns where a field of smaps, such as "Rss:  4 kB", starts in s, or -1.
func findField(s string) int {
	for at := 0; at < len(s); at++ {
		key := s[at : at+leading(s[at:], isLetter)]
		at += len(key)
		value, ok := strings.CutPrefix(s[at:], ":")
		if !ok || key == "" || key[0] > 'Z' { // the kernel's start with a capital
			continue
		}
		if strings.HasPrefix(value[leading(value, isBlankOrDigit):], "kB") || slices.Contains(namedFields, key) {
			return at - len(key)
		}
	}
	return -1
}

func isPermissions(s string) bool {
	return (s[0] == 'r' || s[0] == '-') && (s[1] == 'w' || s[1] == '-') && (s[2] == 'x' || s[2] == '-') && isLetter(s[3])
}

func isLetter(c byte) bool       { return 'a' <= c|0x20 && c|0x20 <= 'z' || c == '_' }
func isHex(c byte) bool          { return 'a' <= c|0x20 && c|0x20 <= 'f' || '0' <= c && c <= '9' }
func isBlankOrDigit(c byte) bool { return c <= ' ' || '0' <= c && c <= '9' }

// leading and trailing count the bytes of a class at one end of s. They run on
// millions of lines, where strings.TrimFunc takes several times as long.
func leading(s string, class func(byte) bool) (n int) {
	for n < len(s) && class(s[n]) {
		n++
	}
	return n
}

func trailing(s string, class func(byte) bool) (n int) {
	for n < len(s) && class(s[len(s)-1-n]) {
		n++
	}
	return n
}

// cutQuoted ends text where it closes a quotation that is open at its start, as
// in JSON, CSV and logfmt. It returns what is inside, or "" without a quotation.
func cutQuoted(before, text string) (inside, around string) {
	if before == "" {
		return "", ""
	}
	for _, quote := range []string{`"`, "'", "`"} {
		if (strings.Count(before, quote)-strings.Count(before, `\`+quote))%2 == 0 {
			continue
		}
		// In a list of strings, the quotations that follow hold the next lines.
		var items []string
		for {
			item, rest, closed := cutUnescaped(text, quote)
			if kind, _, _ := dissect(item); !closed || kind == prose {
				break
			}
			items = append(items, escapeSequence.ReplaceAllStringFunc(item, unescape))
			around = rest
			_, text, _ = strings.Cut(rest, quote)
		}
		if len(items) > 0 {
			return strings.Join(items, "\n"), before + around
		}
	}
	return "", ""
}

func cutUnescaped(s, quote string) (before, after string, found bool) {
	for i := 0; i < len(s); i++ {
		switch s[i] {
		case '\\':
			i++
		case quote[0]:
			return s[:i], s[i+1:], true
		}
	}
	return "", "", false
}

var escapeSequence = regexp.MustCompile(`\\(u[[:xdigit:]]{4}|x[[:xdigit:]]{2}|[nrt[:punct:]])`)

func unescape(sequence string) string {
	if s, err := strconv.Unquote(`"` + sequence + `"`); err == nil {
		return s
	}
	return sequence[1:] // such as JSON's \/ and Python's \'
}

var (
	kernelsName = regexp.MustCompile(`^\[[a-z_]+(:[^\]]*)?\]`)
	numbered    = regexp.MustCompile(`\w*\d\w*`)
)

// trimSuffixes takes from the names what a log put after each line. Anonymous
// memory shows what that is, since it has no name or one in brackets.
func trimSuffixes(mappings []*Mapping) {
	rest := func(m *Mapping) string { return strings.TrimSpace(kernelsName.ReplaceAllString(m.Path, "")) }
	i := slices.IndexFunc(mappings, func(m *Mapping) bool {
		return m.Device == 0 && m.Inode == 0 && !strings.HasPrefix(m.Path, "/") && rest(m) != ""
	})
	if i < 0 {
		return
	}
	suffix, err := regexp.Compile(`\s*` + numbered.ReplaceAllString(regexp.QuoteMeta(rest(mappings[i])), `\w+`) + "$")
	if err != nil { // bytes that are no UTF-8 make no pattern
		return
	}
	for _, m := range mappings {
		if !m.Deleted {
			m.setName(suffix.ReplaceAllString(m.Path, ""))
		}
	}
}
