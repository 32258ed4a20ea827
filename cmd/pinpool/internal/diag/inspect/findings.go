package inspect

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/smaps"
	"github.com/pinpool/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/mpool/rdma"
)

// about completes f with the buffers that pass a test, the largest first. It
// returns nothing if none does.
func about(buffers []*Mapping, f report.Finding, test func(*Mapping) bool, observe func(*Mapping) string) report.Findings {
	var hits []*Mapping
	for _, m := range buffers {
		if test(m) {
			m.flagged = true
			hits = append(hits, m)
		}
	}
	if len(hits) == 0 {
		return nil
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
	f.Observed = append(observed, f.Observed...)
	return report.Findings{f}
}

func obstacleOf(m *smaps.Mapping) access.Reason {
	if refusal, ok := errors.AsType[*access.RefusalError](m.Explain(access.ReadWrite)); ok {
		return refusal.Reason
	}
	return 0
}

func has(r access.Reason) func(*Mapping) bool {
	return func(m *Mapping) bool { return m.obstacle == r }
}

func inMemory(m *Mapping) bool {
	backing := m.source.Backing()
	return backing == access.SharedMemory || backing == access.SystemV
}

func readOnlyShared(m *Mapping) bool { return m.Shared && m.obstacle == access.ReasonNotWritable }

const readOnlyID = "read-only"

// protectionFindings returns what follows from the mappings alone.
func protectionFindings(buffers []*Mapping) report.Findings {
	return slices.Concat(
		about(buffers, readOnlyFinding(true),
			func(m *Mapping) bool { return inMemory(m) && m.obstacle == access.ReasonNotWritable }, observeReadOnly),

		about(buffers, readOnlyFinding(false),
			func(m *Mapping) bool { return !inMemory(m) && m.obstacle == access.ReasonNotWritable }, observeReadOnly),

		about(buffers, diskFileFinding(), has(access.ReasonFileWriteback), func(m *Mapping) string {
			if m.Filesystem == "" {
				return "is shared and writable, and its path suggests a disk file"
			}
			return "is a shared, writable mapping of a file on " + m.Filesystem
		}),

		about(buffers, reasonFinding("no-access", report.Problem, "An unreadable mapping cannot be registered at all", access.ReasonNotReadable),
			has(access.ReasonNotReadable), func(m *Mapping) string { return "has the protection " + m.Protection }),

		about(buffers, reasonFinding("device-memory", report.Warning, "This is not ordinary memory", access.ReasonNotPinnable),
			has(access.ReasonNotPinnable), func(m *Mapping) string { return "is " + m.Backing + " memory" }),
	)
}

// readOnlyFinding is graver for shared memory, which exists to be passed around,
// than for other mappings, most of which are never sent.
func readOnlyFinding(sharedMemory bool) report.Finding {
	const otherwise = " Or send it with a library that asks only for read access, as pinpool does."
	f := report.Finding{
		ID: readOnlyID, Severity: report.Problem,
		Title: "Read-only shared memory cannot be registered for writing",
		Inferred: "Many MPI and RDMA libraries ask for write access to every buffer, even to send it. On such a mapping they fail, " +
			"or copy through a bounce buffer, which can halve the speed. Memory from malloc is writable and is not affected.",
		Remedy: "Open it O_RDWR and map it with PROT_READ|PROT_WRITE, even if it is only read." + otherwise,
	}
	if !sharedMemory {
		f.Severity, f.Title = report.Warning, "A read-only mapping cannot be registered for writing"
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

// oldKernelFinding has yet to be told what was observed.
func oldKernelFinding() report.Finding {
	return report.Finding{
		ID: "kernel-refuses-read-only", Severity: report.Problem,
		Title: "This kernel refuses read-only shared mappings even for reading",
		Inferred: "Before Linux 6.2, verbs pins pages as if to write them whatever rights are asked for. " +
			"No library can send from such a mapping without copying.",
		Remedy: "Map it with PROT_READ|PROT_WRITE, or move to Linux 6.2 or later.",
	}
}

func memlockFinding(limit proc.Limit) report.Finding {
	f := report.Finding{
		ID: "memlock", Severity: report.Warning,
		Title:    "The memlock limit is below the size of a buffer",
		Observed: []string{fmt.Sprintf("The process may lock %v in all, and lacks CAP_IPC_LOCK.", limit)},
		Inferred: "Registering more than that at a time with verbs or io_uring fails with ENOMEM. Libraries then stop, or copy in pieces.",
		Remedy:   proc.RaiseMemlock,
	}
	if len(rdma.List()) == 0 {
		f.Severity = report.Note
		f.Inferred += " This machine has no RDMA device, so it may not matter."
	}
	return f
}
