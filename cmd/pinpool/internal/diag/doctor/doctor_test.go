package doctor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/Mellanox/rdmamap"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/internal/cgroup"
	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/numa"
	"github.com/pinpool/pinpool/numa/gpu"
)

func summary(findings report.Findings) string {
	var parts []string
	for _, f := range findings {
		parts = append(parts, fmt.Sprint(f.Severity, " ", f.ID))
	}
	return strings.Join(parts, ", ")
}

func twoWorkingGPUs() gpuFacts {
	return gpuFacts{
		onBus: 2, kernelDriver: "580.65.06",
		files: []DeviceFile{{"/dev/nvidiactl", Usable, ""}, {"/dev/nvidia0", Usable, ""}, {"/dev/nvidia1", Usable, ""}},
		inventory: gpu.Inventory{Driver: "580.65.06", GPUs: []gpu.GPU{
			{Index: 0, Name: "H100", BusID: "0000:3b:00.0", ComputeMode: gpu.ComputeShared},
			{Index: 1, Name: "H100", BusID: "0000:af:00.0", ComputeMode: gpu.ComputeShared, Node: 1},
		}},
		visible: []cudrv.DeviceInfo{{BusID: "0000:3B:00.0"}, {BusID: "0000:AF:00.0"}},
	}
}

// fail makes both libraries fail, with all device files in one state.
func (f *gpuFacts) fail(nvmlErr, cudaErr error, files FileState) {
	f.inventory, f.visible, f.nvmlErr, f.cudaErr = gpu.Inventory{}, nil, nvmlErr, cudaErr
	for i := range f.files {
		f.files[i].State = files
	}
}

func TestGPUFaultsAreToldApart(t *testing.T) {
	for _, c := range []struct {
		want  string
		fault func(*gpuFacts)
	}{
		{"", func(*gpuFacts) {}},
		{"", func(f *gpuFacts) { f.mask = new("1,0") }},
		{"", func(f *gpuFacts) {
			*f = gpuFacts{nvmlErr: gpu.ErrNoLibrary, cudaErr: cudrv.ErrNoLibrary, mask: new("")}
		}},
		{"", func(f *gpuFacts) {
			f.onBus, f.kernelDriver = 0, ""
			f.fail(gpu.ErrNoLibrary, cudrv.ErrNoLibrary, NoDriver)
		}},
		{"problem gpu-no-library", func(f *gpuFacts) { f.fail(gpu.ErrNoLibrary, cudrv.ErrNoLibrary, Usable) }},
		{"problem gpu-no-library", func(f *gpuFacts) { f.visible, f.cudaErr, f.mask = nil, cudrv.StubLibrary, new("0") }},
		{"problem gpu-mismatch", func(f *gpuFacts) { f.fail(gpu.ErrMismatch, cudrv.DriverMismatch, Usable) }},
		{"problem gpu-no-driver", func(f *gpuFacts) { f.kernelDriver = ""; f.fail(gpu.ErrNoDriver, cudrv.NoDevice, Missing) }},
		{"problem gpu-no-device-files", func(f *gpuFacts) { f.fail(gpu.ErrNoDriver, cudrv.NoDevice, Missing) }},
		{"problem gpu-no-library, problem gpu-no-device-files", func(f *gpuFacts) { f.fail(gpu.ErrNoLibrary, cudrv.ErrNoLibrary, Missing) }},
		{"problem gpu-permission", func(f *gpuFacts) { f.fail(gpu.ErrPermission, cudrv.NoDevice, NoPermission) }},
		{"problem gpu-cgroup", func(f *gpuFacts) { f.fail(gpu.ErrPermission, cudrv.NoDevice, CgroupDenies) }},
		{"note gpu-cgroup", func(f *gpuFacts) { f.visible, f.files[2].State = f.visible[:1], CgroupDenies }},
		{"problem gpu-hidden", func(f *gpuFacts) { f.visible, f.cudaErr, f.mask = nil, cudrv.NoDevice, new("NoDevFiles") }},
		{"problem gpu-hidden", func(f *gpuFacts) { f.visible, f.cudaErr, f.mask = nil, cudrv.NoDevice, new("7") }},
		{"note gpu-hidden", func(f *gpuFacts) { f.visible, f.mask = f.visible[:1], new("0") }},
		{"warning gpu-prohibited", func(f *gpuFacts) { f.inventory.GPUs[1].ComputeMode = gpu.ComputeProhibited }},
		{"problem gpu-prohibited", func(f *gpuFacts) { f.inventory.GPUs = []gpu.GPU{{ComputeMode: gpu.ComputeProhibited}} }},
		{"warning gpu-exclusive", func(f *gpuFacts) { f.inventory.GPUs[1].ComputeMode = gpu.ComputeExclusive }},
		{"warning gpu-late-device-files", func(f *gpuFacts) { f.created = []string{"/dev/nvidia-uvm"} }},
		{"problem gpu-unusable", func(f *gpuFacts) { f.visible, f.cudaErr = nil, cudrv.SystemNotReady }},
		{"note gpu-no-cgo", func(f *gpuFacts) { f.fail(errors.ErrUnsupported, errors.ErrUnsupported, Usable) }},
	} {
		facts := twoWorkingGPUs()
		c.fault(&facts)
		if got := summary(facts.findings()); got != c.want {
			t.Errorf("got %q, want %q, from %+v", got, c.want, facts)
		}
	}
}

func TestPicture(t *testing.T) {
	facts := twoWorkingGPUs()
	facts.visible = facts.visible[1:]
	gpus := facts.summary().Devices
	if gpus[0].Visible || !gpus[1].Visible {
		t.Errorf("got %+v", gpus)
	}
	topology := numa.Topology{Nodes: []numa.NodeInfo{
		{Node: 0, CPUs: []int{0, 1, 2, 8}, TotalBytes: 2 << 30, FreeBytes: 1 << 30},
		{Node: 1},
	}}
	var page report.Page
	printNodes(&page, placeDevices(topology, []Card{{Name: "mlx5_0"}, {Name: "rxe0", Node: numa.Unknown}}, gpus))
	want := `  node 0
  ├─ CPUs 0-2,8
  ├─ memory 2 GiB, 1 GiB free
  ├─ RDMA mlx5_0
  └─ GPU 0 (H100)
  node 1
  └─ GPU 1 (H100)
  node unknown
  └─ RDMA rxe0
`
	if got := page.String(); got != want {
		t.Errorf("got:\n%s", got)
	}
}

func TestOnlyErrorCountersAreReported(t *testing.T) {
	tree := fstest.MapFS{}
	for name, count := range map[string]string{
		"counters/symbol_error": "3", "counters/link_downed": "0", "counters/port_rcv_data": "900", "hw_counters/out_of_buffer": "2",
	} {
		tree[filepath.Join("mlx5_0/ports/1", name)] = &fstest.MapFile{Data: []byte(count + "\n")}
	}
	defer func(dir string) { rdmamap.RdmaClassDir = dir }(rdmamap.RdmaClassDir)
	rdmamap.RdmaClassDir = t.TempDir()
	if err := os.CopyFS(rdmamap.RdmaClassDir, tree); err != nil {
		t.Fatal(err)
	}
	port := examinePort(rdma.Port{Device: "mlx5_0", Number: 1, State: "INIT", LinkLayer: "InfiniBand"})
	findings := cardFindings([]Card{{Name: "mlx5_0", Files: []DeviceFile{{State: Usable}}, Ports: []Port{port}}})
	if summary(findings) != "problem rdma-port-down, note rdma-errors" || findings[1].Observed[0] != "mlx5_0 port 1: out_of_buffer 2, symbol_error 3." {
		t.Errorf("got %+v", findings)
	}
}

// The kind of an error decides the finding, whatever its words.
func TestCardErrorsAreToldApart(t *testing.T) {
	noLibrary := "problem rdma-unusable"
	if !ibv.Supported {
		noLibrary = "note rdma-no-cgo"
	}
	for err, want := range map[error]string{
		rdma.ErrNoLibrary:                    noLibrary,
		rdma.ErrPortDown:                     "",
		errors.New(rdma.ErrPortDown.Error()): "problem rdma-unusable",
	} {
		if got := summary(cardFindings([]Card{{Files: []DeviceFile{{State: Usable}}, err: err}})); got != want {
			t.Errorf("%v: got %q, want %q", err, got, want)
		}
	}
}

func TestACardIsNotCalledUnusableUntried(t *testing.T) {
	var page report.Page
	printCards(&page, []Card{{Files: []DeviceFile{{State: Usable}}, err: rdma.ErrNoLibrary}})
	if strings.Contains(page.String(), "unusable") != ibv.Supported {
		t.Errorf("got %s", page.String())
	}
}

func TestALostDeviceIsAProblemOnlyIfNoneOfItsKindIsLeft(t *testing.T) {
	with := func(names string) *surroundings {
		s := &surroundings{files: map[string]DeviceFile{}}
		for name := range strings.FieldsSeq(names) {
			s.files["/dev/"+name] = DeviceFile{Path: "/dev/" + name, State: Usable}
		}
		return s
	}
	const shell = "nvidiactl nvidia0 nvidia1 infiniband/uverbs0 infiniband/rdma_cm"
	for lost, want := range map[string]string{
		"":                   "",
		"nvidia0":            "note device-files-missing",
		"infiniband/rdma_cm": "note device-files-missing",
		"nvidia0 nvidia1":    "problem device-files-missing",
		"nvidiactl":          "problem device-files-missing",
		"infiniband/uverbs0": "problem device-files-missing",
	} {
		if got := summary(pair{with(shell), with(strings.Replace(shell, lost, "", 1))}.fileFindings()); got != want {
			t.Errorf("without %s: got %q, want %q", lost, got, want)
		}
	}
}

func TestGravityOfCgroupLimits(t *testing.T) {
	for want, limits := range map[string]cgroupLimits{
		"":                      {},
		"note cgroup-memory":    {memory: cgroup.Limits{{Max: 8 << 30, Used: 1 << 30}}},
		"warning cgroup-memory": {memory: cgroup.Limits{{Max: 4 << 30}, {Max: 8 << 30, Used: 8<<30 - 1<<20}}},
		"note cgroup-hugetlb":   {hugePages: cgroup.Limits{{Max: 0}}},
	} {
		if got := summary(limits.findings()); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
