package main

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pinpool/pinpool/internal/bench/worker"
)

func TestMain(m *testing.M) {
	worker.Main()
	m.Run()
}

// compare returns the report with its spaces squeezed, and the log.
func compare(t *testing.T, o options) (report, log string, err error) {
	var out, errs strings.Builder
	o.peerBuffers, o.cpus = "anon", cmp.Or(o.cpus, 2)
	err = o.run(t.Context(), &out, &errs)
	return strings.Join(strings.Fields(out.String()), " "), errs.String(), err
}

func TestRowsHaveNamesOfTheirOwn(t *testing.T) {
	seen := map[string]bool{}
	for _, r := range allRows(nil, 2) {
		if seen[r.name] {
			t.Errorf("two rows are named %s", r.name)
		}
		seen[r.name] = true
	}
}

func TestMediansAreHeldAgainstTheBestPeer(t *testing.T) {
	dir := t.TempDir()
	o := options{from: filepath.Join(dir, "samples"), plot: filepath.Join(dir, "chart.svg"), gate: true, patterns: []string{"^small/.*plain"}}
	lines := strings.ReplaceAll(`
		{SEND, "peer": "pinpool", "mode": "plain", "latency_ns": 90, "bytes_per_second": 8e6}
		{SEND, "peer": "pinpool", "mode": "plain", "latency_ns": 900, "bytes_per_second": 8e6}
		{SEND, "peer": "pinpool", "mode": "plain", "latency_ns": 100, "bytes_per_second": 8e6}
		{SEND, "peer": "openmpi", "mode": "plain", "latency_ns": 400, "bytes_per_second": 16e6}
		{SEND, "peer": "ucx", "mode": "persistent", "latency_ns": 300, "bytes_per_second": 4e6}
		{SEND, "peer": "mpich", "mode": "persistent", "latency_ns": 200, "bytes_per_second": 4e6}
		{SEND, "peer": "openmpi-copy", "mode": "plain", "latency_ns": 1, "bytes_per_second": 1e9}
		{SEND, "peer": "openmpi", "mode": "plain", "touch": true, "latency_ns": 400, "bytes_per_second": 16e6}`,
		"SEND", `"bench": "send", "buffer": "anon", "size": 8`)
	check(t, os.WriteFile(o.from, []byte(lines), 0o600))

	report, _, err := compare(t, o)
	if !errors.Is(err, errMissed) {
		t.Errorf("with a target missed: %v", err)
	}
	for _, want := range []string{
		"small/latency/plain/8B 100 ns 200 ns mpich persistent 0.500 <= 0.75 met",
		"small/rate/plain/8B 1 M/s 2 M/s openmpi plain 0.500 >= 1.20 MISSED",
		"met: 1, missed: 1; rows not measured: 0",
	} {
		if !strings.Contains(report, want) {
			t.Errorf("no %q in %q", want, report)
		}
	}
	if svg, err := os.ReadFile(o.plot); err != nil || !strings.Contains(string(svg), "Open MPI") {
		t.Errorf("the chart lacks a peer: %v", err)
	}
	o.cpus = 16
	if report, _, _ := compare(t, o); !strings.Contains(report, "<= 0.80 met") {
		t.Errorf("with 16 CPUs: %s", report)
	}
}

func TestMeasurementsAreMadeAndSaved(t *testing.T) {
	t.Setenv("GORACE", "atexit_sleep_ms=0") // or each worker takes a second more
	o := options{repeat: 1, quick: true, bind: true, out: filepath.Join(t.TempDir(), "samples"),
		patterns: []string{"^socket/latency/8B", "^scale/six/rate", "^scale/sparse/cpu", "^alloc/64B", "^service/calls/1$"}}
	report, log, err := compare(t, o)
	check(t, err)
	// The test binary has no peer's program beside it.
	if !strings.Contains(log, "ucx_rcache") || !strings.Contains(report, "rows not measured: 1") {
		t.Errorf("report: %s\nlog: %s", report, log)
	}
	saved, err := readSamples(o.out)
	check(t, err)
	if len(saved) != 8 {
		t.Errorf("saved %v\nlog: %s", saved, log)
	}
	for j, turns := range saved {
		if f := turns[0]; f.LatencyNS+f.AllocFreeNS+f.CallsPerSecond <= 0 || j.Bench == echoBench && f.ServerThreads == 0 {
			t.Errorf("%v: %+v", j, f)
		}
	}
}

func TestOnlyChosenContestantsRun(t *testing.T) {
	o := options{repeat: 1, quick: true, only: "pinpool", patterns: []string{"^socket/latency/8B"}}
	if _, log, err := compare(t, o); err != nil || !strings.Contains(log, ": 1 measurements") {
		t.Errorf("got %v, and the log %q", err, log)
	}
	o.only = "lam"
	if _, _, err := compare(t, o); err == nil || !strings.Contains(err.Error(), `unknown contestant "lam"`) {
		t.Errorf("got %v", err)
	}
}
