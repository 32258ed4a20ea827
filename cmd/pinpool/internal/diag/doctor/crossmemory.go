package doctor

import (
	"bytes"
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
// takes the same permission as two ranks of a job need.
const readParentVariable = "PINPOOL_DOCTOR_READ_PARENT"

const marker = "read by the child"

func init() {
	if addr, err := strconv.ParseUint(os.Getenv(readParentVariable), 16, 64); err == nil {
		fmt.Print(readParent(uintptr(addr)))
		unix.Exit(0) // not os.Exit, in which the race detector sleeps
	}
}

// readParent returns what is at addr, or the error's text.
func readParent(addr uintptr) string {
	got := make([]byte, len(marker))
	local := []unix.Iovec{{Base: &got[0], Len: uint64(len(got))}}
	if _, err := unix.ProcessVMReadv(os.Getppid(), local, []unix.RemoteIovec{{Base: addr, Len: len(got)}}, 0); err != nil {
		return "process_vm_readv: " + err.Error()
	}
	return string(got)
}

func tryCrossMemory() (string, error) {
	cmd := exec.Command("/proc/self/exe")
	cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%x", readParentVariable, uintptr(unsafe.Pointer(unsafe.StringData(marker)))))
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("the second process of the trial failed: %w", err)
	}
	if bytes.Equal(out, []byte(marker)) {
		return "another process read this one", nil
	}
	failure := string(out)
	if scope := proc.Attribute("/proc/sys/kernel/yama/ptrace_scope"); scope != "" && scope != "0" {
		failure += "; kernel.yama.ptrace_scope is " + scope
	}
	return "", errors.New(failure)
}
