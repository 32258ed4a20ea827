package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/pinpool/pinpool/internal/bench"
)

func newBenchCommand() *cobra.Command {
	flags := sendFlags{
		pairFlags: pairFlags{transport: string(bench.SharedMemory)},
		buffers:   []string{"anon", "pool", "shm", "shm-ro"},
		modes:     []string{"plain"},
		sizes:     []string{"8", "4KiB", "64KiB", "1MiB", "16MiB"},
	}
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure sends between two processes, by kind of memory",
		Long: `Starts two processes and measures latency and bandwidth from private memory (anon),
a pool buffer (pool), a read-write mapping of a file in /dev/shm (shm) and a
PROT_READ mapping of one opened O_RDONLY (shm-ro). It checks the received bytes,
and says whether read-only shared memory is slower to send, and why.

The sender writes, and the receiver reads, every message, as programs do. With
--touch=false the buffers are left alone, and can stay in the processor's caches.

Latency is half a round trip. Bandwidth has up to 64 messages in flight.
PATH is the one that most messages took; a * marks a fallback.
NODE is the NUMA node of the send buffer, then that of the receive buffer.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			results, err := flags.run(cmd)
			if lines := bench.Verdict(results); err == nil && !flags.json && len(lines) > 0 {
				for _, line := range append([]string{""}, lines...) {
					fmt.Fprintln(cmd.OutOrStdout(), line)
				}
			}
			return err
		},
	}
	cmd.AddCommand(newSendCommand(flags), newBlocksCommand(), newServiceCommand(), newCacheCommand(), newPoolCommand())
	flags.touch = true // bench send has its own copy, and does not touch by default.
	flags.register(cmd, time.Second)
	return cmd
}

func newCacheCommand() *cobra.Command {
	var (
		common           benchFlags
		memories         []string
		regions, threads []int
	)
	cmd := &cobra.Command{
		Use:   "cache",
		Short: "Measure hits in the registration cache",
		Long: `Fills a cache with regions of 16 KiB, whose registration costs nothing, and looks up
4 KiB of one drawn at random. HIT is what one thread needs to acquire and release
while all threads run. MISS, INVALIDATE and ENTRY (its bookkeeping) are means over
the regions, so they need many to be steady.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var cases []bench.CacheCase
			for _, memory := range convert[bench.Memory](memories) {
				for _, r := range regions {
					for _, t := range threads {
						cases = append(cases, bench.CacheCase{Memory: memory, Regions: r, Threads: t})
					}
				}
			}
			out := newResultPrinter(cmd, common.json, "%-9s %9v %8v %10s %10s %11s %8s",
				"MEMORY", "REGIONS", "THREADS", "HIT", "MISS", "INVALIDATE", "ENTRY")
			return runCases(cmd.Context(), out, cases, common.quick, func(r bench.CacheResult) error {
				return out.print(r, r.Memory, r.Regions, r.Threads, bench.FormatTime(r.HitNS), bench.FormatTime(r.MissNS),
					bench.FormatTime(r.InvalidateNS), fmt.Sprintf("%.0f B", r.EntryBytes))
			})
		},
	}
	common.register(cmd)
	cmd.Flags().StringSliceVar(&memories, "memory", []string{"declared"}, "kinds of memory: declared, heap, watched, shared")
	cmd.Flags().IntSliceVar(&regions, "regions", []int{1, 1000, 100_000}, "numbers of regions")
	cmd.Flags().IntSliceVar(&threads, "threads", []int{1}, "numbers of threads")
	return cmd
}

func newPoolCommand() *cobra.Command {
	var (
		common         benchFlags
		buffers, sizes []string
		threads        []int
	)
	cmd := &cobra.Command{
		Use:   "pool",
		Short: "Measure allocation from a pool",
		Long:  "Measures what one thread needs to allocate and free a buffer while all threads do so.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			parsed, err := bench.ParseSizes(sizes)
			if err != nil {
				return exitError{exitUsage, err}
			}
			var cases []bench.PoolCase
			for _, kind := range convert[bench.Kind](buffers) {
				for _, size := range parsed {
					for _, t := range threads {
						cases = append(cases, bench.PoolCase{Buffer: kind, Size: size, Threads: t})
					}
				}
			}
			out := newResultPrinter(cmd, common.json, "%-7s %8v %8v %11s %10v", "BUFFER", "SIZE", "THREADS", "ALLOC+FREE", "GO ALLOCS")
			return runCases(cmd.Context(), out, cases, common.quick, func(r bench.PoolResult) error {
				return out.print(r, r.Buffer, r.Size, r.Threads, bench.FormatTime(r.AllocFreeNS), r.GoAllocs)
			})
		},
	}
	common.register(cmd)
	cmd.Flags().StringSliceVar(&buffers, "buffer", []string{"pool"}, "pools: pool (host memory), cuda")
	cmd.Flags().StringSliceVar(&sizes, "sizes", []string{"64", "4KiB", "1MiB"}, sizesUsage)
	cmd.Flags().IntSliceVar(&threads, "threads", []int{1}, "numbers of threads")
	return cmd
}

const sizesUsage = "sizes, such as 8,4KiB,1MiB, or 8..1MiB for doublings"

// benchFlags are those of every benchmark.
type benchFlags struct{ json, quick bool }

func (f *benchFlags) register(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&f.json, "json", false, "print a line of JSON for each case")
	cmd.Flags().BoolVar(&f.quick, "quick", false, "run far fewer rounds")
}

type benchCase[R any] interface {
	fmt.Stringer
	Validate() error
	Run(ctx context.Context, quick bool) (R, error)
}

func runCases[R any, C benchCase[R]](ctx context.Context, out *resultPrinter, cases []C, quick bool, report func(R) error) error {
	if len(cases) == 0 {
		return exitError{exitUsage, errors.New("there is nothing to measure; give each list at least one item")}
	}
	for _, c := range cases {
		if err := c.Validate(); err != nil {
			return exitError{exitUsage, err}
		}
	}
	defer out.clearProgress()
	for i, c := range cases {
		out.showProgress(i, len(cases), c)
		result, err := c.Run(ctx, quick)
		if err == nil {
			err = report(result)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func convert[T ~string](values []string) []T {
	converted := make([]T, len(values))
	for i, v := range values {
		converted[i] = T(v)
	}
	return converted
}
