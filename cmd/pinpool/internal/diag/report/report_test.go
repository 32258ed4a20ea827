package report

import (
	"encoding/json"
	"strings"
	"testing"
)

func TestSafe(t *testing.T) {
	for text, want := range map[string]string{
		`données "x" \ 数据`: `données "x" \ 数据`,
		"a\x1b[2J\r\n\tb":  `a\x1b[2J\r\n\tb`,
		"\x7f\x9b\u009b":   `\x7f\x9b\u009b`,
		"\u202egpj":        `\u202egpj`,
	} {
		if got := Safe(text); got != want {
			t.Errorf("%q: got %s, want %s", text, got, want)
		}
	}
}

func TestJSONEscapesWithoutLoss(t *testing.T) {
	const name = "é\x1b\x7f\u009b\U000e0041"
	var out strings.Builder
	var back string
	if err := WriteJSON(&out, name); err != nil {
		t.Fatal(err)
	}
	line := strings.TrimSuffix(out.String(), "\n")
	if err := json.Unmarshal([]byte(line), &back); err != nil || back != name || Safe(line) != line {
		t.Errorf("wrote %q, read %q, %v", line, back, err)
	}
}

func TestBytes(t *testing.T) {
	for n, want := range map[uint64]string{0: "0 B", 1023: "1023 B", 64 << 10: "64 KiB", 3 << 29: "1.5 GiB", 1<<64 - 1: "16 EiB"} {
		if got := Bytes(n); got != want {
			t.Errorf("%d: got %s, want %s", n, got, want)
		}
	}
}

func TestPage(t *testing.T) {
	page := Page{Label: "[0] "}
	page.Table([]string{"A", "B"}, [][]string{{"µs\a", "x"}, {"y"}})
	page.Findings(Findings{
		{Severity: Note, Title: "Mild", Observed: []string{"one", "two"}, Inferred: "i", Remedy: "r"},
		{Severity: Problem, Title: "Grave", Observed: []string{"o"}, Inferred: strings.Repeat("123456789 ", 9), Remedy: "r"},
	}.WorstFirst(), "")
	want := `[0]   A     B
[0]   µs\a  x
[0]   y
[0]
[0] Findings
[0]   PROBLEM: Grave
[0]     observed  o
[0]     inferred  123456789 123456789 123456789 123456789 123456789 123456789 123456789 123456789
[0]               123456789
[0]     remedy    r
[0]
[0]   NOTE: Mild
[0]     observed  one
[0]               two
[0]     inferred  i
[0]     remedy    r
`
	if got := page.String(); got != want {
		t.Errorf("got:\n%s", got)
	}
}
