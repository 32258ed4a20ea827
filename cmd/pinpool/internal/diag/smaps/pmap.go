package smaps

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// pmapColumns names the figures in a row of pmap -X or -XX, from Size on. They
// are the kernel's fields of smaps, so they differ between machines.
type pmapColumns []string

// parsePmapHeader returns nil for any other line.
func parsePmapHeader(text string) pmapColumns {
	if !strings.Contains(text, "Inode") {
		return nil
	}
	words := strings.Fields(text)
	first := slices.Index(words, "Size")
	end := slices.IndexFunc(words, func(w string) bool { return w == "VmFlags" || strings.HasPrefix(w, "Mapping") })
	if first < 0 || end < first {
		return nil
	}
	return words[first:end]
}

// parse reads a row. Without a header it takes only the size from the figures.
func (columns pmapColumns) parse(row string) (*Mapping, error) {
	words := strings.Fields(row)
	const sizeAt = 5
	if len(words) < sizeAt+max(len(columns), 1) {
		return nil, errNoRow
	}
	start, err := strconv.ParseUint(words[0], 16, 64)
	size, ok := parseSize(words[sizeAt] + "kB")
	if err != nil || !ok {
		return nil, errNoRow
	}
	// The name of a file may look like a figure or a flag, but it is never absent.
	last := len(words)
	if words[sizeAt-1] != "0" {
		last--
	}
	flagsAt := sizeAt + max(len(columns), 1)
	for columns == nil && flagsAt < last && strings.Trim(words[flagsAt], "0123456789") == "" {
		flagsAt++
	}
	nameAt := flagsAt
	for nameAt < last && len(words[nameAt]) == 2 {
		nameAt++
	}
	if !slices.Contains(words[flagsAt:nameAt], "mr") { // a flag that all but the kernel's own mappings have
		nameAt = flagsAt + slices.Index(words[flagsAt:nameAt], "ex") + 1
	}
	m, err := parseMapping(fmt.Sprintf("%x-%x %s %s", start, start+uint64(size), strings.Join(words[1:sizeAt], " "), strings.Join(words[nameAt:], " ")))
	m.BaseName = m.Device != 0 && !strings.HasPrefix(m.Path, "/") && !strings.Contains(m.Path, "[")
	for i, key := range columns {
		err = errors.Join(err, m.set(key, words[sizeAt+i]+"kB"))
	}
	if nameAt > flagsAt {
		err = errors.Join(err, m.set("VmFlags", strings.Join(words[flagsAt:nameAt], " ")))
	}
	return m, err
}

var errNoRow = errors.New("expected an address range such as 7f00a000-7f00b000, or a whole row of pmap -X")
