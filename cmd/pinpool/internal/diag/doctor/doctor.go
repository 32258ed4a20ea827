// Package doctor tries the facilities that RDMA, GPU and shared-memory libraries
// depend on, and compares the surroundings of two processes.
package doctor

import (
	"fmt"
	"os"
	"slices"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/launcher"
	"github.com/pinpool/pinpool/numa"
)

// An Origin says where a report was made.
type Origin struct {
	Host   string `json:"host"`
	Kernel string `json:"kernel"`
	Job    *Job   `json:"job,omitempty"`
}

// A Job is this process's place under a launcher.
type Job struct {
	Launcher string `json:"launcher"`
	Rank     int    `json:"rank"`
	Size     int    `json:"size"`
}

// Here returns the origin of this process's reports.
func Here() Origin {
	o := Origin{Kernel: proc.Kernel()}
	o.Host, _ = os.Hostname()
	if j, err := launcher.Detect(); err == nil { // a stray RANK must not stop a diagnosis
		o.Job = &Job{j.Launcher, j.Rank, j.Size}
	}
	return o
}

// Label returns what starts each line under a launcher, where ranks' lines mix.
func (o Origin) Label() string {
	if o.Job == nil {
		return ""
	}
	return fmt.Sprintf("[rank %d %s] ", o.Job.Rank, o.Host)
}

// A Report describes this process's surroundings.
type Report struct {
	Origin
	Checks   []Check         `json:"checks"`
	RDMA     []Card          `json:"rdma"`
	GPU      GPUs            `json:"gpu"`
	Nodes    []Node          `json:"nodes"`
	CPUs     string          `json:"allowed_cpus"`
	Link     *LinkTrial      `json:"link,omitempty"`
	Findings report.Findings `json:"findings"`
}

// Examine tries everything. What fails is part of the report.
func Examine() (*Report, error) {
	self, err := proc.Self()
	if err != nil {
		return nil, err
	}
	r := &Report{Origin: Here(), CPUs: self.Status("Cpus_allowed_list")}
	topology, _ := numa.ReadTopology() // without it the picture has only devices
	facts := gatherGPUFacts()
	r.RDMA, r.GPU = examineCards(), facts.summary()
	r.Nodes = placeDevices(topology, r.RDMA, r.GPU.Devices)
	limits := readLimits(self)
	r.Checks, r.Findings = machine{self: self, limits: limits, hasCard: len(r.RDMA) > 0, nodes: len(topology.Nodes)}.check()
	r.Findings = slices.Concat(facts.findings(), cardFindings(r.RDMA), limits.findings(), r.Findings).WorstFirst()
	return r, nil
}

// Print writes the report for a person.
func (r *Report) Print(page *report.Page) {
	page.Heading(fmt.Sprintf("Facilities on %s, Linux %s", r.Host, r.Kernel))
	printChecks(page, r.Checks)
	page.Heading("RDMA")
	printCards(page, r.RDMA)
	page.Heading("GPUs")
	r.GPU.print(page)
	page.Heading("Topology")
	printNodes(page, r.Nodes)
	if r.CPUs != "" {
		page.Prose("This process may run on CPUs " + r.CPUs + ".")
	}
	if r.Link != nil {
		r.Link.print(page)
	}
	page.Findings(r.Findings, "Nothing is wrong here.")
}
