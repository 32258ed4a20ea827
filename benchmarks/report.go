package main

import (
	"fmt"
	"io"
	"math"
	"strings"
	"text/tabwriter"

	"github.com/pinpool/pinpool/internal/bench"
	"github.com/pinpool/pinpool/internal/bench/chart"
)

type outcome string

const (
	met        outcome = "met"
	missed     outcome = "MISSED"
	unmeasured outcome = "not measured"
	reported   outcome = "" // The row has no target.
)

// report prints the rows that have a figure, and returns whether every target of rows was measured and met.
func report(w io.Writer, rows []row, all samples) bool {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "ROW\tPINPOOL\tAGAINST\t\tRATIO\tTARGET\t")
	count := map[outcome]int{}
	for _, r := range rows {
		cells, result := r.judge(all)
		count[result]++
		if cells != nil {
			fmt.Fprintf(table, "%s\t%s\t%s\n", r.name, strings.Join(cells, "\t"), result)
		}
	}
	table.Flush()
	fmt.Fprintf(w, "\ntargets met: %d, missed: %d; rows not measured: %d\n", count[met], count[missed], count[unmeasured])
	return count[missed]+count[unmeasured] == 0
}

// judge returns our figure, the one against it and whose that is, their ratio and the target.
func (r row) judge(all samples) (cells []string, result outcome) {
	value, ok := all.median(r.ours, r.metric)
	if !ok {
		return nil, unmeasured
	}
	cells = []string{r.metric.format(value), "", "", "", ""}
	formatTarget := r.metric.format
	if len(r.against) > 0 {
		winner, best, ok := all.best(r.against, r.metric)
		if !ok {
			return cells, unmeasured
		}
		value, formatTarget = value/best, formatAs("%.2f")
		cells[1], cells[2], cells[3] = r.metric.format(best), winner.label(), fmt.Sprintf("%.3f", value)
	}
	if math.IsNaN(r.target) {
		return cells, reported
	}
	cells[4] = "<= " + formatTarget(r.target)
	if r.metric.moreIsBetter {
		cells[4] = ">= " + formatTarget(r.target)
	}
	if r.metric.atLeastAsGood(value, r.target) {
		return cells, met
	}
	return cells, missed
}

// label says briefly what j is, as the other side of a row.
func (j job) label() string {
	switch {
	case j.Peer != pinpool:
		return strings.TrimSpace(fmt.Sprintf("%s %s%s", j.Peer, j.Mode, j.Way))
	case j.Bench == blocksBench:
		return fmt.Sprintf("%s of %d", j.Way, j.Count)
	case j.Bench == windowsBench:
		return fmt.Sprintf("%d windows", j.Count)
	case j.Bench == queueBench:
		return fmt.Sprintf("%d connections", j.Conns)
	case j.Bench == sendBench:
		return fmt.Sprintf("%s %s %v", j.Buffer, j.Mode, j.Size)
	case j.Bench == cacheBench:
		return fmt.Sprintf("%d regions", j.Regions)
	case j.Bench == crowdBench:
		return fmt.Sprintf("%d %s", j.Count, j.Crowd)
	case j.Bench == matchBench:
		return fmt.Sprintf("%d posted", j.Posted)
	}
	return fmt.Sprintf("%d thread", j.Threads)
}

// drawChart draws messages that are written and read: our plain sends and, for each MPI, the better of its plain
// and persistent ones.
func drawChart(path string, all samples) error {
	peers := table{peerBuffers: peerKinds}
	var c chart.Chart
	for _, size := range chartSizes {
		anon := send(bench.Anon, size).touched()
		for _, line := range []struct {
			label string
			jobs  []job
		}{
			{"pinpool, pool buffer", []job{send(bench.Pool, size).touched()}},
			{"pinpool, read-only shared memory", []job{send(bench.ShmRO, size).touched()}},
			{"pinpool, private memory", []job{anon}},
			{"Open MPI", peers.mpi(openMPI, anon)},
			{"UCX", peers.mpi(ucx, anon)},
			{"MPICH", peers.mpi(mpich, anon)},
			{"Unix socket", []job{anon.by(sockets)}},
		} {
			r := bench.SendResult{Case: bench.Case{Size: size}}
			_, r.LatencyNS, _ = all.best(line.jobs, latency)
			_, r.BytesPerSecond, _ = all.best(line.jobs, bandwidth)
			c.Add(line.label, line.jobs[0].Peer != pinpool, r)
		}
	}
	return c.Save(path)
}
