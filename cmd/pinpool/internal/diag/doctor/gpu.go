package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/mpool/cuda"
	"github.com/pinpool/pinpool/numa"
	"github.com/pinpool/pinpool/numa/gpu"
)

// GPUs describes the machine's NVIDIA GPUs as this process finds them.
type GPUs struct {
	OnBus     int          `json:"on_bus"`
	Driver    string       `json:"driver,omitempty"`
	Usable    int          `json:"usable"` // how many CUDA shows this process
	CUDAError string       `json:"cuda_error,omitempty"`
	NVMLError string       `json:"nvml_error,omitempty"`
	Files     []DeviceFile `json:"files"`
	Devices   []GPU        `json:"devices"`

	present bool
}

// A GPU is one card.
type GPU struct {
	Index       int       `json:"index"`
	Name        string    `json:"name"`
	UUID        string    `json:"uuid"`
	Node        numa.Node `json:"node"`
	MemoryBytes int64     `json:"memory_bytes"`
	BAR1Bytes   int64     `json:"bar1_bytes"`
	ComputeMode string    `json:"compute_mode"`
	Peers       []string  `json:"peers,omitempty"`
	NearestRDMA string    `json:"nearest_rdma,omitempty"`
	Visible     bool      `json:"visible"` // to CUDA in this process
}

// gpuFacts is what each layer says, from the bus up to CUDA.
type gpuFacts struct {
	onBus        int
	kernelDriver string // its version
	files        []DeviceFile
	created      []string // the files that appeared when the driver started
	inventory    gpu.Inventory
	nvmlErr      error
	visible      []cudrv.DeviceInfo
	cudaErr      error
	mask         *string // CUDA_VISIBLE_DEVICES, if it is set
}

var versionPattern = regexp.MustCompile(`\b\d{3}\.\d+(\.\d+)?\b`)

func gatherGPUFacts() gpuFacts {
	f := gpuFacts{onBus: countGPUsOnBus(), kernelDriver: versionPattern.FindString(proc.Attribute("/proc/driver/nvidia/version"))}
	if mask, set := os.LookupEnv("CUDA_VISIBLE_DEVICES"); set {
		f.mask = &mask
	}
	before := findFiles("", gpuFilePatterns)
	f.inventory, f.nvmlErr = gpu.Read()
	f.visible, f.cudaErr = cudrv.System.Devices()
	paths := findFiles("", gpuFilePatterns)
	f.created = slices.DeleteFunc(slices.Clone(paths), func(path string) bool { return slices.Contains(before, path) })
	for _, pattern := range gpuFilePatterns {
		if len(findFiles("", []string{pattern})) == 0 {
			paths = append(paths, strings.Replace(pattern, "[0-9]*", "0", 1))
		}
	}
	for _, path := range paths {
		f.files = append(f.files, tryDeviceFile(path))
	}
	return f
}

func countGPUsOnBus() int {
	const nvidia, displayClass = "0x10de", "0x03"
	devices, _ := filepath.Glob("/sys/bus/pci/devices/*") // the pattern is valid
	n := 0
	for _, dir := range devices {
		if proc.Attribute(dir+"/vendor") == nvidia && strings.HasPrefix(proc.Attribute(dir+"/class"), displayClass) {
			n++
		}
	}
	return n
}

// present reports whether anything suggests that the machine has a GPU. A device
// file with no device behind it does not: a machine's image may come with one.
func (f *gpuFacts) present() bool { return f.onBus > 0 || f.driverLoaded() || f.anyFileShutOut() }

func (f *gpuFacts) driverLoaded() bool {
	return f.kernelDriver != "" || f.inventory.Driver != "" || len(f.visible) > 0 || f.anyFile(Usable)
}

func (f *gpuFacts) anyFileShutOut() bool { return f.anyFile(NoPermission) || f.anyFile(CgroupDenies) }

func (f *gpuFacts) anyFile(state FileState) bool {
	return slices.ContainsFunc(f.files, func(file DeviceFile) bool { return file.State == state })
}

func (f *gpuFacts) summary() GPUs {
	s := GPUs{
		OnBus: f.onBus, Driver: cmp.Or(f.kernelDriver, f.inventory.Driver), Usable: len(f.visible),
		CUDAError: report.ErrorText(f.cudaErr), NVMLError: report.ErrorText(f.nvmlErr),
		Files: f.files, Devices: []GPU{}, present: f.present(),
	}
	for _, g := range f.inventory.GPUs {
		// A MIG instance has a UUID of its own, but its card's bus id.
		visible := slices.ContainsFunc(f.visible, func(d cudrv.DeviceInfo) bool {
			return cuda.UUID(d.UUID).String() == g.UUID || g.BusID != "" && strings.EqualFold(d.BusID, g.BusID)
		})
		s.Devices = append(s.Devices, GPU{
			g.Index, g.Name, g.UUID, g.Node, g.MemoryBytes, g.BAR1Bytes, g.ComputeMode.String(), g.Peers, g.NearestRDMA, visible,
		})
	}
	return s
}

func (s *GPUs) print(page *report.Page) {
	if !s.present {
		page.Prose("None: there is no NVIDIA card on the bus, no driver and no device in /dev.")
		return
	}
	page.Prose(fmt.Sprintf("Driver %s. CUDA shows this process %s.", cmp.Or(s.Driver, "not found"), report.Count(s.Usable, "GPU")))
	var rows [][]string
	for _, g := range s.Devices {
		visible := "no"
		if g.Visible {
			visible = "yes"
		}
		rows = append(rows, []string{
			fmt.Sprint(g.Index), g.Name, visible, report.Bytes(uint64(g.MemoryBytes)), report.Bytes(uint64(g.BAR1Bytes)),
			g.ComputeMode, fmt.Sprint(len(g.Peers)), cmp.Or(g.NearestRDMA, "-"), g.UUID,
		})
	}
	if len(rows) > 0 {
		page.Table([]string{"GPU", "NAME", "VISIBLE", "MEMORY", "BAR1", "MODE", "PEERS", "NEAREST CARD", "UUID"}, rows)
	}
}

func (f *gpuFacts) withoutCgo() bool { return errors.Is(f.nvmlErr, errors.ErrUnsupported) }
