package doctor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/Mellanox/rdmamap"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/internal/bench"
)

// LinkTrial is what happened between this host and another. It has no secret in it.
type LinkTrial struct {
	Build    string             `json:"build"`
	Drivers  []string           `json:"drivers"`
	Listened bool               `json:"listened"` // the other end has the results
	Results  []bench.SendResult `json:"results"`
	Error    string             `json:"error,omitempty"`
}

// linkCases has the GPU last, since the other host may have none.
func (r *Report) linkCases() []bench.Case {
	host, plain := []bench.Kind{bench.Anon, bench.Heap, bench.Pool, bench.Shm, bench.ShmRO}, []bench.Mode{bench.Plain}
	cases := bench.Cases(host, plain, []bench.Size{8, 12 << 10}, false)
	for _, way := range []bench.Way{bench.List, bench.Read, bench.Write} {
		cases = append(cases, bench.Case{Buffer: bench.Pool, Mode: bench.Plain, Size: 16 << 10, Blocks: bench.Blocks{Way: way, Count: 16}})
	}
	if len(r.GPU.Devices) > 0 {
		cases = append(cases, bench.Case{Buffer: bench.CUDA, Mode: bench.Plain, Size: 12 << 10})
	}
	return cases
}

// TryLink sends each kind of buffer to a host that listens, and compares every byte. With
// a function to tell its address to, it is that host. It adds what it finds to the report.
func (r *Report) TryLink(ctx context.Context, link bench.Link, listening func(addr string) error) {
	t := &LinkTrial{Build: build(), Drivers: drivers(r.RDMA), Listened: listening != nil, Results: []bench.SendResult{}}
	var err error
	if t.Listened {
		err = bench.Serve(ctx, link, listening)
	} else {
		plan := bench.Plan{Cases: r.linkCases(), Verify: true, MaxTime: 20 * time.Millisecond}
		err = bench.Connect(ctx, link, plan, func(result bench.SendResult) error {
			t.Results = append(t.Results, result)
			return nil
		})
	}
	r.Link, t.Error, r.RDMA = t, report.ErrorText(err), examineCards() // with the errors that the trial has caused
	r.Findings = slices.Concat(t.findings(), r.Findings).WorstFirst()
}

func (t *LinkTrial) findings() (found report.Findings) {
	if t.Error != "" {
		found = append(found, report.Finding{
			ID: "link-failed", Severity: report.Problem, Title: "The trial between two hosts has failed", Observed: []string{t.Error},
			Inferred: "Programs that use verbs between these hosts will fail in the same way.",
			Remedy:   "Follow the advice in the error. If that does not help, put the reports of both hosts into a bug report.",
		})
	}
	var copied []string
	for _, r := range t.Results {
		if r.Fallback != "" && r.Way != bench.Write { // which the owner serves by default
			copied = append(copied, fmt.Sprintf("%v: %s", r.Case, r.Fallback))
		}
	}
	if copied != nil {
		found = append(found, report.Finding{
			ID: "link-fallback", Severity: report.Warning, Title: "Some kinds of buffer are copied", Observed: copied,
			Inferred: "They arrive whole, but more slowly than the card could move them.", Remedy: "Follow the advice above, or use pool buffers.",
		})
	}
	return found
}

func build() string {
	version := "unknown"
	if info, ok := debug.ReadBuildInfo(); ok {
		version = info.Main.Version
	}
	return fmt.Sprintf("pinpool %s, %s, %s", version, runtime.Version(), runtime.GOARCH)
}

func drivers(cards []Card) []string {
	lines := []string{}
	for _, c := range cards {
		dir := filepath.Join(rdmamap.RdmaClassDir, c.Name)
		driver, _ := os.Readlink(dir + "/device/driver") // a software device has neither
		firmware, _ := os.ReadFile(dir + "/fw_ver")
		lines = append(lines, fmt.Sprintf("%s: driver %s, firmware %s", c.Name,
			filepath.Base(cmp.Or(driver, "none")), cmp.Or(strings.TrimSpace(string(firmware)), "none")))
	}
	return lines
}

func (t *LinkTrial) print(page *report.Page) {
	page.Heading("Between two hosts")
	page.Line(t.Build)
	for _, line := range t.Drivers {
		page.Line(line)
	}
	var rows [][]string
	for _, r := range t.Results {
		rows = append(rows, []string{"ok", r.String(), r.Path, bench.FormatTime(r.LatencyNS + r.RoundNS)})
	}
	switch page.Table(nil, rows); {
	case t.Error != "":
	case t.Listened:
		page.Prose("Every byte has arrived. The other host's report has the paths.")
	default:
		page.Prose("Every byte has arrived.")
	}
}
