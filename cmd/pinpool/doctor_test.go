package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/doctor"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool/cuda"
)

func examine(t *testing.T, c testenv.Confinement, environment ...string) doctor.Report {
	t.Helper()
	cmd := pinpool.Command(t, c, "doctor")
	cmd.Env = append(cmd.Env, environment...)
	return diagnoseJSON[doctor.Report](t, cmd)
}

func TestDoctorInAContainer(t *testing.T) {
	rep := examine(t, testenv.Confinement{
		Docker: true, Deny: []uintptr{unix.SYS_PROCESS_VM_READV}, NoProcmapQuery: true, Memlock: 64 << 10, Unprivileged: true,
	})
	for id, detail := range map[string]string{
		"memlock": "64 KiB", "userfaultfd": "", "io-uring": "not permitted", "cross-memory": "process_vm_readv: operation not permitted",
		"numa-calls": "mbind", "procmap-query": "PROCMAP_QUERY",
	} {
		f, found := findByID(rep.Findings, id)
		if !found || !strings.Contains(f.Observed[0], detail) || !strings.Contains(f.Inferred, "pinpool") {
			t.Errorf("%s: got %+v", id, f)
		}
	}
	if len(rep.Nodes) == 0 || rep.Nodes[0].TotalBytes == 0 || rep.Nodes[0].CPUs == "" {
		t.Errorf("topology: %+v", rep.Nodes)
	}
}

// Where the test is told that a facility is there, doctor has to find it.
func TestDoctorFindsWhatWorks(t *testing.T) {
	checks := examine(t, unconfined).Checks
	for id, facility := range map[string]testenv.Facility{
		"userfaultfd": testenv.Userfaultfd, "io-uring": testenv.Uring, "cross-memory": testenv.CrossMemory, "numa-calls": testenv.NUMA,
	} {
		t.Run(id, func(t *testing.T) {
			if c := checks[slices.IndexFunc(checks, func(c doctor.Check) bool { return c.ID == id })]; !c.OK {
				testenv.Need(t, facility, errors.New(c.Detail))
			}
		})
	}
}

func wantRanks(t *testing.T, d diagnosis, ranks ...int) {
	t.Helper()
	host, _ := os.Hostname()
	for _, rank := range ranks {
		d.mentions(t, 0, fmt.Sprintf("[rank %d %s] Findings", rank, host))
	}
	for line := range strings.Lines(d.stdout) {
		if !strings.HasPrefix(line, "[rank ") || strings.Contains(line, "\x1b") {
			t.Errorf("unlabelled or coloured: %q", line)
		}
	}
}

func TestDoctorAsARank(t *testing.T) {
	rank := func(args ...string) diagnosis {
		cmd := pinpool.Command(t, testenv.Confinement{Docker: true}, args...)
		cmd.Env = append(cmd.Env, "SLURM_PROCID=3", "SLURM_STEP_NUM_TASKS=4")
		return diagnose(t, cmd)
	}
	wantRanks(t, rank("doctor"), 3)
	rank("doctor", "--json", "--fail-on=note").mentions(t, exitFindings, `"job":{"launcher":"srun","rank":3,"size":4}`)
}

func TestDoctorUnderMpirun(t *testing.T) {
	mpirun, err := exec.LookPath("mpirun")
	testenv.Need(t, testenv.MPI, err)
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	cmd := pinpool.Command(t, unconfined)
	cmd.Path, cmd.Args = mpirun, []string{mpirun, "-n", "2", self, "doctor"}
	cmd.Env = append(cmd.Env, "OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
		"OMPI_MCA_rmaps_base_oversubscribe=1", "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe")
	wantRanks(t, diagnose(t, cmd), 0, 1)
}

// A job has GPUs from a shell, and none when a service starts it.
func TestDoctorComparesWithAService(t *testing.T) {
	service := idler.Command(t, testenv.Confinement{Memlock: 32 << 10, Unprivileged: true})
	service.Env = append(service.Env, "CUDA_VISIBLE_DEVICES=", "API_TOKEN=hunter2", "LD_LIBRARY_PATH=")
	pid := startSubject(t, service)

	libraries := t.TempDir()
	if err := os.WriteFile(filepath.Join(libraries, "libcuda.so.1"), nil, 0o644); err != nil {
		t.Fatal(err)
	}
	shell := pinpool.Command(t, unconfined, "doctor", "--pid", pid)
	shell.Env = append(shell.Env, "CUDA_VISIBLE_DEVICES=0", "LD_LIBRARY_PATH="+libraries)
	d := diagnose(t, shell)
	d.mentions(t, exitFindings, "Findings PROBLEM: CUDA_VISIBLE_DEVICES hides every GPU", `is "" there, and "0" here`,
		"Its limit is 32 KiB", "libcuda.so.1 is on the library path only here")
	if strings.Contains(d.stdout, "hunter2") || strings.Contains(d.stdout, "API_TOKEN") {
		t.Errorf("an unrelated variable is shown:\n%s", d.stdout)
	}
}

func TestDoctorComparesWithItsLike(t *testing.T) {
	pid := startSubject(t, idler.Command(t, unconfined))
	c := diagnoseJSON[doctor.Comparison](t, pinpool.Command(t, unconfined, "doctor", "--pid", pid))
	if len(c.Differences) != 0 || len(c.Findings) != 0 {
		t.Errorf("got %+v", c)
	}
}

func TestDoctorWithRealGPU(t *testing.T) {
	count, err := cuda.Count()
	testenv.Need(t, testenv.CUDA, err)
	t.Log(diagnose(t, pinpool.Command(t, unconfined, "doctor")).stdout)
	rep := examine(t, unconfined)
	visible := slices.DeleteFunc(rep.GPU.Devices, func(g doctor.GPU) bool { return !g.Visible })
	if rep.GPU.Usable != count || len(visible) != count || rep.GPU.Driver == "" || rep.Findings.Reach(report.Problem) {
		t.Errorf("CUDA has %d GPUs; got %+v, %+v", count, rep.GPU, rep.Findings)
	}
	if !slices.ContainsFunc(rep.Nodes, func(n doctor.Node) bool { return strings.Contains(fmt.Sprint(n.Devices), "GPU ") }) {
		t.Errorf("no GPU in the topology: %+v", rep.Nodes)
	}

	wantOnly := func(rep doctor.Report, id, observed string) {
		t.Helper()
		wantFinding(t, rep.Findings, id, report.Problem, observed)
		if others := slices.DeleteFunc(rep.Findings, func(f report.Finding) bool { return f.ID == id }); others.Reach(report.Problem) {
			t.Errorf("besides %s: %+v", id, others)
		}
	}
	for _, mask := range []string{"", "-1", "99"} {
		wantOnly(examine(t, unconfined, "CUDA_VISIBLE_DEVICES="+mask), "gpu-hidden", "CUDA shows 0")
	}
	broken := t.TempDir()
	if err := os.WriteFile(filepath.Join(broken, "libcuda.so.1"), []byte("not a library"), 0o644); err != nil {
		t.Fatal(err)
	}
	wantOnly(examine(t, unconfined, "LD_LIBRARY_PATH="+broken+":"+os.Getenv("LD_LIBRARY_PATH")), "gpu-no-library", "libcuda.so.1")

	// Whether another user has the GPU depends on the machine; if not, the reason is given.
	if rep := examine(t, testenv.Confinement{Unprivileged: true}); rep.GPU.Usable == 0 {
		wantOnly(rep, "gpu-permission", "/dev/nvidia")
	}
}
