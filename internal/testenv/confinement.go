package testenv

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Confinement takes facilities away from a process and its children. The zero
// value takes nothing.
type Confinement struct {
	// Docker denies what Docker's default seccomp profile does, as far as it
	// matters here: userfaultfd, io_uring, the NUMA calls, pidfd_getfd, mounts
	// and new namespaces.
	Docker bool `json:",omitempty"`
	// Deny lists further system calls, such as unix.SYS_PROCESS_VM_READV, that
	// fail with EPERM.
	Deny []uintptr `json:",omitempty"`
	// NoProcmapQuery makes that ioctl fail, as it does before Linux 6.11.
	NoProcmapQuery bool `json:",omitempty"`
	// OwnMounts gives the process a mount namespace, so that what it mounts ends
	// with it. See [NeedMounts].
	OwnMounts bool `json:"-"`
	// Memlock, if not zero, is the limit on locked bytes. It binds root too.
	Memlock uint64 `json:",omitempty"`
	// Unprivileged makes root become an ordinary user. Other users stay who they are.
	Unprivileged bool `json:",omitempty"`
	// UID is that user and its group. Zero picks one that other tests are
	// unlikely to have, since io_uring adds up locked memory by user.
	UID int `json:",omitempty"`
}

func spareUID() int { return 20000 + os.Getpid()%40000 }

// Exec replaces this process with a confined program. It returns only on
// failure, and the process should then exit.
func (c Confinement) Exec(path string, argv []string) error {
	runtime.LockOSThread()
	for _, step := range []func() error{c.limitMemlock, c.dropUser, c.installFilter} {
		if err := step(); err != nil {
			return fmt.Errorf("testenv: confine %s: %w", path, err)
		}
	}
	return fmt.Errorf("testenv: run %s: %w", path, syscall.Exec(path, argv, os.Environ()))
}

func (c Confinement) limitMemlock() error {
	if c.Memlock == 0 {
		return nil
	}
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
		return os.NewSyscallError("getrlimit", err)
	}
	err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: c.Memlock, Max: c.Memlock})
	if err != nil && c.Memlock < limit.Max { // an already tighter limit may stay
		return os.NewSyscallError("setrlimit", err)
	}
	if os.Geteuid() != 0 {
		return nil
	}
	return os.NewSyscallError("drop CAP_IPC_LOCK", unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_IPC_LOCK, 0, 0, 0))
}

func (c Confinement) dropUser() error {
	if !c.Unprivileged || os.Geteuid() != 0 {
		return nil
	}
	id := cmp.Or(c.UID, spareUID())
	if err := syscall.Setgroups(nil); err != nil {
		return os.NewSyscallError("setgroups", err)
	}
	if err := syscall.Setgid(id); err != nil {
		return os.NewSyscallError("setgid", err)
	}
	if err := syscall.Setuid(id); err != nil {
		return os.NewSyscallError("setuid", err)
	}
	// Changing the user clears the signal that ends a child with its parent.
	return os.NewSyscallError("prctl", unix.Prctl(unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL), 0, 0, 0))
}
