package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/doctor"
	"github.com/pinpool/pinpool/internal/bench"
)

type doctorFlags struct {
	diagnosisFlags
	pid int

	listen, connect, secretFile, device string
}

func newDoctorCommand() *cobra.Command {
	var f doctorFlags
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the limits, kernel facilities, RDMA devices and GPUs that a process has",
		Long: `Doctor tries what RDMA, GPU and shared-memory libraries depend on, and says what is
lacking and what to do about it. Start it the way your job is started. Under
mpirun, srun or torchrun each line carries its rank, and findings set the exit
code only if --fail-on is given, since a launcher kills all ranks when one fails.

With --listen on one host and --connect on another it also connects the two over
verbs, sends each kind of buffer and compares every byte. Both need the same secret
of 16 or more bytes, which the report does not contain.

` + exitCodesHelp,
		Example: `  pinpool doctor               this shell's surroundings
  mpirun -n 2 pinpool doctor   those of each rank
  pinpool doctor --pid 4242    what differs between that process and this shell
  pinpool doctor --secret-file key --listen :7471         on node1, and then
  pinpool doctor --secret-file key --connect node1:7471   on node2`,
		RunE: f.run,
	}
	f.add(cmd)
	cmd.Flags().IntVar(&f.pid, "pid", 0, "compare the surroundings of this `process` with this shell's")
	cmd.Flags().StringVar(&f.listen, "listen", "", "wait at `HOST:PORT` for a trial from another host")
	cmd.Flags().StringVar(&f.connect, "connect", "", "try verbs with the host that listens at `HOST:PORT`")
	cmd.Flags().StringVar(&f.secretFile, "secret-file", "", secretFileUsage)
	cmd.Flags().StringVar(&f.device, "device", "", "the verbs device for the trial (default: chosen by address)")
	cmd.MarkFlagsMutuallyExclusive("pid", "listen", "connect")
	return cmd
}

func (f *doctorFlags) tryLink(cmd *cobra.Command, rep *doctor.Report) error {
	secret, err := readSecret(f.secretFile)
	if err != nil {
		return err
	}
	var listening func(addr string) error
	if f.listen != "" {
		listening = func(addr string) error { cmd.PrintErrln("listening at", addr); return nil }
	}
	rep.TryLink(cmd.Context(), bench.Link{Transport: bench.Verbs, Addr: f.listen + f.connect, Device: f.device, Secret: secret}, listening)
	return nil
}

func (f *doctorFlags) run(cmd *cobra.Command, args []string) error {
	compare := cmd.Flags().Changed("pid")
	if len(args) > 0 || compare && f.pid <= 0 {
		return misuse(cmd, "doctor takes no arguments but --pid and a process id")
	}
	if f.label = doctor.Here().Label(); f.label != "" && !cmd.Flags().Changed("fail-on") {
		f.failOn = never
	}
	if !compare {
		rep, err := doctor.Examine()
		if err == nil && f.listen+f.connect != "" {
			err = f.tryLink(cmd, rep)
		}
		if err != nil {
			return printable(err)
		}
		return show(cmd, &f.diagnosisFlags, rep, rep.Findings)
	}
	comparison, err := doctor.Compare(f.pid)
	if err != nil {
		return printable(err)
	}
	err = show(cmd, &f.diagnosisFlags, comparison, comparison.Findings)
	if comparison.Incomplete != "" {
		return errors.New(comparison.Incomplete)
	}
	return err
}
