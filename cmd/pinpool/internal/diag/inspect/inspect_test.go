package inspect

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/pinpool/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/numa"
)

const job = `00400000-00500000 r--p 00000000 08:01 11 /home/me/app
00500000-00600000 r-xp 00100000 08:01 11 /home/me/app
01000000-01021000 rw-p 00000000 00:00 0 [heap]
7f0000000000-7f0000400000 ---p 00000000 00:00 0
7f0001000000-7f0001400000 rw-p 00000000 00:00 0
7f0002000000-7f0002002000 rw-p 00000000 00:00 0
7f0003000000-7f0003400000 rw-s 00000000 08:01 12 /scratch/out.dat
7f0004000000-7f0004400000 r--p 00000000 08:01 13 /scratch/in.dat
7f0005000000-7f0005400000 r--s 00000000 00:01 0 /SYSV0000162e (deleted)
7f0006000000-7f0006400000 r--p 00000000 08:01 14 /usr/lib/locale/locale-archive
7f0007000000-7f0007400000 r--p 00000000 08:01 15 /opt/mpi/lib/libmpi.so.40
7f0008000000-7f0008200000 rw-s 00000000 00:05 16 /dev/nvidiactl
7f0009000000-7f0009200000 r--s 00000000 00:01 17 /memfd:pinpool (deleted)
7f000a000000-7f000a400000 r--s 00000000 00:1a 18 /dev/shm/ompi.1/pmix_dstor_ds21_9/smseg-0
7ffc00000000-7ffc00021000 rw-p 00000000 00:00 0 [stack]
7ffc00100000-7ffc00102000 r-xp 00000000 00:00 0 [vdso]
`

func saved(t *testing.T, text string, opts Options) *Report {
	t.Helper()
	rep, err := Saved(strings.NewReader(text), opts)
	if err != nil {
		t.Fatal(err)
	}
	return rep
}

func summary(findings report.Findings) string {
	var parts []string
	for _, f := range findings {
		parts = append(parts, fmt.Sprint(f.Severity, " ", f.ID))
	}
	return strings.Join(parts, ", ")
}

func TestNoiseIsHidden(t *testing.T) {
	const findings = "problem read-only, warning read-only, warning disk-file"
	rep := saved(t, job, Options{})
	var paths []string
	for _, m := range rep.Mappings {
		paths = append(paths, m.Path)
	}
	if want := []string{"[heap]", "", "/scratch/out.dat", "/scratch/in.dat", "/SYSV0000162e"}; !slices.Equal(paths, want) || rep.Hidden != 11 {
		t.Errorf("got %q and %d hidden", paths, rep.Hidden)
	}
	all := saved(t, job, Options{All: true})
	if len(all.Mappings) != 16 || summary(rep.Findings) != findings || !reflect.DeepEqual(all.Findings, rep.Findings) {
		t.Errorf("got %s; of all %d: %s", summary(rep.Findings), len(all.Mappings), summary(all.Findings))
	}
}

func TestSelection(t *testing.T) {
	for selector, want := range map[string]string{
		"0x7F00000000ff":            "problem no-access",
		"7f0008000000":              "warning device-memory",
		"7f0003000000-7f0003400000": "warning disk-file",
		"/scratch/":                 "warning read-only, warning disk-file",
		"libmpi":                    "warning read-only",
		"[heap]":                    "",
	} {
		if got := summary(saved(t, job, Options{Only: Select(selector)}).Findings); got != want {
			t.Errorf("%s: got %q, want %q", selector, got, want)
		}
	}
	if _, err := Saved(strings.NewReader(job), Options{Only: Select("0x7f0000400000")}); err == nil {
		t.Error("the address past a mapping is in it")
	}
}

func manyMappings(n int, fields string) []byte {
	var text []byte
	for i := range n {
		start := 0x7f0000000000 + i<<24
		text = fmt.Appendf(text, "%x-%x rw-s 00000000 00:1a %d   /dev/shm/ring %[3]d\n%s", start, start+1<<20, i+1, fields)
	}
	return text
}

func TestALongTableKeepsWhatMatters(t *testing.T) {
	rep := saved(t, string(manyMappings(1000, ""))+"7ff000000000-7ff000001000 r--s 00000000 00:1a 7 /dev/shm/small\n", Options{})
	var page report.Page
	rep.Print(&page)
	if table, _, _ := strings.Cut(page.String(), "Not shown: 971 other"); strings.Count(table, "\n") != maxRows+2 || !strings.Contains(table, "small") {
		t.Errorf("got:\n%s", page.String())
	}
}

func TestParseNUMAMaps(t *testing.T) {
	got := parseNUMAMaps("1000 bind:1 file=/dev/shm/a\\040N7\\0755 dirty=5 N0=2 N12=3 kernelpagesize_kB=4\n2000 prefer (many):0-1\n")
	if want := map[uintptr]map[numa.Node]int64{0x1000: {0: 2, 12: 3}, 0x2000: {}}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestDistance(t *testing.T) {
	cards := []rdma.Info{
		{Name: "mlx5_0", Node: 0, CharDevices: []string{"/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"}},
		{Name: "mlx5_1", Node: 1, CharDevices: []string{"/dev/infiniband/uverbs1", "/dev/infiniband/rdma_cm"}},
		{Name: "rxe0", Node: numa.Unknown, CharDevices: []string{"/dev/infiniband/uverbs2"}},
	}
	buffer := []*Mapping{{PagesByNode: map[numa.Node]int64{0: 95, 1: 5}}}
	for open, want := range map[string]string{
		"uverbs0":         "",
		"uverbs1 rdma_cm": "warning far-pages",
		"uverbs0 uverbs1": "",
		"uverbs2":         "",
	} {
		paths := map[string]bool{}
		for name := range strings.FieldsSeq(open) {
			paths["/dev/infiniband/"+name] = true
		}
		var network destination
		for _, card := range cardsInUse(cards, paths) {
			network.add(card.Name, card.Node)
		}
		if got := summary(distanceFindings(buffer, []destination{network})); got != want {
			t.Errorf("with %s open: got %q, want %q", open, got, want)
		}
	}
}

func TestOlderThan(t *testing.T) {
	for release, want := range map[string]bool{"5.15.0-91": true, "6.1.0-rc1": true, "6.2": false, "6.12.3": false, "7.0": false, "?": false} {
		if olderThan(release, 6, 2) != want {
			t.Errorf("%s: want %v", release, want)
		}
	}
}

// BenchmarkSaved reads 100,000 mappings and prints the report.
func BenchmarkSaved(b *testing.B) {
	fields := strings.Repeat("Private_Clean:         0 kB\n", 21) + "KernelPageSize:        4 kB\nRss:                  12 kB\nVmFlags: rd wr sh mr mw me ms \n"
	for name, fields := range map[string]string{"maps": "", "smaps": fields} {
		text := manyMappings(100_000, fields)
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				rep, err := Saved(bytes.NewReader(text), Options{})
				if err != nil {
					b.Fatal(err)
				}
				rep.Print(new(report.Page))
			}
		})
	}
}
