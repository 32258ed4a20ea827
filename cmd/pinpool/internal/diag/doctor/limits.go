package doctor

import (
	"fmt"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/internal/cgroup"
)

// cgroupLimits are those that a process's cgroups and their ancestors set.
type cgroupLimits struct{ memory, hugePages cgroup.Limits }

func readLimits(p *proc.Process) (l cgroupLimits) {
	l.memory, _ = cgroup.Read(p.Path("."), cgroup.Memory) // a cgroup that is being removed limits nothing
	l.hugePages, _ = cgroup.Read(p.Path("."), cgroup.HugeTLB)
	return l
}

// What a pool with the zero Config grows to, and the huge page that a pool uses.
const defaultPoolBytes, hugePageBytes = 1 << 30, 2 << 20

func fits(limits cgroup.Limits, bytes int64) bool {
	l, limited := limits.Tightest()
	return !limited || l.Room() >= bytes
}

func lowest(limits cgroup.Limits) string {
	if l, limited := limits.Lowest(); limited {
		return report.Bytes(uint64(l.Max))
	}
	return "none"
}

const raiseHugeTLB = "If you want huge pages, raise the cgroup's limit: hugepages-2Mi among a pod's resources, or the setting itself."

func (l cgroupLimits) findings() report.Findings {
	observe := func(limits cgroup.Limits) (sentences []string) {
		for _, l := range limits {
			sentences = append(sentences, fmt.Sprintf("%s of the cgroup %s is %s, of which %s is in use.",
				l.Setting, l.Cgroup, report.Bytes(uint64(l.Max)), report.Bytes(uint64(l.Used))))
		}
		return sentences
	}
	return report.Findings{{
		ID: "cgroup-memory", Severity: warningIf(!fits(l.memory, defaultPoolBytes)), Title: "A cgroup limits memory", Observed: observe(l.memory),
		Inferred: "Pools and pinned pages count against it. A pinpool pool stays under it by default, and Alloc fails with ErrExhausted " +
			"when a chunk would not fit. A process that takes more in another way is killed or throttled.",
		Remedy: "If the job needs more, raise it: `--memory` for Docker, `--mem` for Slurm, a pod's limits, or MemoryMax= in a systemd unit.",
	}, {
		ID: "cgroup-hugetlb", Severity: report.Note, Title: "A cgroup limits huge pages", Observed: observe(l.hugePages),
		Inferred: "Past it, a pinpool pool that asks for huge pages gets ordinary ones and says so, however many the machine has reserved. " +
			"Other programs can die of SIGBUS.",
		Remedy: raiseHugeTLB,
	}}.Observed()
}
