package launcher

import (
	"errors"
	"strings"
	"testing"
)

func detectIn(environment string) (Job, error) {
	variables := map[string]string{}
	for pair := range strings.FieldsSeq(environment) {
		name, value, _ := strings.Cut(pair, "=")
		variables[name] = value
	}
	return detect(func(name string) string { return variables[name] })
}

func TestDetect(t *testing.T) {
	const (
		ompi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 "
		srun = "SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=r[1-2]n[07-09,12],login "
	)
	for environment, want := range map[string]Job{
		ompi + "OMPI_COMM_WORLD_LOCAL_SIZE=2":     {"mpirun", 1, 2, "localhost", 0},
		ompi + "OMPI_COMM_WORLD_LOCAL_SIZE=1":     {"mpirun", 1, 2, "", 0},
		ompi + "MASTER_ADDR=head":                 {"mpirun", 1, 2, "head", 0},
		ompi + srun + "SLURM_JOB_NODELIST=a,b":    {"mpirun", 1, 2, "a", 0},
		"PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2": {"mpirun", 0, 2, "localhost", 0},
		srun:                           {"srun", 3, 4, "r1n07", 0},
		srun + "PMI_RANK=3 PMI_SIZE=4": {"srun", 3, 4, "r1n07", 0},
		srun + "RANK=5 WORLD_SIZE=8 MASTER_ADDR=node0": {"torchrun", 5, 8, "node0", 0},
	} {
		got, err := detectIn(environment)
		if want.Port = got.Port; err != nil || got != want {
			t.Errorf("%s: got %+v, %v; want %+v", environment, got, err, want)
		}
		if _, err := got.Addr(); (err != nil) != (want.Host == "") {
			t.Errorf("%s: Addr: %v", environment, err)
		}
	}
}

func TestNoLauncher(t *testing.T) {
	for _, environment := range []string{"", "RANK=3", "SLURM_PROCID=0 SLURM_NTASKS=2"} {
		if _, err := detectIn(environment); !errors.Is(err, ErrNone) {
			t.Errorf("%q: got %v, want ErrNone", environment, err)
		}
	}
}

func TestBadRank(t *testing.T) {
	for _, environment := range []string{"RANK=2 WORLD_SIZE=2", "RANK=-1 WORLD_SIZE=2", "RANK=x WORLD_SIZE=2"} {
		if _, err := detectIn(environment); err == nil || !strings.Contains(err.Error(), "RANK=") {
			t.Errorf("%q: got %v", environment, err)
		}
	}
}

func TestPortBelongsToTheJob(t *testing.T) {
	port := func(environment string) int {
		j, err := detectIn("WORLD_SIZE=2 " + environment)
		if err != nil {
			t.Fatal(err)
		}
		return j.Port
	}
	first := port("RANK=0 MASTER_PORT=29500")
	if first != port("RANK=1 MASTER_PORT=29500") || first == port("RANK=0 MASTER_PORT=29501") || first == 29500 {
		t.Errorf("port %d is not shared by one job's ranks alone", first)
	}
}
