// Command benchmarks compares pinpool with UCX, Open MPI, MPICH and Unix sockets, and holds the ratios against their
// targets. Start it through the script named run, which also builds the peers' programs.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/pinpool/pinpool/internal/bench"
	"github.com/pinpool/pinpool/internal/bench/worker"
)

type options struct {
	repeat, cpus            int
	quick, bind, list, gate bool
	out, from, plot         string
	peerBuffers, only       string
	patterns                []string
}

var errMissed = errors.New("not every target was met")

func main() {
	worker.Main()
	var o options
	flag.IntVar(&o.repeat, "repeat", 5, "how many times each contestant takes its turn")
	flag.IntVar(&o.cpus, "cpus", runtime.NumCPU(), "choose rows and targets for a machine of `N` CPUs; give it with -from another machine's file")
	flag.BoolVar(&o.quick, "quick", false, "run far fewer rounds; GPU sends always do")
	flag.BoolVar(&o.bind, "bind", true, "in sends and blocks, bind every contestant's two processes to a core each")
	flag.BoolVar(&o.list, "list", false, "list the rows and measure nothing")
	flag.BoolVar(&o.gate, "check", false, "fail unless every chosen target is met")
	flag.StringVar(&o.out, "out", "", "append each measurement to `FILE` as a line of JSON")
	flag.StringVar(&o.from, "from", "", "report the measurements in `FILE` and make none")
	flag.StringVar(&o.plot, "plot", "", "draw the rows named sizes/... in `FILE.svg`")
	flag.StringVar(&o.peerBuffers, "peer-buffers", "anon", "the peers' host buffers, of which the best counts: anon, shm, shm-ro")
	flag.StringVar(&o.only, "only", "", fmt.Sprint("measure only the contestants in `LIST`, of ", contestants))
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: run [FLAG...] [PATTERN...]\n\nMeasures the rows whose names match a regular expression, or all.")
		flag.PrintDefaults()
	}
	flag.Parse()
	o.patterns = flag.Args()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := o.run(ctx, os.Stdout, os.Stderr)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "compare:", err)
		os.Exit(1)
	}
}

func (o options) run(ctx context.Context, out, log io.Writer) error {
	rows, err := o.chosenRows()
	if err != nil {
		return err
	}
	if o.list {
		for _, r := range rows {
			fmt.Fprintln(out, r.name)
		}
		return nil
	}
	var all samples
	if o.from != "" {
		all, err = readSamples(o.from)
	} else {
		all, err = o.measureRows(ctx, rows, log)
	}
	// What was measured before an interruption is still worth seeing.
	met := report(out, rows, all)
	if err == nil && o.plot != "" {
		err = drawChart(o.plot, all)
	}
	if err == nil && o.gate && !met {
		err = errMissed
	}
	return err
}

func (o options) chosenRows() ([]row, error) {
	if o.cpus < 1 {
		return nil, fmt.Errorf("-cpus is %d; give at least 1", o.cpus)
	}
	pattern, err := regexp.Compile(strings.Join(o.patterns, "|"))
	if err != nil {
		return nil, err
	}
	buffers, err := parseList("buffer", o.peerBuffers, peerKinds)
	if err != nil {
		return nil, err
	}
	rows := slices.DeleteFunc(allRows(buffers, o.cpus), func(r row) bool { return !pattern.MatchString(r.name) })
	if len(rows) == 0 {
		return nil, fmt.Errorf("no row matches %q; -list names them, and flags go before patterns", pattern)
	}
	return rows, nil
}

// parseList reads choices that are joined by commas.
func parseList[T ~string](what, list string, choices []T) (chosen []T, err error) {
	for word := range strings.SplitSeq(list, ",") {
		if err := bench.OneOf(what, T(word), choices); err != nil {
			return nil, err
		}
		chosen = append(chosen, T(word))
	}
	return chosen, nil
}
