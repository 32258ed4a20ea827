// Package proc reads what /proc says about a process, without stopping or
// changing it.
package proc

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
)

// A Process is a running process as it was when opened.
type Process struct {
	PID     int
	Command string

	dir    string // of a thread that is alive
	status map[string]string
	limits string
}

// Self opens this process.
func Self() (*Process, error) { return open(os.Getpid(), "/proc/self") }

// Open opens a process by its id.
func Open(pid int) (*Process, error) { return open(pid, fmt.Sprint("/proc/", pid)) }

func open(pid int, dir string) (*Process, error) {
	p := &Process{PID: pid}
	if err := p.lookThrough(dir); err != nil {
		return nil, p.Explain(err)
	}
	p.Command = p.status["Name"]
	// A process outlives its main thread, whose files are then empty. Any other's will do.
	if !p.hasMemory() {
		threads, _ := filepath.Glob(dir + "/task/*") // the pattern is valid
		if !slices.ContainsFunc(threads, func(dir string) bool { return p.lookThrough(dir) == nil && p.hasMemory() }) {
			return nil, fmt.Errorf("process %d has exited, or is a kernel thread", pid)
		}
	}
	p.limits, _ = p.Read("limits") // some sandboxes lack it
	return p, nil
}

func (p *Process) lookThrough(dir string) error {
	p.dir, p.status = dir, map[string]string{}
	status, err := p.Read("status")
	for line := range strings.Lines(status) {
		key, value, _ := strings.Cut(line, ":")
		p.status[key] = strings.TrimSpace(value)
	}
	return err
}

func (p *Process) hasMemory() bool { return p.status["VmSize"] != "" }

// Explain turns a failure to read one of the process's files into one line for a user.
func (p *Process) Explain(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("no permission to look into process %d: %s", p.PID, p.whyDenied())
	}
	if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("process %d: %w", p.PID, err)
	}
	if _, err := unix.Getpgid(p.PID); err == nil && len(p.status) == 0 {
		return fmt.Errorf("process %d exists, but /proc does not show it; if that is mounted with hidepid, run as root", p.PID)
	}
	return fmt.Errorf("there is no process %d; if it is in a container, give its id as ps shows it here", p.PID)
}

// whyDenied goes through the kernel's conditions for reading another process.
func (p *Process) whyDenied() string {
	self, err := Self()
	var file unix.Stat_t
	if err != nil || unix.Stat(p.Path("status"), &file) != nil || len(p.IDs("Uid")) < 2 {
		return "/proc hides it; run as root"
	}
	differs := func(key string, own int) bool {
		return slices.ContainsFunc(p.IDs(key), func(id uint32) bool { return int(id) != own })
	}
	switch {
	case self.capabilities("CapEff")&(1<<unix.CAP_SYS_PTRACE) != 0 && os.Geteuid() == 0:
	case os.Geteuid() == 0:
		return "root lacks CAP_SYS_PTRACE here; grant it, as `--cap-add SYS_PTRACE` does for Docker"
	case file.Uid != p.IDs("Uid")[1]: // the kernel gives such a process's files to root
		return "it is not dumpable, which shuts out its own user too. A process gets so by prctl(PR_SET_DUMPABLE), " +
			"by changing its user, or from a setuid or unreadable program; run as root"
	case differs("Uid", os.Geteuid()):
		return "it is another user's; run as its user or as root"
	case differs("Gid", os.Getegid()):
		return "it runs with another group; run with that group or as root"
	case p.capabilities("CapPrm")&^self.capabilities("CapEff") != 0:
		return "it has capabilities that this shell lacks; run as root"
	}
	return "a user namespace or a security module such as AppArmor stands between it and this shell; run where it runs, or as root on the host"
}

// Path returns the path of one of the process's files in /proc.
func (p *Process) Path(name string) string { return p.dir + "/" + name }

// Read returns the text of one of those files.
func (p *Process) Read(name string) (string, error) {
	text, err := os.ReadFile(p.Path(name))
	return string(text), err
}

// Status returns a field of the status file, such as "Seccomp", or "".
func (p *Process) Status(key string) string { return p.status[key] }

// IDs returns the numbers in the status field "Uid", "Gid" or "Groups".
func (p *Process) IDs(key string) []uint32 {
	var ids []uint32
	for field := range strings.FieldsSeq(p.status[key]) {
		if id, err := strconv.ParseUint(field, 10, 32); err == nil {
			ids = append(ids, uint32(id))
		}
	}
	return ids
}

// Capable reports whether the process has a capability over the whole machine.
// Those of root in a user namespace do not count.
func (p *Process) Capable(capability int) bool {
	users, err := p.Read("uid_map")
	return p.capabilities("CapEff")&(1<<capability) != 0 && (err != nil || strings.Contains(users, " 4294967295"))
}

func (p *Process) capabilities(key string) uint64 {
	set, _ := strconv.ParseUint(p.status[key], 16, 64)
	return set
}

// A Limit is a number of bytes, or Unlimited.
type Limit uint64

// Unlimited is no limit.
const Unlimited = ^Limit(0)

func (l Limit) String() string {
	if l == Unlimited {
		return "unlimited"
	}
	return report.Bytes(uint64(l))
}

// Limit returns a soft limit by its name in the limits file, such as "locked
// memory". One that cannot be read is Unlimited.
func (p *Process) Limit(name string) Limit {
	_, rest, _ := strings.Cut(p.limits, "Max "+name)
	soft, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
	if n, err := strconv.ParseUint(soft, 10, 64); err == nil {
		return Limit(n)
	}
	return Unlimited
}

// Lockable returns how much memory the process may pin.
func (p *Process) Lockable() Limit {
	if p.Capable(unix.CAP_IPC_LOCK) {
		return Unlimited
	}
	return p.Limit("locked memory")
}

// RaiseMemlock is the remedy for a low limit on locked memory.
const RaiseMemlock = "Raise the limit where the process is started: `ulimit -l unlimited` in a shell (allowed by memlock in " +
	"/etc/security/limits.conf), LimitMEMLOCK=infinity in the systemd unit of the service or batch daemon, or `--ulimit memlock=-1` for Docker."

// Kernel returns the release of the running kernel.
func Kernel() string { return Attribute("/proc/sys/kernel/osrelease") }

// Attribute returns the trimmed text of a small file in /proc or /sys, or "".
func Attribute(path string) string {
	text, _ := os.ReadFile(path)
	return strings.TrimSpace(string(text))
}
