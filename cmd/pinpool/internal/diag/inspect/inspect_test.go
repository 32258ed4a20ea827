package inspect

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/smaps"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/trial"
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
	const findings = "warning read-only, warning read-only, warning disk-file"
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

// The files are parts of the maps of real programs that had nothing wrong with them.
func TestHealthyProgramsHaveNoFindings(t *testing.T) {
	paths, _ := filepath.Glob("testdata/*")
	if len(paths) == 0 {
		t.Fatal("no files")
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		if rep := saved(t, string(text), Options{}); rep.Findings.Reach(report.Warning) || len(rep.Mappings) == 0 {
			t.Errorf("%s: %d mappings, %+v", path, len(rep.Mappings), rep.Findings)
		}
	}
}

// lines makes a maps file from "PERMISSIONS KIB DEVICE NAME; ...". Text after a bar is a field of smaps.
func lines(short string) (text string) {
	for i, line := range strings.Split(short, "; ") {
		line, field, _ := strings.Cut(line, " | ")
		f := strings.Fields(line)
		kib, _ := strconv.Atoi(f[1])
		start := 0x7f0000000000 + i<<32
		text += fmt.Sprintf("%x-%x %s 00000000 %s 7 %s\n%s\n", start, start+kib<<10, f[0], f[2], f[3], field)
	}
	return text
}

func TestWhatAMappingIsFor(t *testing.T) {
	const ring, verbs = "r--s 100 00:01 /memfd:pinpool-ring; ", "rw-s 4 00:05 /dev/infiniband/uverbs0; "
	for short, want := range map[string]string{
		"r--s 125640 08:01 /opt/jdk-17/lib/modules":                       "",
		"r--p 3000 08:01 /home/me/conda/share/locale/de/libc.mo":          "",
		"r--s 8 08:01 /home/me/.cache/fontconfig/a.cache-8":               "",
		"rw-s 64 08:01 /tmp/hsperfdata_app/4242":                          "",
		"rw-s 8 08:01 /data/lock.mdb":                                     "",
		"rw-s 2048 00:2f /mnt/huge/rtemap_0":                              "",
		"rw-s 1048576 00:2f /mnt/hugetlbfs-1G/vm0":                        "",
		"rw-s 2048 00:2f /mnt/h/a | KernelPageSize: 2048 kB":              "",
		"rw-s 2048 00:2f /run/user/1000/frames":                           "",
		"r-xs 2048 00:01 /memfd:jit; r--s 2048 00:01 /memfd:jit":          "",
		"rw-s 2048 08:01 /data/shuffle.bin":                               "warning disk-file",
		"rw-s 2048 00:2f /data/shuffle.bin":                               "warning disk-file",
		"rw-s 2048 08:01 /data/huge/shuffle.bin":                          "warning disk-file",
		"rw-s 2048 00:2f /nfs/huge/shuffle.bin | KernelPageSize: 4 kB":    "warning disk-file",
		"rw-s 2048 08:01 /opt/app/lib/shuffle.bin":                        "warning disk-file",
		"r--s 2048 08:01 /var/lib/models/weights":                         "warning read-only",
		"r--s 2048 00:1a /dev/shm/a":                                      "warning read-only",
		"r--s 2048 00:1a /dev/shm/lib/a":                                  "warning read-only",
		"r-xp 4 08:01 /home/me/uverbs_test; r--s 2048 00:1a /dev/shm/a":   "warning read-only",
		verbs + "r--s 2048 00:1a /dev/shm/a":                              "problem read-only",
		verbs + "r--s 4 00:1a /dev/shm/flags":                             "warning read-only",
		verbs + "r--p 2048 00:1a /dev/shm/a":                              "warning read-only",
		verbs + "r--s 2048 00:1a /dev/shm/a; rw-s 4 00:01 /memfd:pinpool": "warning read-only",
		ring + "r--s 2048 00:01 /memfd:pinpool":                           "",
		ring + "r--s 2048 00:1a /dev/shm/a":                               "note peer-view",
		ring + "r--s 2048 00:1a /dev/shm/a | VmFlags: rd mr me ms nr":     "note peer-view",
		ring + "r--s 2048 00:1a /dev/shm/a | VmFlags: rd mr me ms":        "warning read-only",
	} {
		if got := summary(saved(t, lines(short), Options{}).Findings); got != want {
			t.Errorf("%s: got %q, want %q", short, got, want)
		}
	}
}

func TestAMachineWithoutDisks(t *testing.T) {
	mappings, err := smaps.Parse(strings.ReplaceAll(lines(
		"r--p 3000 00:02 /usr/lib/locale/locale-archive; r--s 28 00:02 /usr/lib/gconv/gconv-modules.cache; rw-s 2048 00:02 /data/a"), "\n\n", "\n"))
	if err != nil {
		t.Fatal(err)
	}
	for i := range mappings {
		mappings[i].Filesystem = "tmpfs"
	}
	s := newSurvey(mappings, Options{})
	if _, buffers := s.list(); len(buffers) != 1 || len(s.findings(buffers)) != 0 {
		t.Errorf("got %+v", s.findings(buffers))
	}
}

func TestAPathSelectsNoGap(t *testing.T) {
	text := lines("---p 2048 08:01 /data/a; rw-p 2048 08:01 /data/a")
	if got := saved(t, text, Options{Only: Select("/data/a")}).Findings; len(got) != 0 {
		t.Errorf("got %+v", got)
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
		for _, card := range withVerbsFile(slices.Clone(cards), func(path string) bool { return paths[path] }) {
			network.add(card.Name, card.Node)
		}
		if got := summary(distanceFindings(buffer, []destination{network})); got != want {
			t.Errorf("with %s open: got %q, want %q", open, got, want)
		}
	}
}

// The kind of an error decides the finding, whatever its words.
func TestOnlyAFaultIsBlamedOnTheKernel(t *testing.T) {
	for err, want := range map[error]string{
		fmt.Errorf("ibv_reg_mr: %w", unix.EFAULT): "problem kernel-refuses-read-only",
		unix.ENOMEM:                     "",
		errors.New(unix.EFAULT.Error()): "",
	} {
		rep := FileReport{Ways: make([]Way, len(ways))}
		rep.Ways[slices.Index(ways, anonymous)].Trials = []Trial{{Registrar: trial.VerbsName}}
		rep.Ways[slices.Index(ways, sharedReadOnly)].Trials = []Trial{{Registrar: trial.VerbsName, err: err}}
		if got := summary(rep.conclude(access.SharedMemory, proc.Unlimited)); got != want {
			t.Errorf("%v: got %q, want %q", err, got, want)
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
