package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/inspect"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/smaps"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/trial"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/numa"
)

const (
	savedReadOnly = "7e0000000000-7e0000001000 rw-s 00000000 00:05 6 /dev/infiniband/uverbs0\n" +
		"7f0000000000-7f0000100000 r--s 00000000 00:1a 7 /dev/shm/ring\n"
	bufferBytes = 1 << 20
)

// sender maps a file and touches it. Its arguments are the path, how it opens
// and maps it (ro, rw, or rw-ro), and optionally a node for the pages.
var sender = testenv.NewChild("sender", mapAndLinger)

func mapAndLinger(args []string) error {
	flag, prot := os.O_RDONLY, unix.PROT_READ
	if args[1] != "ro" {
		flag = os.O_RDWR
	}
	if args[1] == "rw" {
		prot |= unix.PROT_WRITE
	}
	f, err := os.OpenFile(args[0], flag, 0)
	if err != nil {
		return err
	}
	b, err := unix.Mmap(int(f.Fd()), 0, bufferBytes, prot, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	if !bytes.Equal(b, bufferContents()) {
		return errors.New("wrong contents")
	}
	if len(args) > 2 {
		node, _ := strconv.Atoi(args[2])
		if err := numa.Bind(b, numa.On(numa.Node(node))); err != nil {
			return err
		}
	}
	return linger()
}

func bufferContents() []byte { return bytes.Repeat([]byte("data"), bufferBytes/4) }

func bufferFile(t *testing.T, dir string) string {
	t.Helper()
	f, err := os.CreateTemp(dir, "pinpool-test-")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.Remove(f.Name()) })
	if _, err := f.Write(bufferContents()); errors.Join(err, f.Close()) != nil {
		t.Fatal(err)
	}
	return f.Name()
}

func diskDirectory(t *testing.T) string {
	dir := cmp.Or(os.Getenv("GUEST_DISK"), "/var/tmp")
	var fs unix.Statfs_t
	err := errors.Join(unix.Statfs(dir, &fs), unix.Access(dir, unix.W_OK))
	if err == nil && fs.Type == unix.TMPFS_MAGIC {
		err = errors.New(dir + " is in memory")
	}
	testenv.Need(t, "disk", err)
	return dir
}

func needRegistrar(t *testing.T, f testenv.Facility, open func() (*trial.Registrar, error)) {
	t.Helper()
	r, err := open()
	testenv.Need(t, f, err)
	if err := r.Close(); err != nil {
		t.Fatal(err)
	}
}

func needVerbs(t *testing.T) {
	t.Helper()
	needRegistrar(t, testenv.Verbs, func() (*trial.Registrar, error) { return trial.Verbs("") })
}

// Sends from shared memory are slow, and the cause is a PROT_READ mapping.
func TestInspectFindsReadOnlySharedMemory(t *testing.T) {
	path := bufferFile(t, "/dev/shm")
	pid := startSubject(t, sender.Command(t, unconfined, path, "ro"))

	d := diagnose(t, pinpool.Command(t, unconfined, "inspect", pid, "--fail-on=warning"))
	d.mentions(t, exitFindings, ": Read-only shared memory", "observed "+path, "halve the speed", "PROT_READ|PROT_WRITE")
	if strings.Contains(d.stdout, "[vdso]") || strings.Contains(d.stdout, "\x1b") {
		t.Errorf("noise or colour in:\n%s", d.stdout)
	}
	diagnose(t, pinpool.Command(t, unconfined, "inspect", pid, "--all", "--fail-on=never")).mentions(t, 0, "[stack]", path)

	rep := diagnoseJSON[inspect.Report](t, pinpool.Command(t, unconfined, "inspect", pid, path))
	m := rep.Mappings[0]
	if len(rep.Mappings) != 1 || m.Protection != "r--" || m.MayWrite != smaps.No || !m.Shared || m.Backing != "shared memory" ||
		m.PageSize != os.Getpagesize() || *m.ResidentBytes != bufferBytes {
		t.Errorf("got %+v", rep.Mappings)
	}
	if byAddress := diagnoseJSON[inspect.Report](t, pinpool.Command(t, unconfined, "inspect", pid, m.Start)); byAddress.Mappings[0].Path != path {
		t.Errorf("by address: %+v", byAddress.Mappings)
	}
	for _, saved := range []string{"maps", "smaps"} {
		rep := diagnoseJSON[inspect.Report](t, pinpool.Command(t, unconfined, "inspect", "--maps", "/proc/"+pid+"/"+saved))
		wantFinding(t, rep.Findings, "read-only", report.Warning, path)
	}
}

func TestInspectAfterTheRemedy(t *testing.T) {
	path := bufferFile(t, "/dev/shm")
	pid := startSubject(t, sender.Command(t, unconfined, path, "rw-ro"))
	diagnose(t, pinpool.Command(t, unconfined, "inspect", pid, path, "--fail-on=warning")).mentions(t, exitFindings, "mprotect could add it")
	pid = startSubject(t, sender.Command(t, unconfined, path, "rw"))
	diagnose(t, pinpool.Command(t, unconfined, "inspect", pid)).mentions(t, 0, path)
}

func TestInspectDiskFileAndMemlock(t *testing.T) {
	path := bufferFile(t, diskDirectory(t))
	pid := startSubject(t, sender.Command(t, testenv.Confinement{Memlock: 64 << 10}, path, "rw"))
	rep := diagnoseJSON[inspect.Report](t, pinpool.Command(t, unconfined, "inspect", pid, path))
	wantFinding(t, rep.Findings, "disk-file", report.Warning, path)
	diagnose(t, pinpool.Command(t, unconfined, "inspect", pid, path, "--fail-on=warning")).mentions(t, exitFindings, "may lock 64 KiB", "ulimit -l")
}

func TestInspectFarPages(t *testing.T) {
	topology, err := numa.ReadTopology()
	if err == nil && len(topology.Nodes) < 2 {
		err = errors.New("one node")
	}
	testenv.Need(t, testenv.NUMA, errors.Join(err, bindProbe()))
	path := bufferFile(t, "/dev/shm")
	pid := startSubject(t, sender.Command(t, unconfined, path, "rw", "1"))
	pages := int64(bufferBytes / os.Getpagesize())

	far := diagnoseJSON[inspect.Report](t, pinpool.Command(t, unconfined, "inspect", pid, path, "--near=0"))
	wantFinding(t, far.Findings, "far-pages", report.Warning, fmt.Sprintf("%d of its %[1]d", pages))
	if got := far.Mappings[0].PagesByNode; len(got) != 1 || got[1] != pages {
		t.Errorf("pages by node: %v", got)
	}
	near := diagnoseJSON[inspect.Report](t, pinpool.Command(t, unconfined, "inspect", pid, path, "--near=1"))
	wantNoFinding(t, near.Findings, "far-pages")
}

func bindProbe() error {
	b, err := unix.Mmap(-1, 0, 1, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	return errors.Join(numa.Bind(b, numa.On(1)), unix.Munmap(b))
}

func TestInspectPrintsNoControlCharacters(t *testing.T) {
	for _, format := range []string{"--json=false", "--json"} {
		cmd := pinpool.Command(t, unconfined, "inspect", format)
		cmd.Stdin = strings.NewReader(strings.Replace(savedReadOnly, "ring", "\x1b]0;x\a\u009b2J\x9b\x7f\u202e.", 1) + "\x1b[2Jbye")
		d := diagnose(t, cmd)
		d.mentions(t, exitFindings, "/dev/shm/", "line 3")
		if text := strings.ReplaceAll(d.stdout+d.stderr, "\n", ""); strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
			t.Errorf("%s: %q", format, text)
		}
	}
}

// tryFile runs inspect --file, checks that the file is as it was, and returns for
// each way whether a registrar took it for reading (r) and writing (w).
func tryFile(t *testing.T, path, registrar string) (matrix string, findings report.Findings) {
	t.Helper()
	var before, after syscall.Stat_t
	err := syscall.Stat(path, &before)
	rep := diagnoseJSON[inspect.FileReport](t, pinpool.Command(t, unconfined, "inspect", "--file", path))
	if err := errors.Join(err, syscall.Stat(path, &after)); err != nil || before != after {
		t.Errorf("the file changed (%v):\n%+v\n%+v", err, before, after)
	}
	var ways []string
	for _, way := range rep.Ways {
		took := ""
		for _, cell := range way.Trials {
			switch {
			case cell.Registrar != registrar:
			case cell.Error != "" || cell.Nanoseconds <= 0:
				took += "-"
			case cell.Write:
				took += "w"
			default:
				took += "r"
			}
		}
		ways = append(ways, took)
	}
	return strings.Join(ways, " "), rep.Findings
}

// The ways are: shared and read-only (opened O_RDONLY, then O_RDWR), shared and
// writable, private and read-only, private and writable, anonymous.
func TestInspectFileWithUring(t *testing.T) {
	needRegistrar(t, testenv.Uring, trial.Uring)
	path := bufferFile(t, "/dev/shm")
	for _, kind := range []string{"full", "sparse"} {
		if matrix, _ := tryFile(t, path, trial.UringName); matrix != "-- -- rw -- rw rw" {
			t.Errorf("%s: got %s", kind, matrix)
		}
		if err := errors.Join(os.Truncate(path, 0), os.Truncate(path, bufferBytes)); err != nil {
			t.Fatal(err)
		}
	}
	path = bufferFile(t, diskDirectory(t))
	_, findings := tryFile(t, path, trial.UringName)
	wantFinding(t, findings, "disk-file", report.Warning, "io_uring refused")
	if got, err := os.ReadFile(path); err != nil || !bytes.Equal(got, bufferContents()) {
		t.Errorf("the contents changed (%v)", err)
	}
}

func TestInspectFileInAContainer(t *testing.T) {
	cmd := pinpool.Command(t, testenv.Confinement{Docker: true, Memlock: 64 << 10}, "inspect", "--file", bufferFile(t, "/dev/shm"), "--fail-on=never")
	diagnose(t, cmd).mentions(t, 0, "Not tried with io_uring", "may lock 64 KiB")
}

func TestInspectWithVerbs(t *testing.T) {
	needVerbs(t)
	path := bufferFile(t, "/dev/shm")
	matrix, tried := tryFile(t, path, trial.VerbsName)
	pid := startSubject(t, sender.Command(t, unconfined, path, "ro"))
	live := diagnoseJSON[inspect.Report](t, pinpool.Command(t, unconfined, "inspect", pid)).Findings

	wantFinding(t, live, "read-only", report.Problem, "can use the RDMA device")

	const id = "kernel-refuses-read-only"
	want := "r- r- rw r- rw rw"
	if strings.HasPrefix(proc.Kernel(), "6.1.") || strings.HasPrefix(proc.Kernel(), "5.") {
		want = "-- -- rw r- rw rw"
		wantFinding(t, tried, id, report.Problem, "verbs refused")
		wantFinding(t, live, id, report.Problem, "In a trial")
	} else {
		wantNoFinding(t, slices.Concat(tried, live), id)
	}
	if matrix != want {
		t.Errorf("got %s, want %s", matrix, want)
	}
}

func TestInspectWithRealGPU(t *testing.T) {
	needRegistrar(t, testenv.CUDA, trial.CUDA)
	path := bufferFile(t, "/dev/shm")
	t.Log(diagnose(t, pinpool.Command(t, unconfined, "inspect", "--file", path)).stdout)
	matrix, findings := tryFile(t, path, trial.CUDAName)
	if want := "r- r- rw r- rw rw"; matrix != want {
		t.Errorf("got %s, want %s", matrix, want)
	}
	wantFinding(t, findings, "read-only", report.Note, "CUDA")
}
