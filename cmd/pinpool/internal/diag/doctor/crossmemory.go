package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
)

// A process can always read itself, and Yama lets it read its descendants. So
// the trial starts this program again and has the child read the parent, which
// takes the same permission as two ranks of a job need. The child prints what it
// read, and exits with the error number.
const readParentVariable = "PINPOOL_DOCTOR_READ_PARENT"

const marker = "read by the child"

func init() {
	if addr, err := strconv.ParseUint(os.Getenv(readParentVariable), 16, 64); err == nil {
		got := make([]byte, len(marker))
		local := []unix.Iovec{{Base: &got[0], Len: uint64(len(got))}}
		_, err := unix.ProcessVMReadv(os.Getppid(), local, []unix.RemoteIovec{{Base: uintptr(addr), Len: len(got)}}, 0)
		errno, _ := errors.AsType[unix.Errno](err)
		fmt.Print(string(got))
		unix.Exit(int(errno)) // not os.Exit, in which the race detector sleeps
	}
}

func tryCrossMemory() (string, error) {
	cmd := exec.Command("/proc/self/exe")
	cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%x", readParentVariable, uintptr(unsafe.Pointer(unsafe.StringData(marker)))))
	out, err := cmd.Output()
	switch {
	case string(out) == marker:
		return "another process read this one", nil
	case len(out) != len(marker) || cmd.ProcessState.ExitCode() <= 0:
		return "", fmt.Errorf("the second process of the trial failed: %w", cmp.Or(err, errors.New("it read other bytes")))
	}
	err = os.NewSyscallError("process_vm_readv", unix.Errno(cmd.ProcessState.ExitCode()))
	if scope := proc.Attribute("/proc/sys/kernel/yama/ptrace_scope"); errors.Is(err, unix.EPERM) && scope != "" && scope != "0" {
		err = fmt.Errorf("%w; kernel.yama.ptrace_scope is %s", err, scope)
	}
	return "", err
}
