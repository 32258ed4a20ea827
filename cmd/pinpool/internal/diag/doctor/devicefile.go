package doctor

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
)

// A FileState says whether a process can open a device file.
type FileState string

// The states.
const (
	Usable       FileState = "usable"
	Missing      FileState = "missing"
	NoPermission FileState = "no permission"
	CgroupDenies FileState = "denied by cgroup"
	NoDriver     FileState = "no device behind it"
)

// A DeviceFile is a file in /dev that this process tried to open.
type DeviceFile struct {
	Path  string    `json:"path"`
	State FileState `json:"state"`
	Owner string    `json:"owner,omitempty"` // such as "mode 0660, user 0, group 44"
}

func tryDeviceFile(path string) DeviceFile {
	f := DeviceFile{Path: path, State: NoDriver}
	var stat unix.Stat_t
	if unix.Stat(path, &stat) == nil {
		f.Owner = ownerOf(&stat)
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	switch {
	case err == nil:
		f.State = Usable
		_ = unix.Close(fd)
	case errors.Is(err, unix.ENOENT):
		f.State = Missing
	case errors.Is(err, unix.EACCES):
		f.State = NoPermission
	case errors.Is(err, unix.EPERM): // the mode allowed it
		f.State = CgroupDenies
	}
	return f
}

func ownerOf(stat *unix.Stat_t) string {
	return fmt.Sprintf("mode %04o, user %d, group %d", stat.Mode&0o777, stat.Uid, stat.Gid)
}

// observeFiles returns a sentence for each file in a state.
func observeFiles(files []DeviceFile, state FileState) (sentences []string) {
	for _, f := range files {
		switch {
		case f.State != state:
		case state == Missing:
			sentences = append(sentences, f.Path+" does not exist.")
		default:
			sentences = append(sentences, fmt.Sprintf("%s (%s) cannot be opened: %s.", f.Path, f.Owner, state))
		}
	}
	return sentences
}

// A deviceKind words the findings about device files that cannot be opened.
type deviceKind struct {
	idPrefix, missingID string
	what, inferred      string
	ifMissing           string // a remedy besides provideFiles
}

func (s deviceKind) findings(files []DeviceFile, severity report.Severity) report.Findings {
	finding := func(state FileState, id, title, remedy string) report.Finding {
		return report.Finding{ID: id, Severity: severity, Title: title, Observed: observeFiles(files, state), Inferred: s.inferred, Remedy: remedy}
	}
	return report.Findings{
		finding(Missing, s.missingID, "The device files of "+s.what+" are missing", provideFiles+s.ifMissing),
		finding(NoPermission, s.idPrefix+"-permission", "No permission to open "+s.what, grantPermission),
		finding(CgroupDenies, s.idPrefix+"-cgroup", "A cgroup denies "+s.what, grantInCgroup),
	}.Observed()
}

// problemUnless is for a device that is shut out. Machines have spare ones, and a job often gets only some on purpose.
func problemUnless(anotherWorks bool) report.Severity {
	if anotherWorks {
		return report.Note
	}
	return report.Problem
}

const (
	grantPermission = "Add the user to the group that owns the files, or change their mode with a udev rule. " +
		"A service gets groups from SupplementaryGroups= in its unit, and only when it restarts."
	grantInCgroup = "Ask the scheduler for the device (`--gres=gpu:1` in Slurm), give it to the container, " +
		"or add DeviceAllow= to the systemd unit."
	provideFiles = "Give a container the files (`--gpus all`, `--device /dev/infiniband`), and take PrivateDevices= out of a service's unit."
)

// The device files that libraries open. Others in /dev/infiniband are left
// alone: opening issm, for one, changes the state of a port.
var (
	gpuFilePatterns  = []string{"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia[0-9]*"}
	rdmaFilePatterns = []string{"/dev/infiniband/uverbs*", rdmaCMFile}
)

// Only programs that connect through librdmacm need rdmaCMFile. Verbs works without it.
const rdmaCMFile = "/dev/infiniband/rdma_cm"

// findFiles returns the paths, as seen from root, that match any pattern.
func findFiles(root string, patterns []string) []string {
	var paths []string
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(root + pattern) // the patterns are valid
		for _, match := range matches {
			paths = append(paths, strings.TrimPrefix(match, root))
		}
	}
	slices.Sort(paths)
	return paths
}
