package smaps

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"
	"testing/iotest"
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

func pasted(t *testing.T, text string) ([]Mapping, string) {
	t.Helper()
	mappings, notices, err := ReadPasted(strings.NewReader(text))
	if err != nil {
		t.Fatalf("%v\nin %q", err, text)
	}
	return mappings, strings.Join(notices, "\n")
}

func TestFields(t *testing.T) {
	maps, _ := pasted(t, cleanMaps)
	want := Mapping{MayWrite: Unknown, Resident: -1, Mapping: access.Mapping{
		Start: 0x7f0000000000, End: 0x7f0000100000, Prot: access.ProtRead, Shared: true,
		Offset: 0x1000, Device: unix.Mkdev(0, 0x1a), Inode: 7, Path: "/dev/shm/my  ring", Deleted: true,
	}}
	if len(maps) != 4 || maps[1] != want {
		t.Errorf("got %#v", maps)
	}
	smaps, _ := pasted(t, cleanSmaps)
	if huge, stack := smaps[0], smaps[1]; huge.PageSize != 2<<20 || huge.Resident != 2<<20 || huge.MayWrite != No ||
		stack.PageSize != 4096 || stack.Resident != 12<<10 || stack.MayWrite != Yes {
		t.Errorf("got %#v", smaps)
	}
}

func eachLine(prefix, suffix string) func(string) string {
	return func(text string) string {
		return prefix + strings.ReplaceAll(strings.TrimSuffix(text, "\n"), "\n", suffix+prefix) + suffix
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
			got, notices, err := ReadPasted(strings.NewReader(cut))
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
		"name is missing":                          strings.Replace(cleanMaps, "/dev/shm", "\n/dev/shm", 1),
		"line 3 (\"ring (deleted)\")":              strings.Replace(cleanMaps, "  ring", "\nring", 1),
		"line 1 (\"[1,0]<stdout>:":                 eachLine("[1,0]<stdout>:", "\n")(cleanMaps),
		"line 4 (\"Rss:  ":                         strings.Replace(cleanSmaps, " 0 kB", " 0 MB", 1),
		"line 5 (\"and then":                       cleanMaps + "and then\n" + cleanMaps,
		"no mappings from line 2":                  "\n00400000 default file=/bin/cat mapped=1 N0=1\n",
		"it is empty":                              " \n",
	} {
		if _, _, err := ReadPasted(strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	if _, notices := pasted(t, cleanMaps+cleanMaps); !strings.Contains(notices, "line 5: addresses repeat") {
		t.Errorf("two processes: %q", notices)
	}
}

func TestThisProcess(t *testing.T) {
	f, err := os.Open("/proc/self/smaps")
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	if mappings, err := Read(f); err != nil || len(mappings) < 5 || mappings[0].PageSize != os.Getpagesize() {
		t.Errorf("got %v, %v", mappings, err)
	}
}

func TestTooLarge(t *testing.T) {
	p := parser{mappings: make([]Mapping, MaxMappings)}
	if err := p.add([]byte("1000-2000 rw-p 0 0:0 0")); !errors.Is(err, ErrTooLarge) {
		t.Errorf("too many mappings: %v", err)
	}
	zeros, err := os.Open("/dev/zero")
	if err != nil {
		t.Fatal(err)
	}
	defer zeros.Close()
	if _, _, err := ReadPasted(zeros); err == nil || !strings.Contains(err.Error(), "line 1 is too long") {
		t.Errorf("an endless line: %v", err)
	}
	if err := eachBlock(strings.NewReader(cleanMaps), len(cleanMaps)-1, func([]byte) error { return nil }); !errors.Is(err, ErrTooLarge) {
		t.Errorf("too many bytes: %v", err)
	}
}

// Neither short reads nor the ends of blocks change the result.
func TestBlocks(t *testing.T) {
	const count = 5000 // over 1 MiB
	var text []byte
	for i := range count {
		text = fmt.Appendf(text, "%x-%x rw-s 00000000 00:1a 7 /dev/shm/%0200d\n", i<<32, i<<32+4096, i)
	}
	for _, name := range []string{"CR", "CRLF"} {
		if got, notices := pasted(t, pastings[name](string(text))); len(got) != count || notices != "" {
			t.Errorf("%s: %d mappings, %q", name, len(got), notices)
		}
	}
	want, _ := pasted(t, cleanSmaps)
	for name, paste := range pastings {
		if got, _, err := ReadPasted(iotest.OneByteReader(strings.NewReader(paste(cleanSmaps)))); !reflect.DeepEqual(got, want) {
			t.Errorf("%s, a byte at a time: %v, %v", name, got, err)
		}
	}
}

func FuzzReadPasted(f *testing.F) {
	for _, paste := range pastings {
		f.Add(paste(cleanMaps))
		f.Add(paste(cleanSmaps))
	}
	f.Fuzz(func(t *testing.T, text string) {
		mappings, _, err := ReadPasted(strings.NewReader(text))
		if err != nil {
			if !strings.Contains(err.Error(), "line ") && !strings.Contains(err.Error(), "empty") {
				t.Fatalf("no line in %q", err)
			}
			return
		}
		for i, m := range mappings {
			if m.Start >= m.End || m.Resident < -1 || m.PageSize < 0 || i > 0 && m.Start < mappings[i-1].Start {
				t.Fatalf("mapping %d: %#v", i, m)
			}
		}
	})
}
