package inspect

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/smaps"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/trial"
	"github.com/pinpool/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/internal/procmap"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/numa"
)

// Process reports on a running process. It only reads the process's files in /proc.
func Process(pid int, opts Options) (*Report, error) {
	p, err := proc.Open(pid)
	if err != nil {
		return nil, err
	}
	mappings, err := readMappings(p)
	if err != nil {
		return nil, p.Explain(err)
	}
	rep, buffers, err := newReport(mappings, opts)
	if err != nil {
		return nil, err
	}
	rep.PID, rep.Command = pid, p.Status("Name")
	numaMaps, _ := p.Read("numa_maps") // absent on a kernel without NUMA
	pages := parseNUMAMaps(numaMaps)
	for i := range rep.Mappings {
		rep.Mappings[i].PagesByNode = pages[rep.Mappings[i].source.Start]
	}

	topology, _ := numa.ReadTopology() // without it nothing is said about distance
	cards := rdma.List()
	findings := protectionFindings(buffers)
	if len(topology.Nodes) == 1 && len(findings) > 0 && findings[0].ID == readOnlyID {
		findings[0].Inferred += " NUMA is not the cause: this machine has one node."
	}
	rep.Findings = slices.Concat(
		findings,
		kernelFindings(buffers, cards),
		distanceFindings(buffers, destinations(p, topology, cards, opts.Near)),
		memlockFindings(buffers, p.Lockable()),
	).WorstFirst()
	return rep, nil
}

func readMappings(p *proc.Process) ([]smaps.Mapping, error) {
	f, err := os.Open(p.Path("smaps"))
	if os.IsNotExist(err) { // a kernel can be built without it
		f, err = os.Open(p.Path("maps"))
	}
	if err != nil {
		return nil, err
	}
	defer f.Close()
	mappings, err := smaps.Read(f)
	if err != nil {
		return nil, err
	}
	if len(mappings) == 0 {
		return nil, errNoMemory
	}
	mountinfo, _ := p.Read("mountinfo") // without it the paths decide
	mounts := procmap.ParseMounts(mountinfo)
	for i := range mappings {
		mappings[i].Filesystem = mounts[mappings[i].Device]
	}
	return mappings, nil
}

var errNoMemory = errors.New("it has no memory of its own: it is a kernel thread, or has just exited")

// parseNUMAMaps returns the resident pages on each node by the start of their
// mapping, from lines such as "7f00a000 default anon=5 N0=2 N1=3".
func parseNUMAMaps(text string) map[uintptr]map[numa.Node]int64 {
	all := map[uintptr]map[numa.Node]int64{}
	for line := range strings.Lines(text) {
		address, rest, _ := strings.Cut(line, " ")
		start, err := strconv.ParseUint(address, 16, 64)
		if err != nil {
			continue
		}
		pages := map[numa.Node]int64{}
		for field := range strings.FieldsSeq(rest) { // the kernel escapes blanks and = in paths
			key, value, _ := strings.Cut(field, "=")
			if node, err := strconv.Atoi(strings.TrimPrefix(key, "N")); err == nil {
				pages[numa.Node(node)], _ = strconv.ParseInt(value, 10, 64)
			}
		}
		all[uintptr(start)] = pages
	}
	return all
}

// kernelFindings finds out by trying whether verbs takes read-only shared
// memory here, and goes by the kernel's version if it cannot try.
func kernelFindings(buffers []*Mapping, cards []rdma.Info) report.Findings {
	if len(cards) == 0 || !slices.ContainsFunc(buffers, readOnlyShared) {
		return nil
	}
	f := oldKernelFinding()
	refused, err := verbsRefusesReadOnly()
	switch {
	case refused:
		f.Observed = []string{"In a trial on Linux " + proc.Kernel() + ", verbs refused such a mapping with only read access asked for."}
	case err != nil && olderThan(proc.Kernel(), 6, 2):
		f.Severity, f.Title = report.Warning, "This kernel probably refuses read-only shared mappings even for reading"
		f.Observed = []string{fmt.Sprintf("The kernel is Linux %s. A trial was not possible: %v.", proc.Kernel(), err)}
	default:
		return nil
	}
	return about(buffers, f, readOnlyShared, func(*Mapping) string { return "is shared and read-only" })
}

func verbsRefusesReadOnly() (bool, error) {
	verbs, err := trial.Verbs("")
	if err != nil {
		return false, err
	}
	defer verbs.Close()
	b, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
	if err != nil {
		return false, os.NewSyscallError("mmap", err)
	}
	defer unix.Munmap(b) //nolint:errcheck // b is a whole mapping
	_, err = verbs.Try(b, access.ReadOnly)
	return errors.Is(err, unix.EFAULT), err
}

func olderThan(release string, major, minor int) bool {
	var version [2]int
	_, err := fmt.Sscanf(release, "%d.%d", &version[0], &version[1])
	return err == nil && slices.Compare(version[:], []int{major, minor}) < 0
}

func memlockFindings(buffers []*Mapping, limit proc.Limit) report.Findings {
	return about(buffers, memlockFinding(limit),
		func(m *Mapping) bool { return m.Bytes > uint64(limit) },
		func(*Mapping) string { return "is larger than the limit" })
}
