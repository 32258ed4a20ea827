package smaps

import (
	"cmp"
	"slices"
	"strings"
	"unicode"
)

// A writerKey lists which words of a log's prefix tell the processes apart that
// wrote to it. A rank does, and a time or a line number does not.
type writerKey []int

func words(log string) []string {
	const most = 48
	all := strings.FieldsFunc(log, func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) })
	return all[:min(len(all), most)]
}

func (k writerKey) of(log string) string {
	if len(k) == 0 {
		return ""
	}
	return k.pick(words(log))
}

func (k writerKey) pick(words []string) (writer string) {
	for _, i := range k {
		if i < len(words) {
			writer += words[i] + " "
		}
	}
	return writer
}

type loggedMapping struct {
	log     string
	words   []string
	address uintptr
}

// findWriterKey goes by the fact that a process lists its mappings by address:
// it returns the words that sort the lines into the fewest such lists.
func findWriterKey(all []loggedMapping) (key writerKey) {
	var values []map[string]bool // that each word takes
	for i := range all {
		all[i].words = words(all[i].log)
		for at, word := range all[i].words {
			if at == len(values) {
				values = append(values, map[string]bool{})
			}
			values[at][word] = true
		}
	}
	for at := range values {
		if len(values[at]) > 1 {
			key = append(key, at)
		}
	}
	// While a word that differs on each line is in the key, no other seems to matter.
	slices.SortStableFunc(key, func(a, b int) int { return cmp.Compare(len(values[b]), len(values[a])) })
	best := key.cost(all)
	for _, at := range slices.Clone(key) {
		without := slices.DeleteFunc(slices.Clone(key), func(other int) bool { return other == at })
		if cost := without.cost(all); cost <= best {
			key, best = without, cost
		}
	}
	if best >= writerKey(nil).cost(all) {
		return nil
	}
	return key
}

// One more writer explains a step out of order better than none does.
const costOfWriter, costOfDisorder = 2, 3

func (k writerKey) cost(all []loggedMapping) int {
	latest := map[string]uintptr{}
	var notUp, notDown int // some viewers show a log's last line first
	for _, m := range all {
		writer := k.pick(m.words)
		previous, seen := latest[writer]
		if seen && m.address <= previous {
			notUp++
		}
		if seen && m.address >= previous {
			notDown++
		}
		latest[writer] = m.address
	}
	return costOfWriter*len(latest) + costOfDisorder*min(notUp, notDown)
}
