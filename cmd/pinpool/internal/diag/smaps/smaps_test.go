package smaps

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode/utf16"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
)

const (
	cleanMaps = `55d0c0000000-55d0c0400000 rw-p 00000000 00:00 0                          [heap]
7f0000000000-7f0000100000 r--s 00001000 00:1a 7                          /dev/shm/my  ring (deleted)
7f0000200000-7f0000300000 rw-p 00000000 00:00 0 
7ffc00000000-7ffc00021000 rw-p 00000000 00:00 0                          [stack]
`
	cleanSmaps = `7f0000000000-7f0000400000 r--s 00000000 00:10 9                          /mnt/huge/ring
Size:               4096 kB
KernelPageSize:     2048 kB
Rss:                   0 kB
Shared_Hugetlb:     2048 kB
THPeligible:           0
VmFlags: rd mr me ms ht 
7ffc00000000-7ffc00021000 rw-p 00000000 00:00 0                          [stack]
KernelPageSize:        4 kB
Rss:                  12 kB
VmFlags: rd wr mr mw me gd ac 
`
)

func read(t *testing.T, text string) ([]*Dump, string) {
	t.Helper()
	dumps, notices, err := ReadSaved(strings.NewReader(text))
	if err != nil {
		t.Fatalf("%v\nin %q", err, text)
	}
	return dumps, strings.Join(notices, "\n")
}

// pasted reads the text of one process.
func pasted(t *testing.T, text string) ([]*Mapping, string) {
	t.Helper()
	dumps, notices := read(t, text)
	if len(dumps) != 1 {
		t.Fatalf("%d dumps in %q", len(dumps), text)
	}
	return dumps[0].Mappings, notices
}

func TestFields(t *testing.T) {
	maps, _ := pasted(t, cleanMaps)
	want := Mapping{MayWrite: Unknown, NoReserve: Unknown, Resident: -1, Mapping: access.Mapping{
		Start: 0x7f0000000000, End: 0x7f0000100000, Prot: access.ProtRead, Shared: true,
		Offset: 0x1000, Device: unix.Mkdev(0, 0x1a), Inode: 7, Path: "/dev/shm/my  ring", Deleted: true,
	}}
	if len(maps) != 4 || *maps[1] != want {
		t.Errorf("got %#v", maps)
	}
	smaps, _ := pasted(t, cleanSmaps)
	if huge, stack := smaps[0], smaps[1]; huge.PageSize != 2<<20 || huge.Resident != 2<<20 || huge.MayWrite != No || !huge.Huge ||
		stack.PageSize != 4096 || stack.Resident != 12<<10 || stack.MayWrite != Yes {
		t.Errorf("got %#v", smaps)
	}
}

func eachLine(prefix, suffix string) func(string) string {
	return func(text string) string {
		return prefix + strings.ReplaceAll(strings.TrimSuffix(text, "\n"), "\n", suffix+prefix) + suffix
	}
}

// logged formats each line with its text and its number.
func logged(format string) func(string) string {
	return func(text string) (log string) {
		for i, line := range strings.Split(strings.TrimSuffix(text, "\n"), "\n") {
			log += strings.NewReplacer("LINE", line, "QUOTED", strconv.Quote(line+"\n"), "#", fmt.Sprint(997+i)).Replace(format) + "\n"
		}
		return log
	}
}

func around(before, after string) func(string) string {
	return func(text string) string { return before + text + after }
}

func inUTF16(order binary.AppendByteOrder) func(string) string {
	return func(text string) string {
		var b []byte
		for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
			b = order.AppendUint16(b, unit)
		}
		return string(b)
	}
}

var pastings = map[string]func(string) string{
	"CRLF":            eachLine("", "\r\n"),
	"CR":              eachLine("", "\r"),
	"blank lines":     eachLine("", "\n\n"),
	"quoted":          eachLine("> ", "\n>\n"),
	"quoted twice":    eachLine(" > >", "\n"),
	"indented":        eachLine("\t", "  \n"),
	"inline code":     eachLine("`", "`\n"),
	"coloured":        eachLine("\x1b[01;31m\x1b[K", "\x1b[m\n"),
	"elided":          eachLine("", "\n[...]\n"),
	"byte-order mark": around("\ufeff", ""),
	"prompt":          around("\x1b[32mme@node7\x1b[0m:~$ cat /proc/4242/maps\n", ""),
	"title":           around("Run 2025-2026, rank 3\nPID: 4242\nJob 550e8400-e29b-41d4\n=====\n", ""),
	"fenced":          around("```text\n", "```"),
	"UTF-16LE":        inUTF16(binary.LittleEndian),
	"UTF-16BE":        inUTF16(binary.BigEndian),
	"time":            logged("2026-03-01T10:15:10.1234#Z LINE"),
	"Open MPI":        logged("[1,0]<stdout>:LINE"),
	"srun":            logged("0: LINE"),
	"Ray":             logged("\x1b[36m(Worker pid=4242)\x1b[0m LINE"),
	"syslog":          logged("Mar  1 10:15:10 node-7 app[4242]: INFO: it's at: LINE"),
	"compact time":    logged("20260301-10151#00 Rank: 3 LINE"),
	"numbered":        logged("   #\tLINE"),
	"grep":            logged("/proc/4242/smaps:#:LINE"),
	"no separator":    logged("job-00beef-LINE"),
	"diff":            logged("-LINE"),
	"empty records":   logged("[1,0]<stdout>:LINE\n[1,0]<stdout>:"),
	"JSON":            logged(`{"log":QUOTED,"stream":"stdout","time":"10:15:10.#Z"}`),
	"logfmt":          logged(`level=info msg="maps: LINE" seq=#`),
	"one string":      func(text string) string { return `{"maps":` + strconv.Quote(text) + "}\n" },
	"JSON escapes": func(text string) string {
		return strings.NewReplacer("/", `\/`, "ring", `r\u0069ng`).Replace(logged(`{"log":QUOTED}`)(text))
	},
	"JSON list": func(text string) string {
		return `{"maps":[` + strings.ReplaceAll(logged("QUOTED,")(text), "\n", "") + `""],"rank":0}`
	},
	"Python list": func(text string) string {
		return "[" + strings.ReplaceAll(logged(`b'LINE\n', `)(text), "\n", "") + "]\n"
	},
	"CSV":             logged(`"10:15:#","LINE","node7"`),
	"trimmed CSV":     func(text string) string { return logged("#,LINE,node7")(strings.ReplaceAll(text, "0 \n", "0\n")) },
	"Ruby":            logged("I, [20260301T10151#] INFO -- : LINE"),
	"size in prefix":  logged("[mem: # kB] LINE"),
	"redrawn":         eachLine("\x1b[2K\x1b[1G", "\x1b(B\x1b[m\n"),
	"table":           logged("| # | LINE |"),
	"HTML":            logged("<li>LINE</li>"),
	"suffix":          logged("LINE [rank 0] seq=#"),
	"no line end":     func(text string) string { return strings.TrimSuffix(text, "\n") },
	"no-break spaces": func(text string) string { return strings.ReplaceAll(text, " ", "\u00a0") },
}

func TestPastingChangesNothing(t *testing.T) {
	for _, clean := range []string{cleanMaps, cleanSmaps} {
		want, _ := pasted(t, clean)
		for name, paste := range pastings {
			if got, notices := pasted(t, paste(clean)); !reflect.DeepEqual(got, want) || notices != "" {
				t.Errorf("%s: got %v, %q", name, got, notices)
			}
		}
		got, notices := pasted(t, clean+"me@node7:~$ \nKernel: 6.1\nThanks!\n")
		if line := fmt.Sprint("line ", strings.Count(clean, "\n")+1, " "); !reflect.DeepEqual(got, want) || !strings.Contains(notices, line) {
			t.Errorf("text below: got %v, %q", got, notices)
		}
	}
}

// Wherever a file is cut within a line, what is misread comes with that line's number.
func TestEveryCut(t *testing.T) {
	for _, clean := range []string{cleanMaps, cleanSmaps} {
		for n := 1; n < len(clean); n++ {
			cut := clean[:n]
			rest, _, _ := strings.Cut(clean[n:], "\n")
			if strings.HasSuffix(cut, "\n") {
				continue
			}
			want, _ := pasted(t, cut+rest+"\n")
			var got []*Mapping
			dumps, notices, err := ReadSaved(strings.NewReader(cut))
			if err == nil {
				got = dumps[0].Mappings
			}
			line := fmt.Sprint("line ", strings.Count(cut, "\n")+1, " ")
			if !reflect.DeepEqual(got, want) && !strings.Contains(fmt.Sprint(notices, err), line) {
				t.Errorf("%q: got %v, %q, %v", cut, got, notices, err)
			}
		}
	}
}

func TestDamageNamesTheLine(t *testing.T) {
	for want, text := range map[string]string{
		"line 2 (\"7f0000000000-7f0000100000 r--x": strings.Replace(cleanMaps, "r--s", "r--x", 1),
		"line 3 (\"r--s 00001000":                  strings.Replace(cleanMaps, " r--s", "\nr--s", 1),
		"line 2 (\"7f0000100000 r--s":              strings.Replace(cleanMaps, "7f0000000000-", "", 1),
		"name is missing":                          strings.Replace(cleanMaps, "/dev/shm", "\n/dev/shm", 1),
		"put the line ends back":                   strings.ReplaceAll(cleanMaps, "\n", "#012"),
		"line 4 (\"Rss:  ":                         strings.Replace(cleanSmaps, " 0 kB", " 0 MB", 1),
		"no mappings from line 2":                  "\n00400000 default file=/bin/cat mapped=1 N0=1\n",
		"`pmap -Xp PID`":                           "42:   app\n000056048a461000    188K r---- app\n",
		"it is empty":                              " \n",
	} {
		if _, _, err := ReadSaved(strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	for want, text := range map[string]string{
		"line 3 (\"ring (deleted)\")": strings.Replace(cleanMaps, "  ring", "\nring", 1),
		"line 5: addresses repeat":    cleanMaps + cleanMaps,
	} {
		if _, notices := pasted(t, text); !strings.Contains(notices, want) {
			t.Errorf("got %q, want %s", notices, want)
		}
	}
}

func TestOtherLinesOfALogAreLeftOut(t *testing.T) {
	want, _ := pasted(t, cleanSmaps)
	got, notices := pasted(t, logged("10:15:# LINE\n10:15:# INFO step # took 3 ms:")(cleanSmaps))
	if !reflect.DeepEqual(got, want) || !strings.Contains(notices, "line 2 ") {
		t.Errorf("got %v, %q", got, notices)
	}
}

func TestAStrayLineIsNoHeading(t *testing.T) {
	want, _ := pasted(t, cleanMaps)
	got, notices := pasted(t, "rank 0:\n"+strings.Replace(cleanMaps, "[heap]\n", "[heap]\nWARNING: a slow step, in detail:\n", 1))
	if !reflect.DeepEqual(got, want) || !strings.Contains(notices, "line 3 ") {
		t.Errorf("got %v, %q", got, notices)
	}
}

// Open MPI 5 tears a line in every 4 KiB of tagged output.
func TestTornLinesInALog(t *testing.T) {
	var text string
	for i := range 20 {
		text += fmt.Sprintf("7f%02x00000000-7f%02[1]x00100000 r--s 00000000 00:1a 7 /dev/shm/a\nRss: %d kB\nVmFlags: rd mr\n", i, i)
	}
	want, _ := pasted(t, text)
	torn := strings.Replace(text, "7f0300000000-", "Pss:    0-", 1)
	got, notices := pasted(t, pastings["Open MPI"](torn))
	if !reflect.DeepEqual(got, slices.Delete(want, 3, 4)) || !strings.Contains(notices, "line 10 ") || !strings.Contains(notices, "may be missing") {
		t.Errorf("got %v, %q", got, notices)
	}
	for name, text := range map[string]string{"no log": torn, "often": pastings["Open MPI"](strings.Replace(text, "r--s", "r--x", 8))} {
		if _, _, err := ReadSaved(strings.NewReader(text)); err == nil {
			t.Errorf("%s: no error", name)
		}
	}
}

func TestNewestLineFirst(t *testing.T) {
	want, _ := pasted(t, cleanMaps)
	log := slices.Collect(strings.Lines(pastings["time"](cleanMaps)))
	slices.Reverse(log)
	if got, _ := pasted(t, strings.Join(log, "")); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v", got)
	}
}

// interleave takes a line from each text in turn, the later texts a little behind.
func interleave(texts ...string) (mixed string) {
	var lines [][]string
	for i, text := range texts {
		lines = append(lines, slices.AppendSeq(make([]string, i), strings.Lines(text)))
	}
	for n := range 100 {
		for _, l := range lines {
			if n < len(l) {
				mixed += l[n]
			}
		}
	}
	return mixed
}

func TestSeveralDumps(t *testing.T) {
	a := cleanSmaps
	b := strings.NewReplacer("ring", "other", "7f000", "7e000", "12 kB", "16 kB", "mr me", "mr mw me").Replace(a)
	inTime := logged("2026-03-01 10:15:10.# LINE")
	for name, c := range map[string]struct {
		text   string
		labels []string // a part of each
	}{
		"headings":        {"rank 0:\n" + a + "\nrank 1:\n" + b, []string{"rank 0:", "rank 1:"}},
		"same heading":    {"maps:\n" + a + "maps:\n" + b, []string{"maps:", "maps: from line 14"}},
		"one heading":     {a + "the other\n" + b, []string{"from line 1", "the other"}},
		"logged headings": {inTime("rank 0:\n" + a + "rank 1:\n" + b), []string{"rank 0:", "rank 1:"}},
		"head":            {"==> /proc/7/smaps <==\n" + a + "==> /proc/8/smaps <==\n" + b, []string{"/7/", "/8/"}},
		"in turn":         {logged("0: LINE")(a) + logged("1: LINE")(b), []string{"0:", "1:"}},
		"mixed":           {inTime(interleave(logged("[1,0]<stdout>:LINE")(a), logged("[1,1]<stdout>:LINE")(b))), []string{"[1,0]", "[1,1]"}},
		"rank after":      {interleave(logged(`{"msg":QUOTED,"rank":0}`)(a), logged(`{"msg":QUOTED,"rank":1}`)(b)), []string{`"rank":0`, `"rank":1`}},
		"host and rank": {
			inTime(interleave(logged("n1 0 LINE")(a), logged("n1 1 LINE")(b), logged("n2 0 LINE")(a), logged("n2 1 LINE")(b))),
			[]string{"n1 0", "n1 1", "n2 0", "n2 1"},
		},
	} {
		dumps, notices := read(t, c.text)
		if len(dumps) != len(c.labels) || notices != "" {
			t.Errorf("%s: %d dumps, %q", name, len(dumps), notices)
			continue
		}
		for i, d := range dumps {
			if want, _ := pasted(t, []string{a, b}[i%2]); !reflect.DeepEqual(d.Mappings, want) || !strings.Contains(d.Label, c.labels[i]) {
				t.Errorf("%s: dump %d is %v", name, i, d)
			}
		}
	}
}

func TestPmap(t *testing.T) {
	const (
		title  = "4242:   app --ranks 2\n"
		header = "     Address Perm   Offset Device Inode Size Rss Shared_Hugetlb THPeligible Mapping\n"
		rows   = `7f0000000000 r--s 00001000  00:1a     7 1024  12              0           0 our ring (deleted)
7f0000200000 rw-p 00000000  00:00     0 1024   8              0           0 
7f0000400000 rw-s 00000000  08:01     8   32   4              0           0 4242
7f0000600000 rw-s 00000000  00:2f     9 2048   0           2048           0 /mnt/h/a
`
		totals = "==== === ====\n4128  24 2048 KB \n"
	)
	brief := func(text string) (s string) {
		mappings, notices := pasted(t, text)
		for _, m := range mappings {
			s += fmt.Sprintf("%d %d %q %v %v; ", m.Size()>>10, m.Resident>>10, m.Path, m.BaseName, m.MayWrite)
		}
		if !strings.HasPrefix(notices, "pmap left out the directories") {
			t.Errorf("notices: %q", notices)
		}
		return s
	}
	const want = `1024 12 "our ring" true unknown; 1024 8 "" false yes; 32 4 "4242" true yes; 2048 2048 "/mnt/h/a" false yes; `
	withFlags := strings.NewReplacer("Mapping", "VmFlags Mapping", " 0 our", " 0 rd mr me ms our", " 0 \n", " 0 rd wr mr mw\n", " 0 4242", " 0 rd wr mr 4242")
	for name, c := range map[string]struct{ text, want string }{
		"-X":     {title + header + rows + totals, want},
		"logged": {pastings["time"](title + header + rows + totals), want},
		"-XX":    {withFlags.Replace(title + header + rows + totals), strings.Replace(want, "unknown", "no", 1)},
		"-Xq":    {title + rows, strings.NewReplacer(" 12 ", " -1 ", " 8 ", " -1 ", " 4 ", " -1 ", "2048 2048", "2048 -1").Replace(want)},
	} {
		if got := brief(c.text); got != c.want {
			t.Errorf("%s: got %s", name, got)
		}
	}
	if dumps, _ := read(t, strings.Repeat(title+header+rows+totals, 2)); len(dumps) != 2 || !strings.HasPrefix(dumps[1].Label, "4242:") {
		t.Errorf("two processes: %v", dumps)
	}
	if _, notices := read(t, title+header+rows+totals+"rank 1:\n"+cleanMaps); !strings.Contains(notices, "pmap left out") {
		t.Errorf("before another dump: %q", notices)
	}
}

func TestRollup(t *testing.T) {
	const rollup = "55d0c0000000-7ffc00021000 ---p 00000000 00:00 0    [rollup]\nRss:  3876 kB\nPss:  993 kB\n"
	for name, paste := range pastings {
		if _, _, err := ReadSaved(strings.NewReader(paste(rollup))); !errors.Is(err, ErrRollup) {
			t.Errorf("%s: %v", name, err)
		}
	}
	want, _ := pasted(t, cleanSmaps)
	for _, text := range []string{cleanSmaps + rollup, rollup + cleanSmaps} {
		if got, notices := pasted(t, text); !reflect.DeepEqual(got, want) || !strings.Contains(notices, "only totals") {
			t.Errorf("beside smaps: %v, %q", got, notices)
		}
	}
}

// Both readers agree on what this kernel writes.
func TestThisProcess(t *testing.T) {
	text, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		t.Fatal(err)
	}
	mappings, err := Parse(string(text))
	if err != nil || len(mappings) < 5 || mappings[0].PageSize != os.Getpagesize() {
		t.Errorf("got %v, %v", mappings, err)
	}
	if saved, _ := pasted(t, string(text)); !reflect.DeepEqual(saved, mappings) {
		t.Errorf("as a saved file: %v", saved)
	}
}

func TestTooLarge(t *testing.T) {
	r := reader{count: MaxMappings}
	if err := r.take(&line{number: 1, kind: mappingLine, text: "1000-2000 rw-p 0 0:0 0"}); !errors.Is(err, ErrTooLarge) {
		t.Errorf("too many mappings: %v", err)
	}
	for limit, want := range map[int]error{len(cleanMaps): nil, len(cleanMaps) - 1: ErrTooLarge} {
		if _, err := readText(strings.NewReader(cleanMaps), limit); !errors.Is(err, want) {
			t.Errorf("at most %d bytes: %v", limit, err)
		}
	}
}

func FuzzReadSaved(f *testing.F) {
	for _, paste := range pastings {
		f.Add(paste(cleanMaps))
		f.Add(paste(cleanSmaps))
	}
	f.Add("Address Perm Offset Device Inode Size Rss VmFlags Mapping\n7f0000000000 r--s 00001000 00:1a 7 1024 12 rd mr ring\n")
	f.Fuzz(func(t *testing.T, text string) {
		dumps, _, err := ReadSaved(strings.NewReader(text))
		if err != nil && !strings.Contains(err.Error(), "line ") && !strings.Contains(err.Error(), "empty") {
			t.Fatalf("no line in %q", err)
		}
		for _, d := range dumps {
			for i, m := range d.Mappings {
				if m.Start >= m.End || m.Resident < -1 || m.PageSize < 0 || i > 0 && m.Start < d.Mappings[i-1].Start {
					t.Fatalf("mapping %d: %#v", i, m)
				}
			}
		}
	})
}
