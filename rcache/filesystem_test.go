package rcache_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/rcache"
)

const fileLen = 64 << 10

func filledWith(value byte) []byte { return bytes.Repeat([]byte{value}, fileLen) }

// inOwnMounts is testenv.Rerun for a test that mounts.
func inOwnMounts(t *testing.T) bool {
	testenv.NeedMounts(t)
	return testenv.Rerun(t, testenv.Confinement{OwnMounts: true})
}

func run(t *testing.T, args ...string) {
	t.Helper()
	if out, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
		testenv.Need(t, testenv.Filesystems, fmt.Errorf("%v: %w: %s", args, err, out))
	}
}

func mountPoint(t *testing.T) string {
	dir := t.TempDir()
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	return dir
}

func mount(t *testing.T, kind, options string) string {
	dir := mountPoint(t)
	testenv.Need(t, testenv.Filesystems, unix.Mount(kind, dir, kind, 0, options))
	return dir
}

// newFilesystem mounts an empty file system, and returns where.
func newFilesystem(t *testing.T, kind string) string {
	if kind == "tmpfs" || kind == "ramfs" {
		return mount(t, kind, "")
	}
	image, dir := filepath.Join(mount(t, "tmpfs", ""), "image"), mountPoint(t)
	check(t, os.WriteFile(image, nil, 0o600))
	check(t, os.Truncate(image, 300<<20)) // the least that XFS takes
	run(t, "mkfs."+kind, "-q", image)
	run(t, "mount", "-o", "loop", image, dir)
	return dir
}

// A mappedFile is a file, and one address at which it is mapped again and again.
type mappedFile struct {
	t    *testing.T
	path string
	b    []byte
	prot int
}

func newMappedFile(t *testing.T, path string, prot int) mappedFile {
	f := mappedFile{t, path, mapAnon(t, fileLen/page), prot}
	f.mapAgain()
	return f
}

func (f mappedFile) open(mode int) int {
	fd, err := unix.Open(f.path, mode|unix.O_CLOEXEC, 0)
	check(f.t, err)
	f.t.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}

func (f mappedFile) mapAgain() {
	mode := unix.O_RDONLY
	if f.prot == rw {
		mode = unix.O_RDWR
	}
	remap(f.t, f.b, f.prot, unix.MAP_SHARED, f.open(mode), 0)
}

func (f mappedFile) write(fd int, b []byte) {
	_, err := unix.Pwrite(fd, b, 0)
	check(f.t, err)
}

// other returns a new file beside f.
func (f mappedFile) other(value byte) mappedFile {
	f.path += ".other"
	check(f.t, os.WriteFile(f.path, filledWith(value), 0o600))
	return f
}

// fileChanges give a file the value, or zeros. Not every file system can do each.
var fileChanges = []struct {
	name   string
	change func(f mappedFile, value byte)
}{
	{"write", func(f mappedFile, v byte) { f.write(f.open(unix.O_RDWR), filledWith(v)) }},
	{"truncate", func(f mappedFile, v byte) { f.write(f.open(unix.O_RDWR|unix.O_TRUNC), filledWith(v)) }},
	{"punch a hole", fallocate(unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE)},
	{"zero a range", fallocate(unix.FALLOC_FL_ZERO_RANGE)},
	{"insert a range", fallocate(unix.FALLOC_FL_INSERT_RANGE)},
	{"collapse a range", func(f mappedFile, v byte) {
		check(f.t, os.Truncate(f.path, 2*fileLen))
		fallocate(unix.FALLOC_FL_COLLAPSE_RANGE)(f, v)
	}},
	{"MADV_REMOVE", func(f mappedFile, v byte) {
		b := newMappedFile(f.t, f.path, rw).b
		_ = unix.Madvise(b, unix.MADV_REMOVE)
		copy(b, filledWith(v))
	}},
	{"write past the page cache", func(f mappedFile, v byte) {
		if fd, err := unix.Open(f.path, unix.O_RDWR|unix.O_DIRECT, 0); err == nil {
			aligned := mapAnon(f.t, fileLen/page)
			copy(aligned, filledWith(v))
			f.write(fd, aligned)
			check(f.t, unix.Close(fd))
		}
	}},
	{"drop the page cache, then store", func(f mappedFile, v byte) {
		fd := f.open(unix.O_RDWR)
		check(f.t, unix.Fsync(fd))
		check(f.t, unix.Madvise(f.b, unix.MADV_DONTNEED))
		check(f.t, unix.Fadvise(fd, 0, 0, unix.FADV_DONTNEED))
		copy(newMappedFile(f.t, f.path, rw).b, filledWith(v))
	}},
	{"clone", func(f mappedFile, v byte) {
		_ = unix.IoctlFileClone(f.open(unix.O_RDWR), f.other(v).open(unix.O_RDONLY))
	}},
	{"deduplicate, then store", func(f mappedFile, v byte) {
		dest := []unix.FileDedupeRangeInfo{{Dest_fd: int64(f.open(unix.O_RDWR))}}
		_ = unix.IoctlFileDedupeRange(f.other(f.b[0]).open(unix.O_RDONLY), &unix.FileDedupeRange{Src_length: fileLen, Info: dest})
		copy(newMappedFile(f.t, f.path, rw).b, filledWith(v))
	}},
	{"rename another over it", func(f mappedFile, v byte) { _ = os.Rename(f.other(v).path, f.path) }},
}

func fallocate(mode uint32) func(mappedFile, byte) {
	return func(f mappedFile, v byte) {
		fd := f.open(unix.O_RDWR)
		_ = unix.Fallocate(fd, mode, 0, fileLen)
		f.write(fd, filledWith(v))
	}
}

// staysFresh makes each of the first n changes to a file of its own, and looks at
// the registered pages before it, after it, and after mapping the file again.
func staysFresh(t *testing.T, n, prot int, want rcache.Reason, newFile func(t *testing.T, i int) (path string)) {
	for i, tc := range fileChanges[:n] {
		t.Run(tc.name, func(t *testing.T) {
			c, f := newHolder(t), newMappedFile(t, newFile(t, i), prot)
			look := func(when string) {
				t.Helper()
				settleFile(t, f.path)
				c.mustSee(f.b, when)
			}
			look("at first")
			h := c.hold(f.b, access.ReadOnly)
			reason := h.Uncached()
			h.Release()
			equal(t, "reason", reason, want)
			equal(t, "hit", c.Stats().Hits == 1, want == 0)
			tc.change(f, 2)
			look("after the change")
			f.mapAgain()
			look("in a new mapping")
		})
	}
}

// settleFile waits for the clock that stamps files to pass the file's change time.
func settleFile(t *testing.T, path string) {
	var st unix.Stat_t
	check(t, unix.Stat(path, &st))
	var coarse unix.Timespec
	for unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &coarse) == nil && coarse.Nano() <= st.Ctim.Nano() {
		time.Sleep(time.Millisecond)
	}
}

func filesIn(dir, prefix string) func(*testing.T, int) string {
	return func(t *testing.T, i int) string {
		path := filepath.Join(dir, fmt.Sprint(prefix, i))
		check(t, os.WriteFile(path, filledWith(1), 0o600))
		return path
	}
}

func TestMemfdStaysFresh(t *testing.T) {
	dir := t.TempDir() // for the changes that need a second file
	staysFresh(t, len(fileChanges), ro, 0, func(t *testing.T, i int) string {
		path := filepath.Join(dir, fmt.Sprint(i))
		check(t, os.Symlink(fmt.Sprint("/proc/self/fd/", newMemfd(t, 0)), path))
		check(t, os.WriteFile(path, filledWith(1), 0o600))
		return path
	})
}

// TestFilesystems is what package mapfile's list of trusted file systems rests on.
func TestFilesystems(t *testing.T) {
	if inOwnMounts(t) {
		return
	}
	for kind, want := range map[string]rcache.Reason{
		"tmpfs": 0, "ext4": 0, "xfs": 0, "btrfs": rcache.ReasonFilesystem, "ramfs": rcache.ReasonFilesystem,
	} {
		t.Run(kind, func(t *testing.T) {
			dir := newFilesystem(t, kind)
			t.Run("read-only", func(t *testing.T) { staysFresh(t, len(fileChanges), ro, want, filesIn(dir, "r")) })
			t.Run("writable", func(t *testing.T) { staysFresh(t, len(fileChanges), rw, want, filesIn(dir, "w")) })
		})
	}
}

// overlay mounts lower under a directory in top.
func overlay(t *testing.T, lower, top, options string) string {
	upper, work := filepath.Join(top, "upper"), filepath.Join(top, "work")
	check(t, os.MkdirAll(upper, 0o700))
	check(t, os.MkdirAll(work, 0o700))
	return mount(t, "overlay", fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,%s", lower, upper, work, options))
}

func subdirectory(t *testing.T, parent string) string {
	dir, err := os.MkdirTemp(parent, "")
	check(t, err)
	return dir
}

// showsOverlayIDs reports whether a mapping of a file on an overlay has the
// overlay's device, as it does since Linux 6.8.
func showsOverlayIDs(t *testing.T, merged string) bool {
	var st unix.Stat_t
	check(t, unix.Stat(merged, &st))
	m, err := access.Query(rcache.RangeOf(newMappedFile(t, filesIn(merged, "probe")(t, 0), ro).b).Addr)
	check(t, err)
	return m.Device == st.Dev
}

func TestOverlays(t *testing.T) {
	if inOwnMounts(t) {
		return
	}
	disks := map[string]string{}
	for _, kind := range []string{"tmpfs", "ext4", "xfs", "btrfs"} {
		disks[kind] = newFilesystem(t, kind)
	}
	for _, tc := range []struct {
		lower, upper, options string
		cached                bool
	}{
		{"ext4", "ext4", "xino=off", true}, // as in a container
		{"xfs", "xfs", "xino=on,index=on,metacopy=on", true},
		{"tmpfs", "tmpfs", "xino=off", true},
		{"ext4", "xfs", "xino=on", true},
		{"ext4", "xfs", "xino=off", false}, // the layers' inode numbers can collide
		{"btrfs", "btrfs", "xino=off", false},
	} {
		t.Run(fmt.Sprintf("%s over %s,%s", tc.upper, tc.lower, tc.options), func(t *testing.T) {
			testOverlay(t, subdirectory(t, disks[tc.lower]), subdirectory(t, disks[tc.upper]), tc.options, tc.cached)
		})
	}
}

func testOverlay(t *testing.T, lower, top, options string, cached bool) {
	n := len(fileChanges)
	if testing.Short() {
		n = 3
	}
	cases := []struct {
		name, dir string // each file has a directory to itself, unless dir is the root
		prot      int
		safe      bool
	}{
		{"lower", "image", ro, true},
		{"lower, beside upper files", "", ro, false},
		{"copied up for writing", "written", rw, true},
	}
	place := func(dir string, i int) string {
		if dir == "" {
			return fmt.Sprint("file", i)
		}
		return fmt.Sprint(dir, i, "/file")
	}
	for _, tc := range cases {
		for i := range n {
			path := filepath.Join(lower, place(tc.dir, i))
			check(t, os.MkdirAll(filepath.Dir(path), 0o700))
			check(t, os.WriteFile(path, filledWith(1), 0o600))
		}
	}
	merged := overlay(t, lower, top, options)
	reason := map[bool]rcache.Reason{false: rcache.ReasonFilesystem}
	cached = cached && showsOverlayIDs(t, merged)
	for _, tc := range cases {
		t.Run(tc.name, func(t *testing.T) {
			staysFresh(t, n, tc.prot, reason[cached && tc.safe], func(_ *testing.T, i int) string { return filepath.Join(merged, place(tc.dir, i)) })
		})
	}
	t.Run("upper", func(t *testing.T) { staysFresh(t, n, ro, reason[cached], filesIn(merged, "new")) })
}

// twoFiles are pairs of files that a mapping cannot tell apart. Each function
// returns their descriptors, of which the second has other bytes.
var twoFiles = map[string]func(t *testing.T) (prot int, fds [2]int){
	"before and after a copy-up": func(t *testing.T) (int, [2]int) {
		f := mappedFile{t: t, path: filepath.Join(overlayWithLinks(t, "dir/a"), "dir/a")}
		before := f.open(unix.O_RDONLY)
		f.write(f.open(unix.O_RDWR), filledWith(2))
		return ro, [2]int{before, f.open(unix.O_RDONLY)}
	},
	"copied up and moved to a new directory": func(t *testing.T) (int, [2]int) {
		merged := overlayWithLinks(t, "dir/a")
		f := mappedFile{t: t, path: filepath.Join(merged, "dir/a")}
		before := f.open(unix.O_RDONLY)
		f.write(f.open(unix.O_RDWR), filledWith(2))
		after := f.open(unix.O_RDONLY)
		check(t, os.Rename(f.path, filepath.Join(subdirectory(t, merged), "a")))
		return ro, [2]int{before, after}
	},
	"hard links of which one is copied up": func(t *testing.T) (int, [2]int) {
		merged := overlayWithLinks(t, "one/a", "two/a")
		a, b := mappedFile{t: t, path: filepath.Join(merged, "one/a")}, mappedFile{t: t, path: filepath.Join(merged, "two/a")}
		b.write(b.open(unix.O_RDWR), filledWith(2))
		return ro, [2]int{a.open(unix.O_RDONLY), b.open(unix.O_RDONLY)}
	},
	"hard links that are both copied up": func(t *testing.T) (int, [2]int) {
		merged := overlayWithLinks(t, "dir/a", "dir/b", "dir/c")
		in := func(name string) mappedFile { return mappedFile{t: t, path: filepath.Join(merged, "dir", name)} }
		in("c").open(unix.O_RDONLY) // which still has the ID that all their mappings show
		fds := [2]int{in("a").open(unix.O_RDWR), in("b").open(unix.O_RDWR)}
		in("b").write(fds[1], filledWith(2))
		return rw, fds
	},
	"a Btrfs file and its snapshot": func(t *testing.T) (int, [2]int) {
		dir := newFilesystem(t, "btrfs")
		f := mappedFile{t: t, path: filesIn(dir, "a")(t, 0)}
		run(t, "btrfs", "subvolume", "snapshot", dir, dir+"/snapshot")
		snapshot := mappedFile{t: t, path: strings.Replace(f.path, dir, dir+"/snapshot", 1)}
		snapshot.write(snapshot.open(unix.O_RDWR), filledWith(2))
		return ro, [2]int{f.open(unix.O_RDONLY), snapshot.open(unix.O_RDONLY)}
	},
}

// overlayWithLinks mounts an overlay whose lower layer has one file, under all the names.
func overlayWithLinks(t *testing.T, names ...string) string {
	disk := newFilesystem(t, "tmpfs")
	lower, file := subdirectory(t, disk), filesIn(disk, "file")(t, 0)
	for _, name := range names {
		check(t, os.MkdirAll(filepath.Dir(filepath.Join(lower, name)), 0o700))
		check(t, os.Link(file, filepath.Join(lower, name)))
	}
	check(t, os.Remove(file))
	return overlay(t, lower, disk, "index=off")
}

func TestFilesThatLookAlike(t *testing.T) {
	if inOwnMounts(t) {
		return
	}
	for name, open := range twoFiles {
		t.Run(name, func(t *testing.T) {
			prot, fds := open(t)
			settle()
			c, b := newHolder(t), mapAnon(t, fileLen/page)
			for i := range 4 {
				remap(t, b, prot, unix.MAP_SHARED, fds[i%2], 0)
				equal(t, "the mapping's byte", b[0], byte(i%2+1))
				c.mustSee(b, fmt.Sprint("in mapping ", i))
			}
		})
	}
}
