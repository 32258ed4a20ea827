package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/trial"
	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/numa"
)

// A Card is an RDMA device.
type Card struct {
	Name  string       `json:"name"`
	Node  numa.Node    `json:"node"`
	Files []DeviceFile `json:"files"`
	Ports []Port       `json:"ports"`
	Error string       `json:"error,omitempty"` // from opening it and registering a page

	err error
}

// A Port is one port of a card.
type Port struct {
	Number    int               `json:"number"`
	State     string            `json:"state"`
	LinkLayer string            `json:"link_layer"`
	Rate      string            `json:"rate"`
	GIDs      []GID             `json:"gids"`
	Errors    map[string]uint64 `json:"errors"` // the error counters that are not zero

	active bool
}

// A GID is an address of a port.
type GID struct {
	Index    int    `json:"index"`
	Address  string `json:"address"`
	RoCEv2   bool   `json:"roce_v2"`
	Routable bool   `json:"routable"`
	Netdev   string `json:"netdev,omitempty"`
}

func examineCards() []Card {
	cards := []Card{}
	for _, info := range rdma.List() {
		err := trial.Page(func() (*trial.Registrar, error) { return trial.Verbs(info.Name) }, access.ReadWrite)
		card := Card{Name: info.Name, Node: info.Node, Files: verbsFiles(info), Ports: []Port{}, Error: report.ErrorText(err), err: err}
		for _, port := range info.Ports {
			card.Ports = append(card.Ports, examinePort(port))
		}
		cards = append(cards, card)
	}
	return cards
}

// untried reports whether only the build, which lacks cgo, kept the card from being opened.
func (c Card) untried() bool { return errors.Is(c.err, rdma.ErrNoLibrary) && !ibv.Supported }

func verbsFiles(info rdma.Info) []DeviceFile {
	var files []DeviceFile
	for _, path := range info.CharDevices {
		if trial.IsVerbsFile(path) {
			files = append(files, tryDeviceFile(path))
		}
	}
	if len(files) == 0 {
		return []DeviceFile{{Path: "/dev/infiniband/uverbs*", State: Missing}}
	}
	return files
}

// errorCounter matches the names that drivers give to counts of things gone wrong.
var errorCounter = regexp.MustCompile(`err|discard|drop|link_downed|out_of_buffer|out_of_seq|retry_exceeded|timeout|rnr|duplicate`)

func examinePort(p rdma.Port) Port {
	port := Port{p.Number, p.State, p.LinkLayer, p.Rate, []GID{}, map[string]uint64{}, p.Active}
	for g := range p.GIDs() {
		port.GIDs = append(port.GIDs, GID{g.Index, g.Addr.String(), g.RoCEv2, g.Routable(), g.Netdev})
	}
	counters, _ := p.Counters() // not every driver has them
	for name, count := range counters {
		if count > 0 && errorCounter.MatchString(name) {
			port.Errors[name] = count
		}
	}
	return port
}

func (p Port) errorCounts() string {
	var counts []string
	for _, name := range slices.Sorted(maps.Keys(p.Errors)) {
		counts = append(counts, fmt.Sprint(name, " ", p.Errors[name]))
	}
	return strings.Join(counts, ", ")
}

func cardFindings(cards []Card) report.Findings {
	var (
		files                                       []DeviceFile
		failed, untried, down, unroutable, counting []string
		anyActive, anyUsable                        bool
	)
	for _, card := range cards {
		files = append(files, card.Files...)
		switch {
		case card.err == nil:
			anyUsable = true
		case card.Files[0].State != Usable, errors.Is(card.err, rdma.ErrPortDown): // each has its own finding
		case card.untried():
			anyUsable, untried = true, append(untried, card.Name+" was not opened.")
		default:
			failed = append(failed, fmt.Sprintf("%s: %v.", card.Name, card.err))
		}
		for _, p := range card.Ports {
			name := fmt.Sprintf("%s port %d", card.Name, p.Number)
			anyActive = anyActive || p.active
			if !p.active {
				down = append(down, name+" is "+p.State+".")
			} else if p.LinkLayer == "Ethernet" && !slices.ContainsFunc(p.GIDs, func(g GID) bool { return g.Routable }) {
				unroutable = append(unroutable, name+" has no RoCE v2 GID that is not link-local.")
			}
			if len(p.Errors) > 0 {
				counting = append(counting, name+": "+p.errorCounts()+".")
			}
		}
	}
	const fallback = "Libraries skip a device that they cannot open, and often fall back to TCP without a word."
	findings := deviceKind{
		idPrefix: "rdma", missingID: "rdma-no-device-files", what: "an RDMA device", inferred: fallback, ifMissing: " Load the module ib_uverbs.",
	}.findings(files, problemUnless(anyUsable))
	return append(findings, report.Findings{
		{ID: "rdma-unusable", Severity: problemUnless(anyUsable), Title: "An RDMA device cannot be used",
			Observed: append(failed, observeFiles(files, NoDriver)...), Inferred: fallback,
			Remedy: "Do as the error says. `ibv_devinfo` shows whether libibverbs and the card's provider are installed."},
		{ID: "rdma-no-cgo", Severity: report.Note, Title: "This build cannot try the RDMA devices",
			Observed: untried, Inferred: "Only the device files and the ports were checked.", Remedy: "Build pinpool with CGO_ENABLED=1."},
		{ID: "rdma-port-down", Severity: problemUnless(anyActive), Title: "An RDMA port is not active",
			Observed: down, Inferred: "It carries no traffic.",
			Remedy: "Check the cable and bring the interface up. An InfiniBand port in INIT is waiting for a subnet manager."},
		{ID: "rdma-no-routable-gid", Severity: report.Warning, Title: "A RoCE port has no routable address",
			Observed: unroutable, Inferred: "Peers beyond its own link cannot reach it.",
			Remedy: "Give its network interface an IP address, in this process's network namespace."},
		{ID: "rdma-errors", Severity: report.Note, Title: "An RDMA port has counted errors",
			Observed: counting, Inferred: "The counts date from when the driver was loaded. They matter if they grow.",
			Remedy: "Run this again after a job. Growing symbol or link errors point to a cable; sequence errors and timeouts to lost packets."},
	}.Observed()...)
}

func printCards(page *report.Page, cards []Card) {
	if len(cards) == 0 {
		page.Prose("None: /sys/class/infiniband lists no device.")
	}
	for _, card := range cards {
		state := "a page was registered"
		if card.untried() {
			state = "not tried"
		} else if card.err != nil {
			state = "unusable"
		}
		page.Line(fmt.Sprintf("%s: %s (%s: %s)", card.Name, state, card.Files[0].Path, card.Files[0].State))
		for _, p := range card.Ports {
			page.Line(fmt.Sprintf("  port %d: %s, %s, %s; errors: %s", p.Number, p.State, p.LinkLayer, p.Rate, cmp.Or(p.errorCounts(), "none")))
			for _, g := range p.GIDs {
				page.Line(fmt.Sprintf("    GID %d: %s%s", g.Index, g.Address, g.remarks()))
			}
		}
	}
}

func (g GID) remarks() string {
	switch {
	case g.Netdev == "":
		return ""
	case g.Routable:
		return " on " + g.Netdev + ", RoCE v2"
	case g.RoCEv2:
		return " on " + g.Netdev + ", RoCE v2, link-local"
	}
	return " on " + g.Netdev + ", RoCE v1"
}
