package inspect

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/smaps"
)

// about adds to f's evidence the buffers that pass a test, the largest first. If
// none does, the result has no evidence at all.
func about(buffers []*Mapping, f report.Finding, test func(*Mapping) bool, observe func(*Mapping) string) report.Finding {
	var hits []*Mapping
	for _, m := range buffers {
		if test(m) {
			m.flagged = true
			hits = append(hits, m)
		}
	}
	slices.SortStableFunc(hits, func(a, b *Mapping) int { return cmp.Compare(b.Bytes, a.Bytes) })
	const named = 4
	var observed []string
	for _, m := range hits[:min(len(hits), named)] {
		observed = append(observed, m.label()+" "+observe(m)+".")
	}
	if len(hits) > named {
		observed = append(observed, fmt.Sprintf("The same goes for %d more.", len(hits)-named))
	}
	f.Observed = report.If(len(hits) > 0, append(observed, f.Observed...)...)
	return f
}

func has(r access.Reason) func(*Mapping) bool {
	return func(m *Mapping) bool { return m.obstacle == r }
}

func readOnlyShared(m *Mapping) bool { return m.Shared && m.obstacle == access.ReasonNotWritable }

func readOnlyInMemory(m *Mapping) bool { return m.inMemory && readOnlyShared(m) }

// likelySent reports whether a read-only mapping is meant to be sent without a
// copy. Shared memory exists to be passed around; most files are never sent.
func (s *survey) likelySent(m *Mapping) bool {
	return readOnlyShared(m) && (s.named || m.inMemory && m.Bytes >= smallestFile)
}

// findings returns what follows from the mappings and from whether RDMA is at hand.
func (s *survey) findings(buffers []*Mapping) report.Findings {
	shared := readOnlyFinding(true)
	switch {
	case s.usesPinpool:
		shared.Inferred += " This process uses pinpool, which needs only read access, so it costs only if another library sends it."
	case s.rdma == "" && s.live:
		shared.Inferred += " This process has no active RDMA device to use. " + whereItWouldCost
	case s.rdma == "":
		shared.Inferred += " The text shows no RDMA device in use. " + whereItWouldCost
	case slices.ContainsFunc(buffers, func(m *Mapping) bool { return m.inMemory && s.likelySent(m) }):
		shared.Severity, shared.Observed = report.Problem, []string{s.rdma}
	}
	if s.oneNode {
		shared.Inferred += " NUMA is not the cause: this machine has one node."
	}
	// A path also selects the gaps between a file's readable parts.
	allUnreadable := !slices.ContainsFunc(buffers, func(m *Mapping) bool { return m.obstacle != access.ReasonNotReadable })

	return report.Findings{
		about(buffers, shared, readOnlyInMemory, observeReadOnly),

		about(buffers, readOnlyFinding(false),
			func(m *Mapping) bool { return !m.inMemory && m.obstacle == access.ReasonNotWritable }, observeReadOnly),

		about(buffers, report.Finding{
			ID: "peer-view", Severity: report.Note, Title: "pinpool has mapped a peer's memory",
			Inferred: "A receiver maps the sender's buffers read-only, to copy from them. It never registers them.",
			Remedy:   "None is needed.",
		}, func(m *Mapping) bool { return m.peerView }, func(*Mapping) string { return "is read-only, in a process with a pinpool connection" }),

		about(buffers, diskFileFinding(), has(access.ReasonFileWriteback), func(m *Mapping) string {
			switch m.Filesystem {
			case "":
				return "is shared and writable, and its path suggests a disk file"
			case "overlay":
				return "is a shared, writable mapping of a file on an overlay, whose upper layer seems to be on disk"
			}
			return "is a shared, writable mapping of a file on " + m.Filesystem
		}),

		about(buffers, reasonFinding("no-access", report.Problem, "An unreadable mapping cannot be registered at all", access.ReasonNotReadable),
			func(*Mapping) bool { return allUnreadable }, func(m *Mapping) string { return "has the protection " + m.Protection }),

		about(buffers, reasonFinding("device-memory", report.Warning, "This is not ordinary memory", access.ReasonNotPinnable),
			has(access.ReasonNotPinnable), func(m *Mapping) string { return "is " + m.Backing + " memory" }),
	}.Observed()
}

const whereItWouldCost = "It would cost when sent over InfiniBand or RoCE, or when pinned for a GPU or io_uring."

func readOnlyFinding(sharedMemory bool) report.Finding {
	const otherwise = " Or send it with a library that asks only for read access, as pinpool does."
	f := report.Finding{
		ID: "read-only", Severity: report.Warning,
		Title: "Read-only shared memory cannot be registered for writing",
		Inferred: "Many MPI and RDMA libraries ask for write access to every buffer, even to send it. On such a mapping they fail, " +
			"or copy through a bounce buffer, which can halve the speed. Memory from malloc is writable and is not affected.",
		Remedy: "Open it O_RDWR and map it with PROT_READ|PROT_WRITE, even if it is only read." + otherwise,
	}
	if !sharedMemory {
		f.Title = "A read-only mapping cannot be registered for writing"
		f.Remedy = "If it is sent, map it MAP_PRIVATE with PROT_READ|PROT_WRITE, which costs a private copy of each registered page." + otherwise
	}
	return f
}

// reasonFinding says in a finding what the library's errors say.
func reasonFinding(id string, severity report.Severity, title string, r access.Reason) report.Finding {
	return report.Finding{
		ID: id, Severity: severity, Title: title,
		Inferred: "Registration fails because " + r.String() + ".",
		Remedy:   "To use it, " + r.Remedy() + ".",
	}
}

func diskFileFinding() report.Finding {
	f := reasonFinding("disk-file", report.Warning, "A disk file cannot be pinned for writing", access.ReasonFileWriteback)
	f.Inferred += " Kernels before Linux 6.5 may allow it, and can then lose writes."
	return f
}

func observeReadOnly(m *Mapping) string {
	const fact = "is mapped without PROT_WRITE"
	switch m.MayWrite {
	case smaps.Yes:
		return fact + "; mprotect could add it"
	case smaps.No:
		return fact + ", and mprotect cannot add it: it was opened read-only or is sealed"
	}
	return fact
}

func oldKernelFinding(severity report.Severity) report.Finding {
	return report.Finding{
		ID: "kernel-refuses-read-only", Severity: severity,
		Title: "This kernel refuses read-only shared mappings even for reading",
		Inferred: "Before Linux 6.2, verbs pins pages as if to write them whatever rights are asked for. " +
			"No library can send from such a mapping without copying.",
		Remedy: "Map it with PROT_READ|PROT_WRITE, or move to Linux 6.2 or later.",
	}
}

func memlockFinding(limit proc.Limit, hasCard bool) report.Finding {
	f := report.Finding{
		ID: "memlock", Severity: report.Warning,
		Title:    "The memlock limit is below the size of a buffer",
		Observed: []string{fmt.Sprintf("The process may lock %v in all, and lacks CAP_IPC_LOCK.", limit)},
		Inferred: "Registering more than that at a time with verbs or io_uring fails with ENOMEM. Libraries then stop, or copy in pieces.",
		Remedy:   proc.RaiseMemlock,
	}
	if !hasCard {
		f.Severity = report.Note
		f.Inferred += " There is no RDMA device to use, so it may not matter."
	}
	return f
}
