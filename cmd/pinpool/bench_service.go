package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/pinpool/pinpool/internal/bench"
)

type serviceFlags struct {
	benchFlags
	clients           []int
	sizes, transports []string
	time              time.Duration
}

func newServiceCommand() *cobra.Command {
	var f serviceFlags
	cmd := &cobra.Command{
		Use:   "service",
		Short: "Measure an ordinary Go service, over shared memory and Unix sockets",
		Long: `Runs a server and its clients in two processes, with no tuning. Each client has a
connection, a goroutine that reads replies and hands them over through a channel,
and one that makes calls, one after another. The server has a reader for each
connection, and answers each request from a new goroutine. Every reply is checked.

The program is the same over both transports; a socket has a length before each
message, and a buffered reader. MEDIAN and P99 are times of a whole call.`,
		Example: "  pinpool bench service --clients 1,16,200\n  pinpool bench service --clients 8 --size 64KiB --transport shm --json",
		Args:    cobra.NoArgs,
		RunE:    func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	f.register(cmd)
	set := cmd.Flags()
	set.IntSliceVar(&f.clients, "clients", []int{1, 16, 200}, "numbers of clients")
	set.StringSliceVar(&f.sizes, "size", []string{"128"}, "of a request and of its reply: "+sizesUsage)
	set.StringSliceVar(&f.transports, "transport", []string{"unix", "shm"}, "transports: unix, shm")
	set.DurationVar(&f.time, "time", 500*time.Millisecond, "how long each case is measured")
	return cmd
}

func (f *serviceFlags) run(cmd *cobra.Command) error {
	sizes, err := bench.ParseSizes(f.sizes)
	if err != nil {
		return exitError{exitUsage, err}
	}
	var cases []bench.ServiceCase
	for _, size := range sizes {
		for _, clients := range f.clients {
			for _, transport := range convert[bench.Transport](f.transports) {
				cases = append(cases, bench.ServiceCase{Transport: transport, Clients: clients, Size: size, Time: f.time})
			}
		}
	}
	out := newResultPrinter(cmd, f.json, "%-9s %8v %8v %10v %10s %10s  %s",
		"TRANSPORT", "CLIENTS", "SIZE", "CALLS/S", "MEDIAN", "P99", "AGAINST UNIX")
	results := map[bench.ServiceCase]bench.ServiceResult{}
	return runCases(cmd.Context(), out, cases, f.quick, func(r bench.ServiceResult) error {
		results[r.ServiceCase] = r
		baseline, ratios := r.ServiceCase, ""
		baseline.Transport = bench.UnixSocket
		if unix, ok := results[baseline]; ok && r.Transport != bench.UnixSocket {
			ratios = fmt.Sprintf("calls x%.2f, p99 x%.2f", r.CallsPerSecond/unix.CallsPerSecond, r.P99NS/unix.P99NS)
		}
		return out.print(r, r.Transport, r.Clients, r.Size, int(r.CallsPerSecond),
			bench.FormatTime(r.MedianNS), bench.FormatTime(r.P99NS), ratios)
	})
}
