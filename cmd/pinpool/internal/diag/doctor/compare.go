package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
)

// A Comparison says how another process's surroundings differ from this one's.
type Comparison struct {
	Origin
	PID         int             `json:"pid"`
	Command     string          `json:"command"`
	Differences []Difference    `json:"differences"`
	Incomplete  string          `json:"incomplete,omitempty"` // why some things were not compared
	Findings    report.Findings `json:"findings"`
}

// A Difference is one thing that the two processes do not share.
type Difference struct {
	What  string `json:"what"`
	Here  string `json:"here"`
	There string `json:"there"`
}

// Compare compares a process with this one, which has its shell's surroundings.
func Compare(pid int) (*Comparison, error) {
	self, err := proc.Self()
	if err != nil {
		return nil, err
	}
	other, err := proc.Open(pid)
	if err != nil {
		return nil, err
	}
	p := pair{readSurroundings(self), readSurroundings(other)}
	c := &Comparison{Origin: Here(), PID: pid, Command: other.Command}
	if err := p.there.privateErr; errors.Is(err, fs.ErrPermission) {
		c.Incomplete = fmt.Sprintf("its variables, namespaces and device files were not compared: %v", other.Explain(err))
	} else if err != nil {
		return nil, other.Explain(err)
	}
	c.Differences, c.Findings = p.differences(), p.findings().WorstFirst()
	return c, nil
}

type pair struct{ here, there *surroundings }

func (p pair) differences() []Difference {
	differences := []Difference{}
	compare := func(what string, value func(*surroundings) string) {
		if here, there := value(p.here), value(p.there); here != there {
			differences = append(differences, Difference{what, here, there})
		}
	}
	compare("user", (*surroundings).user)
	compare("groups", (*surroundings).groups)
	compare("capabilities", (*surroundings).capabilities)
	for _, limit := range []string{"locked memory", "address space", "file size"} {
		compare("limit on "+limit, func(s *surroundings) string { return s.Limit(limit).String() })
	}
	compare("allowed CPUs", func(s *surroundings) string { return s.Status("Cpus_allowed_list") })
	compare("allowed nodes", func(s *surroundings) string { return s.Status("Mems_allowed_list") })
	compare("seccomp", (*surroundings).seccomp)
	compare("cgroup", func(s *surroundings) string { return s.cgroup.path })
	compare("cgroup limit on memory", func(s *surroundings) string { return lowest(s.limits.memory) })
	compare("cgroup limit on huge pages", func(s *surroundings) string { return lowest(s.limits.hugePages) })
	if p.here.cgroup.filtersKnown && p.there.cgroup.filtersKnown {
		compare("cgroup device filters", func(s *surroundings) string { return fmt.Sprint("BPF programs ", s.cgroup.filters) })
	}
	if p.there.privateErr != nil {
		return differences
	}
	for _, kind := range []string{"mnt", "pid", "ipc", "net", "user", "cgroup"} {
		compare(kind+" namespace", func(s *surroundings) string { return s.namespace(kind) })
	}
	all := maps.Clone(p.here.files)
	maps.Copy(all, p.there.files)
	for _, path := range slices.Sorted(maps.Keys(all)) {
		compare(path, func(s *surroundings) string { return string(s.file(path).State) })
	}
	for _, name := range relevantVariables {
		compare(name, func(s *surroundings) string { return s.variable(name) })
	}
	return differences
}

func (p pair) findings() report.Findings {
	ours, theirs := p.here.Lockable(), p.there.Lockable()
	findings := report.Findings{{
		ID: "memlock", Severity: report.Warning, Title: "That process may lock less memory",
		Observed: report.If(theirs < ours, fmt.Sprintf("Its limit is %v, and this shell's is %v.", theirs, ours)),
		Inferred: "Registrations that work from this shell can fail there. A service does not get the limits of a login.",
		Remedy:   proc.RaiseMemlock,
	}, {
		ID: "seccomp", Severity: report.Note, Title: "That process runs under a seccomp filter",
		Observed: report.If(p.there.seccomp() != "none" && p.here.seccomp() == "none", "Its system calls are filtered, and this shell's are not."),
		Inferred: "It may lack userfaultfd, io_uring, cross-memory attach or the NUMA calls.", Remedy: runThere,
	}}
	if p.there.privateErr == nil {
		findings = slices.Concat(p.variableFindings(), p.fileFindings(), findings)
	}
	if here, there := p.here.limits, p.there.limits; lowest(here.memory) != lowest(there.memory) || lowest(here.hugePages) != lowest(there.hugePages) {
		findings = append(findings, there.findings()...)
	}
	return append(findings, p.filterFindings()...).Observed()
}

const runThere = "To see for certain, have the same service or launcher start `pinpool doctor`."

func (p pair) variableFindings() report.Findings {
	observe := func(name string) string {
		return fmt.Sprintf("%s is %s there, and %s here.", name, p.there.variable(name), p.here.variable(name))
	}
	const mask = "CUDA_VISIBLE_DEVICES"
	anyGPU := !hidesAll(p.here.variables[mask]) || len(findFiles("", gpuFilePatterns)) > 0 || countGPUsOnBus() > 0
	value, set := p.there.variables[mask]
	hidden := report.Finding{
		ID: "gpu-hidden", Severity: report.Warning, Title: mask + " limits the GPUs of that process",
		Observed: report.If(set && anyGPU && p.here.variable(mask) != p.there.variable(mask), observe(mask)),
		Inferred: "CUDA shows it only the GPUs listed, and none if the first of them does not exist.", Remedy: unhide,
	}
	if hidesAll(value) {
		hidden.Severity, hidden.Title = report.Problem, mask+" hides every GPU from that process"
		hidden.Inferred = "That value names no GPU, so CUDA finds none, though nvidia-smi shows them all."
	}
	lost := p.lostLibraries()
	return report.Findings{hidden, {
		ID: "library-path", Severity: report.Warning, Title: "That process may not find the driver's libraries",
		Observed: report.If(len(lost) > 0, append(lost, observe("LD_LIBRARY_PATH"))...),
		Inferred: "Unless the loader finds them elsewhere, it has no GPU or RDMA device. A service does not read a shell's profile or modules.",
		Remedy:   "Set LD_LIBRARY_PATH where the process is started, or add the directory to /etc/ld.so.conf.d and run ldconfig.",
	}}
}

// lostLibraries names the drivers' libraries that only this shell has on its path.
func (p pair) lostLibraries() (sentences []string) {
	theirs := strings.Split(p.there.variables["LD_LIBRARY_PATH"], ":")
	for dir := range strings.SplitSeq(p.here.variables["LD_LIBRARY_PATH"], ":") {
		if dir == "" || slices.Contains(theirs, dir) {
			continue
		}
		for _, library := range findFiles(dir, []string{"/libcuda.so.1", "/libibverbs.so.1"}) {
			sentences = append(sentences, fmt.Sprintf("%s%s is on the library path only here.", dir, library))
		}
	}
	return sentences
}

func (p pair) fileFindings() report.Findings {
	var theirs []DeviceFile // of those that this shell can use
	kindLost := false
	for _, path := range slices.Sorted(maps.Keys(p.here.files)) {
		if p.here.files[path].State == Usable {
			theirs = append(theirs, p.there.file(path))
			kindLost = kindLost || path != rdmaCMFile && !p.there.canOpenLike(path)
		}
	}
	return deviceKind{
		idPrefix: "device", missingID: "device-files-missing", what: "a device that this shell has",
		inferred: "That process cannot use what is behind these files. Access control lists were not looked at.",
	}.findings(theirs, problemUnless(!kindLost))
}

// filterFindings covers the cgroups whose rules cannot be read.
func (p pair) filterFindings() report.Findings {
	here, there := p.here.cgroup, p.there.cgroup
	if len(p.here.files) == 0 || here.path == there.path || there.allowed != nil {
		return nil
	}
	f := report.Finding{
		ID: "device-filter", Severity: report.Note, Title: "The cgroup of that process may deny devices",
		Observed: []string{fmt.Sprintf("It is in the cgroup %s, whose device policy cannot be seen from here.", there.path)},
		Inferred: "If the policy leaves out a GPU or an RDMA device, opening it fails whatever the file's mode.",
		Remedy:   runThere + " " + grantInCgroup,
	}
	if there.filtersKnown {
		if !slices.ContainsFunc(there.filters, func(id uint32) bool { return !slices.Contains(here.filters, id) }) {
			return nil
		}
		f.Severity = report.Warning
		f.Observed = []string{fmt.Sprintf("Its cgroup %s has a device filter that this shell's has not.", there.path)}
	}
	return report.Findings{f}
}

// Print writes the comparison for a person.
func (c *Comparison) Print(page *report.Page) {
	page.Heading(fmt.Sprintf("What differs between this shell and process %d (%s)", c.PID, c.Command))
	var rows [][]string
	for _, d := range c.Differences {
		rows = append(rows, []string{d.What, "here:", d.Here}, []string{"", "there:", d.There})
	}
	page.Table(nil, rows)
	if len(rows) == 0 {
		page.Prose("Nothing that was compared.")
	}
	page.Findings(c.Findings, "Nothing that was compared keeps a device or memory from that process.")
}
