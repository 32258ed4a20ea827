package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/launcher"
	"github.com/pinpool/pinpool/internal/bench"
	"github.com/pinpool/pinpool/internal/bench/chart"
)

type sendFlags struct {
	pairFlags
	buffers, modes, sizes []string
	touch, view           bool
	plot                  string

	device, listen, secretFile string
	insecure                   bool
}

// register adds the flags that bench and bench send share. The values of the lists and of touch are their defaults.
func (f *sendFlags) register(cmd *cobra.Command, maxTime time.Duration) {
	f.pairFlags.register(cmd, maxTime)
	set := cmd.Flags()
	set.StringSliceVar(&f.buffers, "buffer", f.buffers, buffersUsage)
	set.StringSliceVar(&f.sizes, "sizes", f.sizes, sizesUsage)
	set.BoolVar(&f.touch, "touch", f.touch, "the sender writes, and the receiver reads, every message")
	set.StringVar(&f.plot, "plot", "", "draw latency and bandwidth against size in `FILE.svg`")
}

func newSendCommand(f sendFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "send",
		Short: "Measure chosen sends, over shared memory or verbs",
		Long: `Measures latency (half a round trip) and bandwidth (64 messages in flight), each as
the median of 9 batches. The receive buffer is private memory, except for pool and
cuda. Buffers are not rewritten between sends, unless you give --touch. The last
message in each direction is always checked. PATH is the one that most messages
took; a * marks a fallback.

It starts two local processes. With --transport verbs it can instead be one end of
two: by --listen and --connect, or as a rank under mpirun, srun or torchrun. The end
that connects, or rank 1, chooses the cases and prints the results. Between machines
both ends need the same secret, from --secret-file or $` + secretVariable + `.`,
		Example: `  pinpool bench send --buffer pool,shm-ro --mode plain,persistent --sizes 8..16MiB
  pinpool bench send --buffer pool --sizes 16MiB --view
  pinpool bench send --transport verbs --secret-file key --listen :7471
  pinpool bench send --transport verbs --secret-file key --connect node1:7471
  mpirun -n 2 pinpool bench send --transport verbs`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := f.run(cmd)
			return err
		},
	}
	f.register(cmd, 0)
	set := cmd.Flags()
	set.StringSliceVar(&f.modes, "mode", f.modes, "modes: plain, persistent, batch (persistent, through StartAll and WaitAll)")
	set.BoolVar(&f.view, "view", false, "read each message through Message.View, in place if it can be; implies --touch")
	set.StringVar(&f.transport, "transport", f.transport, "shm, verbs, tcp, or unix for a plain socket to compare with")
	set.StringVar(&f.device, "device", "", "the verbs device (default: chosen by address)")
	set.StringVar(&f.listen, "listen", "", "wait at `HOST:PORT` for the other end")
	set.StringVar(&f.connect, "connect", "", "run against the end that listens at `HOST:PORT`")
	set.StringVar(&f.secretFile, "secret-file", "", secretFileUsage)
	set.BoolVar(&f.insecure, "insecure", false, "listen beyond loopback without a secret")
	return cmd
}

// run returns the results that this process printed.
func (f *sendFlags) run(cmd *cobra.Command) ([]bench.SendResult, error) {
	link, plan, err := f.parse(cmd.Flags().Changed("touch"))
	if err != nil {
		return nil, exitError{exitUsage, err}
	}
	if f.listen != "" {
		return nil, bench.Serve(cmd.Context(), link, func(addr string) error {
			if cmd.Flags().Changed("listen") {
				cmd.PrintErrln("listening at", addr)
			}
			return nil
		})
	}

	out := newResultPrinter(cmd, f.json, "%-7s %-10s %8v %10s %11s  %-18s %s",
		"BUFFER", "MODE", "SIZE", "LATENCY", "BANDWIDTH", "PATH", "NODE")
	results, err := f.measure(cmd, link, plan, out, func(r bench.SendResult) []any {
		return []any{r.Buffer, r.Mode, r.Size, bench.FormatTime(r.LatencyNS), bench.FormatRate(r.BytesPerSecond),
			pathCell(r), r.Node + " > " + r.RecvNode}
	})
	if err == nil && f.plot != "" {
		err = writePlot(f.plot, results, len(f.modes) > 1)
	}
	return results, err
}

func (f *sendFlags) parse(touchGiven bool) (link bench.Link, plan bench.Plan, err error) {
	sizes, err := bench.ParseSizes(f.sizes)
	if err != nil {
		return link, plan, err
	}
	f.touch = f.touch || f.view && !touchGiven
	cases := bench.Cases(convert[bench.Kind](f.buffers), convert[bench.Mode](f.modes), sizes, f.touch)
	for i, c := range cases {
		if cases[i].View = f.view; c.Buffer == bench.CUDA && !touchGiven {
			cases[i].Touch = false // Only host buffers can be touched.
		}
	}
	link, plan = f.link(), f.plan(cases)
	link.Device, link.Insecure = f.device, f.insecure
	if err := plan.Validate(link); err != nil {
		return link, plan, err
	}
	if err := f.findRole(link.Transport); err != nil {
		return link, plan, err
	}
	link.Addr = f.listen + f.connect
	if link.Secret, err = readSecret(f.secretFile); err != nil {
		return link, plan, err
	}
	return link, plan, f.checkPlot()
}

// findRole checks listen and connect, or sets one of them from a launcher's environment.
func (f *sendFlags) findRole(transport bench.Transport) error {
	switch given := f.listen+f.connect != ""; {
	case f.listen != "" && f.connect != "":
		return errors.New("give --listen or --connect, not both")
	case given && !transport.Networked():
		return errors.New("--listen and --connect need --transport verbs or tcp")
	case given && f.bind:
		return errors.New("--bind is for two local processes; start this end under taskset")
	case given:
		return nil
	}
	job, err := launcher.Detect()
	switch {
	case errors.Is(err, launcher.ErrNone), err == nil && job.Size == 1:
		return nil
	case err != nil:
		return err
	case job.Size != 2 || !transport.Networked():
		return fmt.Errorf("%s started %d ranks; run 2 with 'bench send --transport verbs', or 1 for two local processes", job.Launcher, job.Size)
	}
	addr, err := job.Addr()
	ip, _ := netip.ParseAddr(job.Host) // A name gives the zero address.
	switch {
	case job.Rank == 1:
		f.connect = addr
	case job.Host == "localhost" || ip.IsValid():
		f.listen = addr
	default: // A machine often resolves its own name to loopback.
		f.listen = net.JoinHostPort("", strconv.Itoa(job.Port))
	}
	return err
}

// checkPlot finds the likely mistakes before the run, not after it.
func (f *sendFlags) checkPlot() error {
	if f.plot == "" || f.listen != "" {
		return nil
	}
	if filepath.Ext(f.plot) != ".svg" {
		return fmt.Errorf("--plot writes SVG; give a name that ends in .svg, not %q", f.plot)
	}
	_, err := os.Stat(filepath.Dir(f.plot))
	return err
}

func writePlot(path string, results []bench.SendResult, nameModes bool) error {
	var c chart.Chart
	for _, r := range results {
		label := string(r.Buffer)
		if nameModes {
			label += ", " + string(r.Mode)
		}
		c.Add(label, r.Mode != bench.Plain, r)
	}
	return c.Save(path)
}
