package procmap

import (
	"errors"
	"maps"
	"os"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestParseLine(t *testing.T) {
	a, name, err := ParseLine([]byte("7f00a000-7F00C000 r-xs 00001000 103:1a 42      /a  b (deleted)"))
	want := Area{0x7f00a000, 0x7f00c000, 0x1000, unix.Mkdev(0x103, 0x1a), 42, unix.PROT_READ | unix.PROT_EXEC, true}
	if err != nil || a != want || string(name) != "/a  b (deleted)" {
		t.Errorf("got %+v, %q, %v", a, name, err)
	}
	for line, want := range map[string]error{
		"":                                    errRange,
		"2-1 rw-p 0 0:0 0":                    errRange,
		"1-10000000000000002 rw-p 0 0:0 0":    errRange,
		"1-2 wr-p 0 0:0 0":                    errPerms,
		"1-2 rw-p":                            errOffset,
		"1-2 rw-p 0 0:100000000 0":            errDevice,
		"1-2 rw-p 0 0:0 1a":                   errInode,
		"1-2 rw-p 0 0:0 18446744073709551616": errInode,
		"1-2 rw-p 0 0:0 18446744073709551615": nil,
	} {
		if _, _, err := ParseLine([]byte(line)); !errors.Is(err, want) {
			t.Errorf("%q: got %v, want %v", line, err, want)
		}
	}
}

func TestParseMounts(t *testing.T) {
	got := ParseMounts("22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n" +
		"23 22 0:30 / /dev rw - tmpfs tmpfs rw\n" +
		"24 22 0:30 /null /proc/kcore rw - tmpfs tmpfs rw\n" +
		"25 23 0:31 / /dev/shm rw - tmpfs shm rw\nnonsense\n")
	want := Mounts{unix.Mkdev(8, 1): "ext4", unix.Mkdev(0, 30): "devtmpfs", unix.Mkdev(0, 31): "tmpfs"}
	if !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// stripes maps pages that are alternately readable and not, so each is a mapping.
func stripes(t testing.TB, pages int) (first, pageSize uintptr) {
	size := os.Getpagesize()
	b, err := unix.Mmap(-1, 0, (pages+2)*size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(b) })
	for i := 1; i <= pages; i += 2 {
		if err := unix.Mprotect(b[i*size:][:size], unix.PROT_READ); err != nil {
			t.Fatal(err)
		}
	}
	return uintptr(unsafe.Pointer(&b[size])), uintptr(size)
}

func bothWays(t *testing.T, test func(*testing.T, *mapsFile)) {
	for _, way := range []string{"native", "text"} {
		t.Run(way, func(t *testing.T) {
			m, err := openMaps()
			if err != nil {
				t.Fatal(err)
			}
			defer unix.Close(m.fd)
			m.hasIoctl = m.hasIoctl && way == "native"
			test(t, m)
		})
	}
}

// The text of these mappings takes several reads, and goroutines share the file.
func TestManyMappings(t *testing.T) {
	const pages = 300
	first, size := stripes(t, pages)
	bothWays(t, func(t *testing.T, m *mapsFile) {
		var group sync.WaitGroup
		for g := range uintptr(4) {
			group.Go(func() {
				for i := 2 * g; i < pages; i += 8 {
					start := first + i*size
					want := Area{Start: start, End: start + size, Prot: unix.PROT_READ}
					if got, err := m.stat(start + size - 1); err != nil || got != want {
						t.Errorf("page %d: got %+v, %v; want %+v", i, got, err, want)
					}
				}
			})
		}
		group.Wait()
	})
}

func TestBelowTheFirstMapping(t *testing.T) {
	bothWays(t, func(t *testing.T, m *mapsFile) {
		if _, err := m.stat(0); !errors.Is(err, ErrUnmapped) {
			t.Errorf("stat: %v", err)
		}
		first, err := m.next(0)
		if again, _ := m.stat(first.Start); err != nil || again != first || first.Start == 0 {
			t.Errorf("next: %+v, %v; stat there: %+v", first, err, again)
		}
	})
}

func TestStatAllocatesNothing(t *testing.T) {
	addr, _ := stripes(t, 1)
	bothWays(t, func(t *testing.T, m *mapsFile) {
		if n := testing.AllocsPerRun(20, func() { _, _ = m.stat(addr) }); n != 0 {
			t.Errorf("%v allocations", n)
		}
	})
}

func BenchmarkStat(b *testing.B) {
	addr, _ := stripes(b, 1)
	for b.Loop() {
		if _, err := Stat(addr); err != nil {
			b.Fatal(err)
		}
	}
}

func TestWalks(t *testing.T) {
	bothWays(t, func(t *testing.T, m *mapsFile) {
		first, size := stripes(t, 21)
		nth := func(i uintptr) uintptr { return first + i*size }
		var visited []uintptr
		err := m.walk(nth(2), func(e Entry) uintptr {
			if visited = append(visited, e.Start); len(visited) == 3 {
				return 0
			}
			return e.End + size
		})
		if want := []uintptr{nth(2), nth(4), nth(6)}; err != nil || !slices.Equal(visited, want) {
			t.Errorf("visited %#x, want %#x: %v", visited, want, err)
		}
		from, to := m.adjoining(nth(10), nth(11), 4, func(e Entry) bool { return e.Start != nth(13) })
		if from != nth(6) || to != nth(13) {
			t.Errorf("got %#x-%#x, want %#x-%#x", from, to, nth(6), nth(13))
		}
	})
}

func TestMapsOutliveTheThreadThatOpenedThem(t *testing.T) {
	var (
		m      *mapsFile
		err    error
		opener = make(chan int)
	)
	for thread := os.Getpid(); thread == os.Getpid(); { // the runtime never ends the main thread
		go func() {
			runtime.LockOSThread()
			m, err = openMaps()
			opener <- unix.Gettid()
		}()
		if thread = <-opener; err != nil {
			t.Fatal(err)
		}
		defer unix.Close(m.fd)
		for thread != os.Getpid() && unix.Tgkill(os.Getpid(), thread, 0) == nil {
			time.Sleep(time.Millisecond)
		}
	}
	first, _ := stripes(t, 1)
	for _, m.hasIoctl = range []bool{m.hasIoctl, false} {
		if a, err := m.stat(first); err != nil || a.Start != first {
			t.Errorf("with the ioctl %v: got %+v, %v", m.hasIoctl, a, err)
		}
	}
}
