package smaps

import (
	"iter"
	"regexp"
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
	number int
	kind   lineKind
	text   string
	log    string // what stands around the text
}

// lines yields the lines that are not blank.
func lines(text string) iter.Seq[line] {
	return func(yield func(line) bool) {
		number := 0
		for raw := range strings.Lines(text) {
			number++
			l := dissect(number, raw)
			inside, after, quoted := cutQuoted(l.log, l.text)
			if !quoted {
				if l.text != "" && !yield(l) {
					return
				}
				continue
			}
			for raw := range strings.Lines(unescape.Replace(inside)) { // one string may hold a whole file
				inner := dissect(number, raw)
				if inner.log = l.log + after; inner.text != "" && !yield(inner) {
					return
				}
			}
		}
	}
}

func dissect(number int, raw string) line {
	raw = strings.TrimSpace(raw)
	if i := findMapping(raw); i >= 0 {
		return line{number, mappingLine, raw[i:], raw[:i]}
	}
	if i := findField(raw); i >= 0 {
		return line{number, fieldLine, raw[i:], raw[:i]}
	}
	return line{number, prose, raw, ""}
}

// findMapping returns where a mapping starts in s, or -1. It looks for
// permissions after an address or before an offset, so it finds a damaged one too.
func findMapping(s string) int {
	const addressDigits = 8                                       // at least
	if !strings.Contains(s, "-") && !strings.Contains(s, "rwx") { // as on most lines of smaps
		return -1
	}
	for i := 0; i+4 <= len(s); i++ {
		if s[i] != 'r' && s[i] != '-' || s[i+1] != 'w' && s[i+1] != '-' || s[i+3] == '-' ||
			i > 0 && s[i-1] > ' ' || i+4 < len(s) && s[i+4] > ' ' {
			continue
		}
		before, after := strings.TrimSpace(s[:i]), strings.TrimSpace(s[i+4:])
		start := len(strings.TrimRightFunc(before, isHex))
		digits := len(before) - start
		if first, ok := strings.CutSuffix(before[:start], "-"); ok && digits > 0 {
			// A range starts with no more digits than it ends with; any others are the log's.
			if n := min(len(first)-len(strings.TrimRightFunc(first, isHex)), digits); n >= min(digits, addressDigits) {
				return len(first) - n
			}
		}
		if digits >= addressDigits || len(after)-len(strings.TrimLeftFunc(after, isHex)) >= addressDigits {
			return start
		}
	}
	return -1
}

func isHex(r rune) bool { return '0' <= r && r <= '9' || 'a' <= r|0x20 && r|0x20 <= 'f' }

func isBlankOrDigit(r rune) bool { return r <= ' ' || '0' <= r && r <= '9' }

// findField returns where a field of smaps, such as "Rss:  4 kB", starts in s, or -1.
func findField(s string) int {
	start := 0 // of the latest word
	for i := range len(s) {
		if c := s[i]; c == '_' || 'a' <= c|0x20 && c|0x20 <= 'z' {
			continue
		}
		key := s[start:i]
		if start = i + 1; s[i] != ':' {
			continue
		}
		switch key {
		case "":
		case "VmFlags", "THPeligible", "ProtectionKey", "KernelPageSize", "Rss", "Shared_Hugetlb", "Private_Hugetlb":
			return i - len(key)
		default:
			if figure, _, ok := strings.Cut(s[start:], " kB"); ok && strings.TrimFunc(figure, isBlankOrDigit) == "" {
				return i - len(key)
			}
		}
	}
	return -1
}

// cutQuoted ends text where it closes a quotation that is open at its start, as
// in JSON, CSV and logfmt.
func cutQuoted(before, text string) (inside, after string, ok bool) {
	if before == "" {
		return "", "", false
	}
	for _, quote := range []string{`"`, "'", "`"} {
		if (strings.Count(before, quote)-strings.Count(before, `\`+quote))%2 == 0 {
			continue
		}
		for i := 0; i < len(text); i++ {
			switch text[i] {
			case '\\':
				i++
			case quote[0]:
				return text[:i], text[i+1:], true
			}
		}
	}
	return "", "", false
}

var unescape = strings.NewReplacer(`\n`, "\n", `\r`, "", `\t`, "\t", `\/`, "/", `\"`, `"`, `\'`, "'", `\\`, `\`)

var (
	kernelsName = regexp.MustCompile(`^\[[a-z_]+(:[^\]]*)?\]`)
	numbered    = regexp.MustCompile(`\w*\d\w*`)
)

// trimSuffixes takes from the names what a log put after each line. Anonymous
// memory shows what that is, since it has no name or one in brackets.
func trimSuffixes(mappings []Mapping) {
	var suffix *regexp.Regexp
	for i := 0; i < len(mappings) && suffix == nil; i++ {
		if m := &mappings[i]; m.Device == 0 && m.Inode == 0 && !strings.HasPrefix(m.Path, "/") {
			if rest := strings.TrimSpace(kernelsName.ReplaceAllString(m.Path, "")); rest != "" {
				// Bytes that are no UTF-8 make no pattern, and the names then stay as they are.
				suffix, _ = regexp.Compile(`\s*` + numbered.ReplaceAllString(regexp.QuoteMeta(rest), `\w+`) + "$")
			}
		}
	}
	for i := 0; i < len(mappings) && suffix != nil; i++ {
		if m := &mappings[i]; !m.Deleted {
			m.setName(suffix.ReplaceAllString(m.Path, ""))
		}
	}
}
