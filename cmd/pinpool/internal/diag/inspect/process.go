package inspect

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/smaps"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/trial"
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
	topology, _ := numa.ReadTopology() // without it nothing is said about distance
	cards, inUse := usableCards(p)
	s := newSurvey(mappings, opts)
	s.live, s.oneNode = true, len(topology.Nodes) == 1
	s.overTmpfs = addFilesystems(p, mappings)
	if len(cards) > 0 {
		s.rdma = "The process can use the RDMA device " + cards[0].Name + "."
	}
	rep, buffers := s.list()
	rep.PID, rep.Command = pid, p.Command
	rep.title = fmt.Sprintf("Mappings of process %d (%s)", pid, p.Command)
	numaMaps, _ := p.Read("numa_maps") // absent on a kernel without NUMA
	pages := parseNUMAMaps(numaMaps)
	for _, m := range rep.Mappings {
		m.PagesByNode = pages[m.source.Start]
	}

	findings := s.findings(buffers)
	buffers = slices.DeleteFunc(buffers, func(m *Mapping) bool { return m.peerView })
	if len(cards) > 0 && slices.ContainsFunc(buffers, readOnlyShared) {
		// pinpool's connections within a machine register nothing.
		sent := slices.ContainsFunc(buffers, s.likelySent) && (inUse || !s.usesPinpool)
		findings = append(findings, kernelFinding(buffers, cards[0].Name, sent))
	}
	findings = append(findings, distanceFindings(buffers, destinations(topology, cards, opts.Near))...)
	limit := p.Lockable()
	findings = append(findings, about(buffers, memlockFinding(limit, len(cards) > 0),
		func(m *Mapping) bool { return m.Bytes > uint64(limit) }, func(*Mapping) string { return "is larger than the limit" }))
	rep.Findings = findings.Observed().WorstFirst()
	return rep, opts.Only.check(rep)
}

func readMappings(p *proc.Process) ([]*smaps.Mapping, error) {
	text, err := p.Read("smaps")
	if os.IsNotExist(err) { // a kernel can be built without it
		text, err = p.Read("maps")
	}
	if err == nil && text == "" {
		err = errors.New("it has just exited")
	}
	if err != nil {
		return nil, err
	}
	return smaps.Parse(text)
}

// usableCards returns the RDMA devices that a process has open. If there is
// none, it returns the active ones whose files are in the process's /dev.
func usableCards(p *proc.Process) (cards []rdma.Info, inUse bool) {
	open := map[string]bool{}
	links, _ := filepath.Glob(p.Path("fd/*")) // the pattern is valid
	for _, link := range links {
		path, _ := os.Readlink(link) // it may have been closed
		open[path] = true
	}
	if cards = withVerbsFile(rdma.List(), func(path string) bool { return open[path] }); len(cards) > 0 {
		return cards, true
	}
	active := slices.DeleteFunc(rdma.List(), func(card rdma.Info) bool {
		return !slices.ContainsFunc(card.Ports, func(port rdma.Port) bool { return port.Active })
	})
	return withVerbsFile(active, func(path string) bool { return unix.Access(p.Path("root")+path, unix.F_OK) == nil }), false
}

func withVerbsFile(cards []rdma.Info, test func(path string) bool) []rdma.Info {
	return slices.DeleteFunc(cards, func(card rdma.Info) bool {
		return !slices.ContainsFunc(card.CharDevices, func(path string) bool { return trial.IsVerbsFile(path) && test(path) })
	})
}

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

// kernelFinding finds out by trying whether verbs takes read-only shared
// memory here, and goes by the kernel's version if it cannot try.
func kernelFinding(buffers []*Mapping, card string, sent bool) report.Finding {
	f, kernel := oldKernelFinding(report.Warning), proc.Kernel()
	switch err := trial.Page(func() (*trial.Registrar, error) { return trial.Verbs(card) }, access.ReadOnly); {
	case errors.Is(err, unix.EFAULT):
		f.Observed = []string{"In a trial on Linux " + kernel + ", verbs refused such a mapping with only read access asked for."}
		if sent {
			f.Severity = report.Problem
		}
	case err != nil && olderThan(kernel, 6, 2):
		f.Title = "This kernel probably refuses read-only shared mappings even for reading"
		f.Observed = []string{fmt.Sprintf("The kernel is Linux %s. A trial was not possible: %v.", kernel, err)}
	default:
		return report.Finding{}
	}
	return about(buffers, f, readOnlyShared, func(*Mapping) string { return "is shared and read-only" })
}

func olderThan(release string, major, minor int) bool {
	var version [2]int
	_, err := fmt.Sscanf(release, "%d.%d", &version[0], &version[1])
	return err == nil && slices.Compare(version[:], []int{major, minor}) < 0
}
