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
func ranges(numbers []int) string {
	var parts []string
	for len(numbers) > 0 {
		last := 0
		for last+1 < len(numbers) && numbers[last+1] == numbers[last]+1 {
			last++
		}
		part := fmt.Sprint(numbers[0])
		if last > 0 {
			part += fmt.Sprint("-", numbers[last])
		}
		parts, numbers = append(parts, part), numbers[last+1:]
	}
	return strings.Join(parts, ",")
}

func printNodes(page *report.Page, nodes []Node) {
	for _, n := range nodes {
		var branches []string
		if n.CPUs != "" {
			branches = append(branches, "CPUs "+n.CPUs)
		}
		if n.TotalBytes > 0 {
			branches = append(branches, fmt.Sprintf("memory %s, %s free", report.Bytes(uint64(n.TotalBytes)), report.Bytes(uint64(n.FreeBytes))))
		}
		branches = append(branches, n.Devices...)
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
