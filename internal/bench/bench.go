// Package bench measures the library through its public API, in the way that the programs in benchmarks/peers
// measure UCX, Open MPI and MPICH.
package bench

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// batches is how many timed batches stand behind a figure.
const batches = 9

// quickFactor is how many times fewer rounds a quick run makes.
const quickFactor = 200

// touchFactor is how many times fewer rounds are made of messages that are written and read, which take longer.
const touchFactor = 4

// Median returns the median of values, of which there must be at least one.
func Median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// tenths rounds x to one decimal, which is all that a time in nanoseconds is good for.
func tenths(x float64) float64 { return math.Round(x*10) / 10 }

// A Size is a number of bytes.
type Size int

// Units of Size.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB
)

// maxSize keeps sums of a few sizes far from overflow.
const maxSize = 1024 * GiB

var units = []struct {
	name string
	size Size
}{{"GiB", GiB}, {"MiB", MiB}, {"KiB", KiB}, {"B", 1}}

// String gives s in the largest unit that divides it.
func (s Size) String() string {
	for _, u := range units {
		if s >= u.size && s%u.size == 0 {
			return fmt.Sprintf("%d %s", s/u.size, u.name)
		}
	}
	return fmt.Sprintf("%d B", int(s))
}

// ParseSizes reads sizes such as 8, 4KiB or 1M. An item A..B stands for A and its doublings up to B.
func ParseSizes(items []string) ([]Size, error) {
	var sizes []Size
	for _, item := range items {
		from, to, isRange := strings.Cut(item, "..")
		if !isRange {
			to = from
		}
		first, ok1 := parseSize(from)
		last, ok2 := parseSize(to)
		if !ok1 || !ok2 || first > last || isRange && first == 0 {
			return nil, fmt.Errorf("%q is not a size; write it like 8, 4KiB or 8..1MiB, up to %v", item, maxSize)
		}
		for s := first; s <= last; s = max(2*s, 1) {
			sizes = append(sizes, s)
		}
	}
	return sizes, nil
}

func parseSize(text string) (Size, bool) {
	text = strings.TrimSpace(text)
	digits := strings.TrimRight(text, "BKMGIbkmgi")
	suffix, unit := text[len(digits):], Size(0)
	if suffix == "" {
		unit = 1
	}
	for _, u := range units {
		if strings.EqualFold(suffix, u.name) || strings.EqualFold(suffix, u.name[:1]) {
			unit = u.size
		}
	}
	n, err := strconv.Atoi(strings.TrimSpace(digits))
	if err != nil || unit == 0 || n < 0 || Size(n) > maxSize/unit {
		return 0, false
	}
	return Size(n) * unit, true
}

// OneOf returns an error unless value is among choices.
func OneOf[T ~string](what string, value T, choices []T) error {
	if slices.Contains(choices, value) {
		return nil
	}
	return fmt.Errorf("unknown %s %q; choose from %v", what, value, choices)
}
