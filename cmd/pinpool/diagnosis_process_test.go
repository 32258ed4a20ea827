package main

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/testenv"
)

const onMainThread = "on-main-thread"

func init() {
	if slices.Contains(os.Args, onMainThread) {
		runtime.LockOSThread()
	}
}

// headless is a sender whose main thread ends, as by pthread_exit.
var headless = testenv.NewChild("headless", func(args []string) error {
	go func() {
		for status := ""; !strings.Contains(status, "zombie"); runtime.Gosched() { // the kernel has no event for it
			text, _ := os.ReadFile("/proc/self/status")
			status = string(text)
		}
		if err := mapAndLinger(args[1:]); err != nil {
			fmt.Println(err)
		}
		unix.Exit(0)
	}()
	_, _, errno := unix.Syscall(unix.SYS_EXIT, 0, 0, 0)
	return errno
})

func TestDiagnosisAfterTheMainThreadHasEnded(t *testing.T) {
	path := bufferFile(t, "/dev/shm")
	subject := headless.Command(t, unconfined, onMainThread, path, "rw")
	subject.Env = append(subject.Env, "UCX_TLS=headless")
	pid := startSubject(t, subject)
	diagnose(t, pinpool.Command(t, unconfined, "inspect", pid)).mentions(t, 0, "process "+pid, "shared memory", path)
	d := diagnose(t, pinpool.Command(t, unconfined, "doctor", "--pid", pid))
	d.mentions(t, 0, `there: "headless"`)
	if strings.Count(d.stdout, "there:") != 1 {
		t.Errorf("more differs:\n%s", d.stdout)
	}
}

func TestDiagnosisOfAZombie(t *testing.T) {
	zombie := idler.Command(t, unconfined)
	if err := zombie.Start(); err != nil {
		t.Fatal(err)
	}
	defer zombie.Wait() //nolint:errcheck // only its end matters
	if err := unix.Waitid(unix.P_PID, zombie.Process.Pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil); err != nil {
		t.Fatal(err)
	}
	diagnose(t, pinpool.Command(t, unconfined, "inspect", fmt.Sprint(zombie.Process.Pid))).mentions(t, exitFailure, "has exited")
}

var undumpable = testenv.NewChild("undumpable", func([]string) error {
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return err
	}
	return linger()
})

func TestDiagnosisOfOnesOwnProcessThatIsNotDumpable(t *testing.T) {
	user := testenv.Confinement{Unprivileged: true, UID: nobody}
	pid := startSubject(t, undumpable.Command(t, user))
	for _, args := range [][]string{{"inspect", pid}, {"doctor", "--pid", pid}} {
		d := diagnose(t, pinpool.Command(t, user, args...))
		d.mentions(t, exitFailure, "not dumpable", "run as root")
		if strings.Contains(d.stderr, "run as its user") {
			t.Errorf("%v: %s", args, d.stderr)
		}
	}
}

// Root in a container has few capabilities.
func TestDiagnosisAsRootWithoutPtrace(t *testing.T) {
	testenv.NeedRoot(t)
	pid := startSubject(t, idler.Command(t, testenv.Confinement{Unprivileged: true}))
	runtime.LockOSThread() // for good: a child inherits this thread's bounds
	for _, capability := range []uintptr{unix.CAP_SYS_PTRACE, unix.CAP_SYS_ADMIN, unix.CAP_PERFMON} {
		testenv.Need(t, testenv.Root, unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0))
	}
	diagnose(t, pinpool.Command(t, unconfined, "inspect", pid)).mentions(t, exitFailure, "root lacks CAP_SYS_PTRACE")
}
