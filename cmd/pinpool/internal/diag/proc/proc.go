// Package proc reads what /proc says about a process, without stopping or
// changing it.
package proc

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/diag/report"
)

// A Process is a running process as it was when opened.
type Process struct {
	PID    int
	dir    string
	status map[string]string
	limits string
}

// Self opens this process.
func Self() (*Process, error) { return open(os.Getpid(), "/proc/self") }

// Open opens a process by its id.
func Open(pid int) (*Process, error) { return open(pid, fmt.Sprint("/proc/", pid)) }

func open(pid int, dir string) (*Process, error) {
	p := &Process{PID: pid, dir: dir, status: map[string]string{}}
	status, err := p.Read("status")
	if err != nil {
		return nil, p.Explain(err)
	}
	for line := range strings.Lines(status) {
		key, value, _ := strings.Cut(line, ":")
		p.status[key] = strings.TrimSpace(value)
	}
	if strings.HasPrefix(p.status["State"], "Z") {
		return nil, fmt.Errorf("process %d has exited", pid)
	}
	p.limits, _ = p.Read("limits") // some sandboxes lack it
	return p, nil
}

// Explain turns a failure to read one of the process's files into one line for a user.
func (p *Process) Explain(err error) error {
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("no permission to look into process %d; run as its user or as root", p.PID)
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ESRCH):
		return fmt.Errorf("there is no process %d; if it is in a container, give its id as ps shows it here", p.PID)
	}
	return fmt.Errorf("process %d: %w", p.PID, err)
}

// Path returns the path of one of the process's files in /proc.
func (p *Process) Path(name string) string { return p.dir + "/" + name }

// Read returns the text of one of those files.
func (p *Process) Read(name string) (string, error) {
	text, err := os.ReadFile(p.Path(name))
	return string(text), err
}

// Status returns a field of the status file, such as "Name", or "".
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
	effective, _ := strconv.ParseUint(p.status["CapEff"], 16, 64)
	users, err := p.Read("uid_map")
	return effective&(1<<capability) != 0 && (err != nil || strings.Contains(users, " 4294967295"))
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
func Kernel() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only on a bad pointer
	return unix.ByteSliceToString(name.Release[:])
}

// Attribute returns the trimmed text of a small file in /proc or /sys, or "".
func Attribute(path string) string {
	text, _ := os.ReadFile(path)
	return strings.TrimSpace(string(text))
}
