// Package launcher finds a process's place in a job from the environment that
// mpirun, srun or torchrun gives it.
package launcher

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"os"
	"strconv"
	"strings"
)

// ErrNone reports a process that no known launcher started.
var ErrNone = errors.New("launcher: not started by mpirun, srun or torchrun")

// A Job is one process's view of a launched job.
type Job struct {
	Launcher   string // "mpirun", "srun" or "torchrun"
	Rank, Size int

	// Host is where rank 0 runs. It is empty if the launcher does not say, as
	// mpirun does not across machines; MASTER_ADDR then supplies it.
	Host string
	// Port is the same for all ranks and likely to differ between jobs. It is
	// not MASTER_PORT, on which torchrun itself listens.
	Port int
}

// Addr returns the host:port at which rank 0 listens for the others.
func (j Job) Addr() (string, error) {
	if j.Host == "" {
		return "", fmt.Errorf("launcher: %s does not say where rank 0 runs; export MASTER_ADDR=HOST to all ranks", j.Launcher)
	}
	return net.JoinHostPort(j.Host, strconv.Itoa(j.Port)), nil
}

// A convention names the variables that one launcher sets.
type convention struct {
	launcher   string
	rank, size string
	localSize  string // the number of ranks on this machine
	job        string // the same for all ranks
}

// Launchers nest, and each passes its environment on, so the innermost is first.
var conventions = []convention{
	{"torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"},
	{"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
	{"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", pmiJob},
	// A batch script has a rank too, but only srun sets the size of a step.
	{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", "SLURM_STEP_ID"},
}

// Detect returns the job that this process is part of, or [ErrNone].
func Detect() (Job, error) {
	return detect(func(name string) string {
		if name == pmiJob {
			return jobOfPMI()
		}
		return os.Getenv(name)
	})
}

func detect(getenv func(string) string) (Job, error) {
	for _, c := range conventions {
		// srun with its PMI plugin imitates MPICH's mpirun.
		imitated := c.rank == "PMI_RANK" && getenv(c.localSize) == "" && getenv("SLURM_STEP_NUM_TASKS") != ""
		if getenv(c.rank) != "" && getenv(c.size) != "" && !imitated {
			return c.read(getenv)
		}
	}
	return Job{}, ErrNone
}

func (c convention) read(getenv func(string) string) (Job, error) {
	rank, err1 := strconv.Atoi(getenv(c.rank))
	size, err2 := strconv.Atoi(getenv(c.size))
	if err1 != nil || err2 != nil || rank < 0 || rank >= size {
		return Job{}, fmt.Errorf("launcher: %s=%q and %s=%q are not a rank and a size; correct or unset them",
			c.rank, getenv(c.rank), c.size, getenv(c.size))
	}
	j := Job{Launcher: c.launcher, Rank: rank, Size: size, Host: getenv("MASTER_ADDR")}
	switch {
	case j.Host != "":
	case getenv(c.localSize) == getenv(c.size):
		j.Host = "localhost"
	case c.launcher == "srun":
		j.Host = firstHost(getenv("SLURM_STEP_NODELIST"))
	default: // mpirun inside an allocation, where a step lists only its daemons' nodes
		j.Host = firstHost(cmp.Or(getenv("SLURM_JOB_NODELIST"), getenv("SLURM_NODELIST")))
	}
	const firstPort, ports = 20000, 9000 // below the ephemeral ports and torchrun's
	j.Port = firstPort + int(crc32.ChecksumIEEE([]byte(getenv("SLURM_JOB_ID")+"."+getenv(c.job)))%ports)
	return j, nil
}

// firstHost returns the first name of a Slurm list such as "r[1-2]n[07-09,12],login".
func firstHost(list string) string {
	var host strings.Builder
	for {
		i := strings.IndexAny(list, ",[")
		if i < 0 {
			return host.String() + list
		}
		host.WriteString(list[:i])
		if list[i] == ',' {
			return host.String()
		}
		var numbers string
		numbers, list, _ = strings.Cut(list[i+1:], "]")
		numbers, _, _ = strings.Cut(numbers, ",")
		numbers, _, _ = strings.Cut(numbers, "-")
		host.WriteString(numbers)
	}
}
