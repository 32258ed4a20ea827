package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/pinpool/pinpool/internal/bench"
)

const buffersUsage = "send buffers: anon, heap, pool, shm, shm-ro, cuda"

// pairFlags are those of the benchmarks that run a plan between two processes.
type pairFlags struct {
	benchFlags
	push, verify, bind bool
	maxTime            time.Duration
	transport, connect string
}

func (f *pairFlags) register(cmd *cobra.Command, maxTime time.Duration) {
	f.benchFlags.register(cmd)
	set := cmd.Flags()
	set.BoolVar(&f.push, "push", false, "let the sender write into receive buffers (shm.Config.AllowPush)")
	set.BoolVar(&f.verify, "verify", false, "add untimed rounds in which every message differs and is compared")
	set.BoolVar(&f.bind, "bind", false, "bind each process to a core, as mpirun does")
	set.DurationVar(&f.maxTime, "max-time", maxTime, "cut the rounds of each case to fit in about this time; 0 for no limit")
}

func (f *pairFlags) link() bench.Link {
	return bench.Link{Transport: bench.Transport(f.transport), Push: f.push}
}

func (f *pairFlags) plan(cases []bench.Case) bench.Plan {
	return bench.Plan{Cases: cases, Verify: f.verify, Quick: f.quick, MaxTime: f.maxTime}
}

// measure runs plan, and prints each result as it comes.
func (f *pairFlags) measure(
	cmd *cobra.Command, link bench.Link, plan bench.Plan, out *resultPrinter, cells func(bench.SendResult) []any,
) (results []bench.SendResult, err error) {
	report := func(r bench.SendResult) error {
		results = append(results, r)
		err := out.print(r, cells(r)...)
		if n := len(results); n < len(plan.Cases) {
			out.showProgress(n, len(plan.Cases), plan.Cases[n])
		}
		return err
	}
	cpus, err := bench.CPUs(f.bind)
	if err != nil {
		return nil, err
	}
	if out.showProgress(0, len(plan.Cases), plan.Cases[0]); f.connect != "" {
		err = bench.Connect(cmd.Context(), link, plan, report)
	} else {
		err = bench.Local(cmd.Context(), link, plan, cpus, report)
	}
	if out.clearProgress(); !f.json {
		printFallbacks(cmd, results)
	}
	return results, err
}

func pathCell(r bench.SendResult) string {
	path := r.Path
	if r.Pushed {
		path += "+push"
	}
	if r.Borrowed {
		path += ", in place"
	}
	if r.Fallback != "" {
		path += " *"
	}
	return path
}

func printFallbacks(cmd *cobra.Command, results []bench.SendResult) {
	var printed []string
	for _, r := range results {
		note := fmt.Sprintf("* %s: %s", r.Buffer, r.Fallback)
		if r.Fallback != "" && !slices.Contains(printed, note) {
			printed = append(printed, note)
			fmt.Fprintln(cmd.OutOrStdout(), note)
		}
	}
}
