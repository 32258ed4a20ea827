package testenv

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	childVariable   = "PINPOOL_TEST_CHILD"
	rerunVariable   = "PINPOOL_TEST_RERUN"
	confineVariable = "PINPOOL_TEST_CONFINE"

	// This path works for a user who cannot enter the binary's directory.
	thisBinary = "/proc/self/exe"
)

// A confined child starts twice, because capabilities belong to threads and
// only exec hands one thread's to a whole process.
func init() {
	text := os.Getenv(confineVariable)
	if text == "" {
		return
	}
	_ = os.Unsetenv(confineVariable)
	var c Confinement
	err := json.Unmarshal([]byte(text), &c)
	if err == nil {
		err = c.Exec(thisBinary, os.Args)
	}
	exit(err)
}

func exit(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// A Child is a function of the test binary that runs as a process of its own.
//
//	var echo = testenv.NewChild("echo", func(args []string) error { ... })
//
//	func TestMain(m *testing.M) { testenv.Main(m) }
//
//	out, err := echo.Command(t, testenv.Confinement{}, "hello").Output()
type Child struct{ name string }

var children = map[string]func(args []string) error{}

// NewChild names a function for [Main] to find. Call it in the initializer of a
// package variable. If run fails, the child prints the error and exits with 1.
func NewChild(name string, run func(args []string) error) Child {
	if children[name] != nil {
		panic("testenv: two children are named " + name)
	}
	children[name] = run
	return Child{name}
}

// Main is the body of TestMain in a package that has children. In a child it
// runs the child's function and exits; otherwise it runs the tests.
func Main(m *testing.M) {
	if name := os.Getenv(childVariable); name != "" {
		_ = os.Unsetenv(childVariable)
		exit(children[name](os.Args[1:]))
	}
	m.Run()
}

// Command returns a command, not yet started, that runs the child. The process
// is killed when the test ends, or when the test binary dies.
func (ch Child) Command(t testing.TB, c Confinement, args ...string) *exec.Cmd {
	t.Helper()
	return command(t, c, childVariable+"="+ch.name, args)
}

// Rerun runs the calling test again in a confined process, takes over its
// result and returns true. In that process it returns false. It needs no [Main].
//
//	if testenv.Rerun(t, testenv.Confinement{Docker: true}) {
//		return
//	}
func Rerun(t *testing.T, c Confinement) bool {
	t.Helper()
	if os.Getenv(rerunVariable) == t.Name() {
		return false
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	args := []string{"-test.v", "-test.run=" + pattern, fmt.Sprint("-test.short=", testing.Short())}
	if deadline, ok := t.Deadline(); ok {
		// The child times out first, so that its stacks are shown.
		args = append(args, fmt.Sprint("-test.timeout=", time.Until(deadline)*9/10))
	}
	out, err := command(t, c, rerunVariable+"="+t.Name(), args).CombinedOutput()
	switch {
	case err == nil && bytes.Contains(out, []byte("--- SKIP: "+t.Name()+" (")):
		t.Skipf("in the confined process:\n%s", indent(out))
	case err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name()+" (")):
		t.Fatalf("in the confined process (%v):\n%s", err, indent(out))
	}
	t.Logf("in the confined process:\n%s", indent(out))
	return true
}

// indent keeps the child's "--- PASS" lines from being taken for the parent's.
func indent(out []byte) string {
	return "| " + strings.ReplaceAll(strings.TrimSpace(string(out)), "\n", "\n| ")
}

func command(t testing.TB, c Confinement, variable string, args []string) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), thisBinary, args...)
	cmd.Args[0] = os.Args[0]
	// The race detector would otherwise sleep for a second at every exit.
	cmd.Env = append(os.Environ(), variable, "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if c.OwnMounts {
		cmd.SysProcAttr.Unshareflags = syscall.CLONE_NEWNS
	}
	cmd.WaitDelay = 5 * time.Second
	if c.Unprivileged && c.UID == 0 {
		c.UID = spareUID() // the same for all children of this process
	}
	text, err := json.Marshal(c)
	if err != nil {
		t.Fatal(err)
	}
	if string(text) != "{}" {
		cmd.Env = append(cmd.Env, confineVariable+"="+string(text))
	}
	t.Cleanup(func() {
		if cmd.Process != nil {
			_ = cmd.Process.Kill()
		}
	})
	return cmd
}
