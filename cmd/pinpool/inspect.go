package main

import (
	"fmt"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/inspect"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/numa"
)

type inspectFlags struct {
	diagnosisFlags
	maps, file string
	all        bool
	near       uint16
}

func newInspectCommand() *cobra.Command {
	var f inspectFlags
	cmd := &cobra.Command{
		Use:   "inspect [PID] [ADDRESS|PATH]",
		Short: "Explain why memory is slow to send or cannot be registered",
		Long: `Inspect lists the mappings that could be message buffers, and says what stands in
the way of registering them, for any MPI or RDMA library. It never stops or
changes a process, and never changes a file.

` + exitCodesHelp,
		Example: `  pinpool inspect 4242                   a running process
  pinpool inspect 4242 0x7f3a5c000000    only the mapping with this address
  pinpool inspect 4242 /dev/shm/ring     only the mappings with this in their path
  pinpool inspect --maps report.txt      a saved maps or smaps file
  pinpool inspect < report.txt           the same
  pinpool inspect --file /dev/shm/ring   map a file in each way and try to register it`,
		RunE: f.run,
	}
	f.add(cmd)
	cmd.Flags().StringVar(&f.maps, "maps", "", "read a saved maps or smaps `file`; - is standard input")
	cmd.Flags().StringVar(&f.file, "file", "", "try to register this `file` with each registrar present")
	cmd.Flags().BoolVar(&f.all, "all", false, "also list libraries, stacks and small mappings")
	cmd.Flags().Uint16Var(&f.near, "near", 0, "judge distance from this NUMA `node`, not from the machine's cards and GPUs")
	return cmd
}

func (f *inspectFlags) run(cmd *cobra.Command, args []string) error {
	switch given := cmd.Flags().Changed; {
	case given("file") && (len(args) > 0 || given("maps") || given("all") || given("near")):
		return misuse(cmd, "--file takes no process, --maps, --all or --near")
	case given("file"):
		rep, err := inspect.File(f.file)
		if err != nil {
			return printable(err)
		}
		return show(cmd, &f.diagnosisFlags, rep, rep.Findings)
	case given("maps") || len(args) == 0:
		return f.runSaved(cmd, args)
	}
	return f.runProcess(cmd, args)
}

func (f *inspectFlags) options(cmd *cobra.Command, selectors []string) (inspect.Options, error) {
	opts := inspect.Options{All: f.all}
	if len(selectors) > 1 {
		return opts, misuse(cmd, "give at most one address or path")
	}
	if len(selectors) == 1 {
		opts.Only = inspect.Select(selectors[0])
	}
	if cmd.Flags().Changed("near") {
		opts.Near = numa.On(numa.Node(f.near))
	}
	return opts, nil
}

func (f *inspectFlags) runProcess(cmd *cobra.Command, args []string) error {
	pid, err := strconv.Atoi(args[0])
	if err != nil || pid <= 0 {
		return misuse(cmd, fmt.Sprintf("%q is not a process id; a file goes after --maps or --file", args[0]))
	}
	opts, err := f.options(cmd, args[1:])
	if err != nil {
		return err
	}
	rep, err := inspect.Process(pid, opts)
	if err != nil {
		return printable(err)
	}
	return show(cmd, &f.diagnosisFlags, rep, rep.Findings)
}

func (f *inspectFlags) runSaved(cmd *cobra.Command, args []string) error {
	opts, err := f.options(cmd, args)
	if err != nil {
		return err
	}
	in, name := os.Stdin, "standard input"
	switch {
	case cmd.Flags().Changed("near"):
		return misuse(cmd, "--near needs a process, since a saved file does not show nodes")
	case f.maps == "" && report.IsTerminal(in):
		return misuse(cmd, "give a process id, --maps or --file")
	case f.maps != "" && f.maps != "-":
		if in, err = os.Open(f.maps); err != nil {
			return printable(err)
		}
		defer in.Close()
		name = f.maps
	}
	rep, err := inspect.Saved(in, opts)
	if err != nil {
		return printable(fmt.Errorf("%s: %w", name, err))
	}
	for _, notice := range rep.Notices {
		warn(cmd, name+": "+notice)
	}
	return show(cmd, &f.diagnosisFlags, rep, rep.Findings)
}
