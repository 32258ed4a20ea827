package inspect

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/numa"
	"github.com/pinpool/pinpool/numa/gpu"
)

// A destination is one kind of device. Pages are near it if they share a node
// with any device of the kind.
type destination struct {
	kind   string
	nodes  []numa.Node
	places []string // such as "mlx5_0 is on node 1"
}

func (d *destination) add(name string, node numa.Node) {
	d.nodes = append(d.nodes, node)
	d.places = append(d.places, fmt.Sprintf("%s is on node %v", name, node))
}

func destinations(topology numa.Topology, cards []rdma.Info, near numa.Placement) []destination {
	if node, ok := near.Node(); ok {
		given := destination{kind: "device"}
		given.add("The device, according to --near,", node)
		return []destination{given}
	}
	if len(topology.Nodes) < 2 {
		return nil
	}
	network, gpus := destination{kind: "network card"}, destination{kind: "GPU"}
	for _, card := range cards {
		network.add(card.Name, card.Node)
	}
	inventory, _ := gpu.Read() // doctor explains a failure
	for _, g := range inventory.GPUs {
		gpus.add(fmt.Sprint("GPU ", g.Index), g.Node)
	}
	return []destination{network, gpus}
}

// farPages counts the resident pages of m that are on none of d's nodes.
func (d *destination) farPages(m *Mapping) (far, all int64) {
	for node, pages := range m.PagesByNode {
		all += pages
		if !slices.Contains(d.nodes, node) {
			far += pages
		}
	}
	return far, all
}

func distanceFindings(buffers []*Mapping, destinations []destination) report.Findings {
	var findings report.Findings
	for _, d := range destinations {
		if len(d.nodes) == 0 || slices.Contains(d.nodes, numa.Unknown) {
			continue
		}
		findings = append(findings, about(buffers, report.Finding{
			ID: "far-pages", Severity: report.Warning,
			Title:    "Pages are far from the " + d.kind,
			Observed: []string{strings.Join(d.places, ", ") + "."},
			Inferred: "Transfers of these pages cross the link between nodes, which adds latency and can limit bandwidth.",
			Remedy: fmt.Sprintf("Start the process that first touches them with `numactl --cpunodebind=%[1]v --membind=%[1]v`, "+
				"or bind the buffer to node %[1]v before use.", d.nodes[0]),
		}, func(m *Mapping) bool {
			far, all := d.farPages(m)
			return far > all/10 // a few stray pages cost nothing
		}, func(m *Mapping) string {
			far, all := d.farPages(m)
			return fmt.Sprintf("has %d of its %d resident pages on another node", far, all)
		}))
	}
	return findings.Observed()
}
