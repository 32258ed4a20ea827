package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/trial"
	"github.com/pinpool/pinpool/internal/procmap"
)

// A Check is the result of trying one facility.
type Check struct {
	ID      string `json:"id"`
	OK      bool   `json:"ok"`
	Detail  string `json:"detail"`
	Without string `json:"without"` // what pinpool does if it is lacking

	name string
}

type facility struct {
	id, name string
	try      func() (detail string, err error)

	// The finding if it is lacking.
	severity               report.Severity
	title, without, remedy string
}

// machine is what the severity of a lack depends on.
type machine struct {
	self    *proc.Process
	limits  cgroupLimits
	hasCard bool
	nodes   int
}

func warningIf(matters bool) report.Severity {
	if matters {
		return report.Warning
	}
	return report.Note
}

func (m machine) facilities() []facility {
	getHugePages := "If you want them, reserve some: `sysctl vm.nr_hugepages=512`."
	if !fits(m.limits.hugePages, hugePageBytes) {
		getHugePages = raiseHugeTLB
	}
	return []facility{{
		"memlock", "locked memory", m.tryMemlock, warningIf(m.hasCard), "Little memory can be locked",
		"Registrations with verbs and io_uring count against the limit. pinpool keeps its cache under it and evicts idle entries; a larger registration fails.",
		proc.RaiseMemlock,
	}, {
		"huge-pages", "huge pages", tryHugePages, report.Note, "No huge pages can be had",
		"A pool that asks for huge pages gets ordinary ones and says so. They take longer to register.",
		getHugePages,
	}, {
		"dev-shm", "/dev/shm", trySharedMemory, report.Warning, "/dev/shm is small or unusable",
		"pinpool's pools and connections do not use it. MPI libraries and NCCL do, and die of SIGBUS when it is full.",
		"Remove stale files from it, or make it larger: `--shm-size` for Docker, a memory-backed emptyDir for Kubernetes.",
	}, {
		"userfaultfd", "userfaultfd", tryWatching, report.Note, "Unmapping cannot be watched",
		"pinpool registers memory from mmap or malloc anew for each use. Pools, declared ranges, the Go heap and shared files stay cached.",
		"Allow userfaultfd in the seccomp profile and build with cgo, or take buffers from a pool.",
	}, {
		"io-uring", "io_uring", tryUring, report.Note, "io_uring cannot register buffers",
		"Only pinpool's io_uring registrar needs it; the transports do not.",
		"Allow the io_uring calls in the seccomp profile, and check the sysctl kernel.io_uring_disabled.",
	}, {
		"cross-memory", "cross-memory attach", tryCrossMemory, report.Warning, "One process cannot read another's memory",
		"pinpool copies large messages from private memory twice, through its ring. Pool buffers and files in /dev/shm still take one copy.",
		"Set the sysctl kernel.yama.ptrace_scope to 0, or grant CAP_SYS_PTRACE, and allow process_vm_readv in the seccomp profile.",
	}, {
		"numa-calls", "NUMA calls", tryNUMACalls, warningIf(m.nodes > 1), "Pages cannot be placed or located",
		"With several nodes, pinpool cannot bind a pool to one and reports nodes as unknown. With one node nothing is lost.",
		"Allow mbind and move_pages in the seccomp profile; Docker allows mbind with CAP_SYS_NICE.",
	}, {
		"procmap-query", "mapping query", tryProcmapQuery, report.Note, "Looking up a mapping is slow",
		"pinpool reads /proc/self/maps instead, which slows cache misses and hits on shared files.",
		"Move to Linux 6.11 or later, or take buffers from a pool.",
	}}
}

// check tries each facility. One that is lacking is also a finding.
func (m machine) check() (checks []Check, findings report.Findings) {
	for _, f := range m.facilities() {
		detail, err := f.try()
		if err != nil {
			detail = err.Error()
			findings = append(findings, report.Finding{
				ID: f.id, Severity: f.severity, Title: f.title,
				Observed: []string{"Trying " + f.name + ": " + detail + "."}, Inferred: f.without, Remedy: f.remedy,
			})
		}
		checks = append(checks, Check{f.id, err == nil, detail, f.without, f.name})
	}
	return checks, findings
}

func printChecks(page *report.Page, checks []Check) {
	var rows [][]string
	for _, c := range checks {
		state := "ok"
		if !c.OK {
			state = "no"
		}
		rows = append(rows, []string{state, c.name, c.Detail})
	}
	page.Table(nil, rows)
}

func (m machine) tryMemlock() (string, error) {
	const size, onFault = 256 << 20, 1 // MLOCK_ONFAULT charges the limit and takes no memory
	limit := m.self.Limit("locked memory")
	err := trial.WithMemory(size, unix.MAP_NORESERVE, func(b []byte) error {
		return call("mlock2", unix.SYS_MLOCK2, b, onFault)
	})
	switch {
	case err != nil:
		return "", fmt.Errorf("the limit is %v, and locking %s failed (%w)", limit, report.Bytes(size), err)
	case limit != m.self.Lockable():
		return fmt.Sprintf("the limit is %v, but CAP_IPC_LOCK lifts it", limit), nil
	}
	return fmt.Sprintf("the limit is %v", limit), nil
}

// call makes a system call whose first arguments are an address and a length.
func call(name string, trap uintptr, b []byte, third uintptr) error {
	if _, _, errno := unix.Syscall6(trap, uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)), third, 0, 0, 0); errno != 0 {
		return os.NewSyscallError(name, errno)
	}
	return nil
}

func tryHugePages() (string, error) {
	_, mode, _ := strings.Cut(proc.Attribute("/sys/kernel/mm/transparent_hugepage/enabled"), "[")
	mode, _, _ = strings.Cut(mode, "]")
	transparent := "transparent huge pages: " + cmp.Or(mode, "none")
	var kib int
	_, size, _ := strings.Cut(proc.Attribute("/proc/meminfo"), "Hugepagesize:")
	_, _ = fmt.Sscan(size, &kib) // without it the mapping fails
	// A cgroup's limit shows only when the page is touched.
	err := trial.WithMemory(kib<<10, unix.MAP_HUGETLB, func(b []byte) error { return unix.Madvise(b, unix.MADV_POPULATE_WRITE) })
	if err != nil && (kib == 0 || !errors.Is(err, unix.EINVAL)) { // kernels before Linux 5.14 lack the advice
		return "", fmt.Errorf("none can be mapped (%w); %s", err, transparent)
	}
	return fmt.Sprintf("one of %s was mapped; %s", report.Bytes(uint64(kib)<<10), transparent), nil
}

func trySharedMemory() (string, error) {
	const dir, dockerDefault = "/dev/shm", 64 << 20
	var fs unix.Statfs_t
	if err := unix.Statfs(dir, &fs); err != nil {
		return "", fmt.Errorf("%s: %w", dir, err)
	}
	free := fs.Bavail * uint64(fs.Bsize)
	room := fmt.Sprintf("%s of %s free", report.Bytes(free), report.Bytes(fs.Blocks*uint64(fs.Bsize)))
	f, err := trial.Scratch(dir, 1<<20)
	if err != nil {
		return "", fmt.Errorf("%s; %w", room, err)
	}
	defer f.Close()
	switch {
	case fs.Blocks == 0:
		return "no size limit", nil
	case free <= dockerDefault:
		return "", errors.New("only " + room)
	}
	return room, nil
}

func tryWatching() (string, error) {
	return "the cache watched a mapping", trial.WithMemory(os.Getpagesize(), 0, trial.Watch)
}

func tryUring() (string, error) {
	return "a buffer was registered", trial.Page(trial.Uring, access.ReadWrite)
}

// tryNUMACalls goes past package numa, which hides a denial on a machine with one node.
func tryNUMACalls() (string, error) {
	return "mbind and move_pages work", trial.WithMemory(os.Getpagesize(), 0, func(b []byte) error {
		if err := call("mbind", unix.SYS_MBIND, b, unix.MPOL_DEFAULT); err != nil {
			return err
		}
		page, status := uintptr(unsafe.Pointer(&b[0])), int32(0)
		_, _, errno := unix.Syscall6(unix.SYS_MOVE_PAGES, 0, 1, uintptr(unsafe.Pointer(&page)), 0, uintptr(unsafe.Pointer(&status)), 0)
		if errno != 0 {
			return os.NewSyscallError("move_pages", errno)
		}
		return nil
	})
}

func tryProcmapQuery() (string, error) {
	if !procmap.Fast() {
		return "", errors.New("the kernel lacks PROCMAP_QUERY")
	}
	return "PROCMAP_QUERY works", nil
}
