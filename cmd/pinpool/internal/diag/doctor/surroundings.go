package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
)

// relevantVariables are the only ones that are kept. An environment also holds
// secrets, and reports get pasted in public.
var relevantVariables = []string{
	"CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_MPS_PIPE_DIRECTORY",
	"LD_LIBRARY_PATH", "LD_PRELOAD", "UCX_TLS", "UCX_NET_DEVICES", "NCCL_IB_HCA", "NCCL_IB_DISABLE",
}

// surroundings is what a process has from whatever started it.
type surroundings struct {
	*proc.Process
	cgroup devicePolicy
	limits cgroupLimits

	// Only the process's user and root can read the rest. If privateErr is set, it is empty.
	privateErr error
	variables  map[string]string
	files      map[string]DeviceFile // judged by their modes and the cgroup, without opening them
}

func readSurroundings(p *proc.Process) *surroundings {
	s := &surroundings{Process: p, cgroup: readDevicePolicy(p), limits: readLimits(p), variables: map[string]string{}, files: map[string]DeviceFile{}}
	environ, err := p.Read("environ")
	if err != nil {
		s.privateErr = err
		return s
	}
	for pair := range strings.SplitSeq(environ, "\x00") {
		if name, value, _ := strings.Cut(pair, "="); slices.Contains(relevantVariables, name) {
			s.variables[name] = value
		}
	}
	root := p.Path("root")
	for _, path := range findFiles(root, slices.Concat(gpuFilePatterns, rdmaFilePatterns)) {
		var stat unix.Stat_t
		if unix.Stat(root+path, &stat) == nil {
			s.files[path] = DeviceFile{path, s.judge(&stat), ownerOf(&stat)}
		}
	}
	return s
}

// fileID returns the user or group by which files are opened.
func (s *surroundings) fileID(key string) uint32 {
	ids := s.IDs(key)
	if len(ids) == 0 {
		return ^uint32(0)
	}
	return ids[len(ids)-1]
}

func (s *surroundings) judge(stat *unix.Stat_t) FileState {
	mode := stat.Mode
	switch {
	case stat.Uid == s.fileID("Uid"):
		mode >>= 6
	case stat.Gid == s.fileID("Gid") || slices.Contains(s.IDs("Groups"), stat.Gid):
		mode >>= 3
	}
	switch {
	case mode&0o6 != 0o6 && !s.Capable(unix.CAP_DAC_OVERRIDE):
		return NoPermission
	case s.cgroup.denies(stat.Rdev):
		return CgroupDenies
	}
	return Usable
}

func (s *surroundings) file(path string) DeviceFile {
	return cmp.Or(s.files[path], DeviceFile{Path: path, State: Missing})
}

// canOpenLike reports whether the process can open a device file that differs from path at most in its number.
func (s *surroundings) canOpenLike(path string) bool {
	const digits = "0123456789"
	return slices.ContainsFunc(slices.Collect(maps.Values(s.files)), func(f DeviceFile) bool {
		return f.State == Usable && strings.TrimRight(f.Path, digits) == strings.TrimRight(path, digits)
	})
}

func (s *surroundings) user() string {
	id := fmt.Sprint(s.fileID("Uid"))
	if u, err := user.LookupId(id); err == nil {
		return id + " (" + u.Username + ")"
	}
	return id
}

func (s *surroundings) groups() string {
	ids := append(s.IDs("Groups"), s.fileID("Gid"))
	slices.Sort(ids)
	var names []string
	for _, id := range slices.Compact(ids) {
		name := fmt.Sprint(id)
		if g, err := user.LookupGroupId(name); err == nil {
			name += " (" + g.Name + ")"
		}
		names = append(names, name)
	}
	return strings.Join(names, ", ")
}

func (s *surroundings) capabilities() string {
	var names []string
	for _, c := range []struct {
		bit  int
		name string
	}{{unix.CAP_IPC_LOCK, "IPC_LOCK"}, {unix.CAP_SYS_NICE, "SYS_NICE"}, {unix.CAP_SYS_PTRACE, "SYS_PTRACE"}} {
		if s.Capable(c.bit) {
			names = append(names, c.name)
		}
	}
	return cmp.Or(strings.Join(names, ", "), "none that matter")
}

func (s *surroundings) seccomp() string {
	if mode := s.Status("Seccomp"); mode == "" || mode == "0" {
		return "none"
	}
	return "filtered"
}

func (s *surroundings) namespace(kind string) string {
	link, _ := os.Readlink(s.Path("ns/" + kind)) // a kernel may lack a kind
	return link
}

func (s *surroundings) variable(name string) string {
	if value, set := s.variables[name]; set {
		return strconv.Quote(value)
	}
	return "not set"
}
