package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/doctor"
)

type doctorFlags struct {
	diagnosisFlags
	pid int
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

` + exitCodesHelp,
		Example: `  pinpool doctor               this shell's surroundings
  mpirun -n 2 pinpool doctor   those of each rank
  pinpool doctor --pid 4242    what differs between that process and this shell`,
		RunE: f.run,
	}
	f.add(cmd)
	cmd.Flags().IntVar(&f.pid, "pid", 0, "compare the surroundings of this `process` with this shell's")
	return cmd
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
