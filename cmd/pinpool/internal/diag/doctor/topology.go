package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/numa"
)

// A Node is a NUMA node with what is attached to it. Devices whose node is not
// known are gathered under numa.Unknown.
type Node struct {
	Node       numa.Node `json:"node"`
	CPUs       string    `json:"cpus"` // such as "0-15,32-47"
	TotalBytes int64     `json:"total_bytes"`
	FreeBytes  int64     `json:"free_bytes"`
	Devices    []string  `json:"devices"`
}

func placeDevices(topology numa.Topology, cards []Card, gpus []GPU) []Node {
	nodes := []Node{}
	for _, n := range topology.Nodes {
		nodes = append(nodes, Node{n.Node, ranges(n.CPUs), n.TotalBytes, n.FreeBytes, []string{}})
	}
	attach := func(node numa.Node, name string) {
		if len(topology.Nodes) == 1 {
			node = topology.Nodes[0].Node
		}
		i := slices.IndexFunc(nodes, func(n Node) bool { return n.Node == node })
		if i < 0 {
			i, nodes = len(nodes), append(nodes, Node{Node: node})
		}
		nodes[i].Devices = append(nodes[i].Devices, name)
	}
	for _, card := range cards {
		attach(card.Node, "RDMA "+card.Name)
	}
	for _, g := range gpus {
		attach(g.Node, fmt.Sprintf("GPU %d (%s)", g.Index, g.Name))
	}
	return nodes
}

// ranges writes ascending numbers as in "0-3,8".
func ranges(numbers []int) (text string) {
	for i, n := range numbers {
		switch {
		case i == 0 || numbers[i-1] != n-1:
			text += fmt.Sprint(",", n)
		case i == len(numbers)-1 || numbers[i+1] != n+1:
			text += fmt.Sprint("-", n)
		}
	}
	return strings.TrimPrefix(text, ",")
}

func printNodes(page *report.Page, nodes []Node) {
	for _, n := range nodes {
		memory := fmt.Sprintf("memory %s, %s free", report.Bytes(uint64(n.TotalBytes)), report.Bytes(uint64(n.FreeBytes)))
		branches := slices.Concat(report.If(n.CPUs != "", "CPUs "+n.CPUs), report.If(n.TotalBytes > 0, memory), n.Devices)
		page.Line("node " + n.Node.String())
		for i, branch := range branches {
			joint := "├─ "
			if i == len(branches)-1 {
				joint = "└─ "
			}
			page.Line(joint + branch)
		}
	}
}
