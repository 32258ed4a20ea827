package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/numa/gpu"
)

// findings names each layer that keeps a GPU from this process.
func (f *gpuFacts) findings() report.Findings {
	if !f.present() {
		return nil
	}
	findings := slices.Concat(f.softwareFindings(), f.fileFindings(), f.maskFindings())
	if len(f.visible) == 0 && !f.withoutCgo() && !findings.Reach(report.Problem) {
		findings = append(findings, report.Finding{
			ID: "gpu-unusable", Severity: report.Problem, Title: "CUDA finds no usable GPU",
			Observed: f.errors(),
			Inferred: "The library, the device files and the environment look right, so the driver or the card is at fault.",
			Remedy:   "Look for NVRM in the kernel log. A machine with NVSwitch also needs nvidia-fabricmanager running.",
		})
	}
	return append(findings, f.modeFindings()...)
}

// errors returns what the two libraries said.
func (f *gpuFacts) errors() []string {
	sentences := []string{"CUDA lists " + report.Count(len(f.visible), "GPU") + "."}
	if f.cudaErr != nil {
		sentences[0] = "CUDA: " + f.cudaErr.Error() + "."
	}
	if f.nvmlErr != nil {
		sentences = append(sentences, "NVML: "+f.nvmlErr.Error()+".")
	}
	return sentences
}

func (f *gpuFacts) severity() report.Severity { return problemUnless(len(f.visible) > 0) }

func (f *gpuFacts) softwareFindings() report.Findings {
	finding := report.Finding{Severity: f.severity(), Observed: f.errors()}
	switch {
	case f.withoutCgo():
		finding.ID, finding.Severity, finding.Title = "gpu-no-cgo", report.Note, "This build cannot try the GPUs"
		finding.Inferred = "Only the device files and the environment were checked."
		finding.Remedy = "Build pinpool with CGO_ENABLED=1."
	case errors.Is(f.nvmlErr, gpu.ErrMismatch), errors.Is(f.cudaErr, cudrv.DriverMismatch):
		finding.ID, finding.Title = "gpu-mismatch", "The NVIDIA library does not match the kernel driver"
		finding.Observed = append(finding.Observed, report.If(f.kernelDriver != "", "The kernel driver is version "+f.kernelDriver+".")...)
		finding.Inferred = "The driver was upgraded without a reboot, or a library of another version is found first."
		finding.Remedy = "Reboot after an upgrade. Otherwise remove the stray libcuda or libnvidia-ml from LD_LIBRARY_PATH or the image."
	case !f.driverLoaded() && !f.anyFileShutOut():
		finding.ID, finding.Title = "gpu-no-driver", "The NVIDIA kernel driver is not loaded"
		finding.Observed = []string{"The PCI bus has " + report.Count(f.onBus, "NVIDIA GPU") + ", and /proc/driver/nvidia does not exist."}
		finding.Inferred = "The driver is not installed, or was not built for this kernel."
		finding.Remedy = "Run `modprobe nvidia` as root, and read the kernel log if that fails."
	case errors.Is(f.cudaErr, cudrv.ErrNoLibrary), errors.Is(f.cudaErr, cudrv.StubLibrary):
		finding.ID, finding.Title = "gpu-no-library", "The CUDA driver library is missing"
		finding.Inferred = "The machine has a GPU, but this process cannot load a real libcuda.so.1."
		finding.Remedy = "Install the driver's libraries, or start the container with `--gpus all`. " +
			"Check that LD_LIBRARY_PATH has their directory, and not the toolkit's stubs."
	default:
		return nil
	}
	return report.Findings{finding}
}

func (f *gpuFacts) fileFindings() report.Findings {
	const makeFiles = "Have root make them at boot, with `nvidia-modprobe -u -c 0` or nvidia-persistenced."
	// The driver makes its files, and some only when they are first needed.
	files := slices.DeleteFunc(slices.Clone(f.files), func(file DeviceFile) bool {
		return file.State == Missing && (!f.driverLoaded() || len(f.visible) > 0)
	})
	findings := deviceKind{
		idPrefix: "gpu", missingID: "gpu-no-device-files", what: "a GPU", ifMissing: " " + makeFiles,
		inferred: "CUDA leaves out the GPUs that it cannot open, and has none without nvidiactl and nvidia-uvm.",
	}.findings(files, f.severity())
	return append(findings, report.Finding{
		ID: "gpu-late-device-files", Severity: report.Warning, Title: "The GPU's device files were missing until now",
		Observed: report.If(len(f.created) > 0, "Starting the driver for this check made "+strings.Join(f.created, ", ")+"."),
		Inferred: "After each boot, jobs that may not make the files have no GPU until a process like this one has run.",
		Remedy:   makeFiles,
	}).Observed()
}

const unhide = "Unset CUDA_VISIBLE_DEVICES or list the GPUs in it, in whatever starts the process. " +
	"A scheduler sets it from the job's request, so ask for GPUs there."

func (f *gpuFacts) maskFindings() report.Findings {
	if f.mask == nil {
		return nil
	}
	noneListed := f.cudaErr == nil || errors.Is(f.cudaErr, cudrv.NoDevice) || errors.Is(f.cudaErr, cudrv.InvalidDevice)
	if !hidesAll(*f.mask) && (!noneListed || len(f.visible) >= len(f.inventory.GPUs)) {
		return nil
	}
	driver := fmt.Sprintf("The driver has %s, and CUDA shows %d.", report.Count(len(f.inventory.GPUs), "GPU"), len(f.visible))
	return report.Findings{{
		ID: "gpu-hidden", Severity: f.severity(), Title: "CUDA_VISIBLE_DEVICES hides GPUs",
		Observed: append([]string{fmt.Sprintf("CUDA_VISIBLE_DEVICES is %q.", *f.mask)}, report.If(len(f.inventory.GPUs) > 0, driver)...),
		Inferred: "CUDA shows only the GPUs that the variable lists, up to its first invalid entry. nvidia-smi ignores it and shows them all.",
		Remedy:   unhide,
	}}
}

// hidesAll reports whether a value of CUDA_VISIBLE_DEVICES names no GPU on any machine.
func hidesAll(mask string) bool {
	mask = strings.TrimSpace(mask)
	numbered := mask != "" && '0' <= mask[0] && mask[0] <= '9'
	return !numbered && !strings.HasPrefix(mask, "GPU-") && !strings.HasPrefix(mask, "MIG-")
}

func (f *gpuFacts) modeFindings() report.Findings {
	inMode := func(mode gpu.ComputeMode) (sentences []string) {
		for _, g := range f.inventory.GPUs {
			if g.ComputeMode == mode {
				sentences = append(sentences, fmt.Sprintf("The compute mode of GPU %d is %v.", g.Index, mode))
			}
		}
		return sentences
	}
	const remedy = "An administrator can change it with `nvidia-smi -c DEFAULT`."
	prohibited, severity := inMode(gpu.ComputeProhibited), report.Warning
	if len(prohibited) == len(f.inventory.GPUs) {
		severity = report.Problem
	}
	return report.Findings{{
		ID: "gpu-prohibited", Severity: severity, Title: "A GPU's compute mode allows no process",
		Observed: prohibited,
		Inferred: "CUDA lists the GPU but cannot make a context on it.", Remedy: remedy,
	}, {
		ID: "gpu-exclusive", Severity: report.Warning, Title: "A GPU's compute mode allows one process at a time",
		Observed: inMode(gpu.ComputeExclusive),
		Inferred: "A second process that uses the GPU is told that it is busy or unavailable.",
		Remedy:   "Give each process its own GPU, or run MPS. " + remedy,
	}}.Observed()
}
