package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/internal/testenv"
)

var unconfined testenv.Confinement

// A diagnosis is how a run of inspect or doctor ended.
type diagnosis struct {
	code           int
	stdout, stderr string
}

func diagnose(t *testing.T, cmd *exec.Cmd) diagnosis {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return diagnosis{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// diagnoseJSON runs a command with --json, and returns its report.
func diagnoseJSON[R any](t *testing.T, cmd *exec.Cmd) (rep R) {
	t.Helper()
	cmd.Args = append(cmd.Args, "--json")
	d := diagnose(t, cmd)
	if err := json.Unmarshal([]byte(d.stdout), &rep); err != nil || d.code != 0 && d.code != exitFindings {
		t.Fatalf("%v: %+v", err, d)
	}
	return rep
}

// mentions checks the text of a report, however it is wrapped.
func (d diagnosis) mentions(t *testing.T, code int, phrases ...string) {
	t.Helper()
	text := strings.Join(strings.Fields(d.stdout+d.stderr), " ")
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("no %q in:\n%s%s", phrase, d.stdout, d.stderr)
		}
	}
	if d.code != code {
		t.Errorf("exit code %d, want %d:\n%s%s", d.code, code, d.stdout, d.stderr)
	}
}

func findByID(findings report.Findings, id string) (report.Finding, bool) {
	for _, f := range findings {
		if f.ID == id {
			return f, true
		}
	}
	return report.Finding{}, false
}

func wantFinding(t *testing.T, findings report.Findings, id string, severity report.Severity, observed string) {
	t.Helper()
	f, _ := findByID(findings, id)
	if f.Severity != severity || !strings.Contains(strings.Join(f.Observed, " "), observed) || f.Inferred == "" || f.Remedy == "" {
		t.Errorf("want the %s %s that observes %q, got %+v", severity, id, observed, findings)
	}
}

func wantNoFinding(t *testing.T, findings report.Findings, id string) {
	t.Helper()
	if f, found := findByID(findings, id); found {
		t.Errorf("unexpected finding %+v", f)
	}
}

// linger tells the test that a child is ready to be looked at, and waits.
func linger() error {
	fmt.Println("ready")
	_, err := io.Copy(io.Discard, os.Stdin)
	return err
}

var idler = testenv.NewChild("idler", func([]string) error { return linger() })

// startSubject starts a child that lingers, and returns its id.
func startSubject(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	if _, err := cmd.StdinPipe(); err != nil {
		t.Fatal(err)
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	cmd.Stderr = cmd.Stdout
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	if line, err := bufio.NewReader(stdout).ReadString('\n'); line != "ready\n" {
		t.Fatalf("the child said %q, %v", line, err)
	}
	return fmt.Sprint(cmd.Process.Pid)
}

func TestDiagnosisFailsInOneLine(t *testing.T) {
	for args, want := range map[string]struct {
		code   int
		phrase string
	}{
		"inspect 99999999":                          {exitFailure, "there is no process 99999999"},
		"doctor --pid 99999999":                     {exitFailure, "there is no process 99999999"},
		"inspect --maps /no/such\x1bfile":           {exitFailure, `/no/such\x1bfile: no such file`},
		"inspect --maps /":                          {exitFailure, "is a directory"},
		"inspect --file /dev/null":                  {exitFailure, "not a regular file"},
		"inspect":                                   {exitFailure, "standard input: it is empty"},
		fmt.Sprint("inspect ", os.Getpid(), " 0x1"): {exitFailure, "no mapping contains the address 0x1"},
		"inspect maps.txt":                          {exitUsage, "not a process id"},
		"inspect 1 a b":                             {exitUsage, "at most one"},
		"inspect 1 --file a":                        {exitUsage, "--file takes no process"},
		"inspect 1 --fail-on all":                   {exitUsage, "want problem"},
		"doctor 1":                                  {exitUsage, "--pid"},
	} {
		d := diagnose(t, pinpool.Command(t, unconfined, strings.Fields(args)...))
		d.mentions(t, want.code, want.phrase)
		if d.stdout != "" || strings.Count(d.stderr, "\n") != 1 {
			t.Errorf("%s: not one line: %+v", args, d)
		}
	}
}

func TestDiagnosisWithoutPermission(t *testing.T) {
	testenv.NeedRoot(t)
	pid, user := fmt.Sprint(os.Getpid()), testenv.Confinement{Unprivileged: true}
	diagnose(t, pinpool.Command(t, user, "inspect", pid)).mentions(t, exitFailure, "no permission to look into process "+pid, "run as its user")
	diagnose(t, pinpool.Command(t, user, "doctor", "--pid", pid)).mentions(t, exitFailure, "no permission", "there: 0 (root)")
}

func openTerminal(t *testing.T) (screen, terminal *os.File) {
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	testenv.Need(t, "terminal", err)
	t.Cleanup(func() { _ = screen.Close() })
	if err := unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0); err != nil {
		t.Fatal(err)
	}
	fd, _, errno := unix.Syscall(unix.SYS_IOCTL, screen.Fd(), unix.TIOCGPTPEER, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
	if errno != 0 {
		testenv.Need(t, "terminal", errno)
	}
	return screen, os.NewFile(fd, "terminal")
}

func TestDiagnosisColoursOnlyATerminal(t *testing.T) {
	for noColour, want := range map[string]bool{"": true, "1": false} {
		screen, terminal := openTerminal(t)
		cmd := pinpool.Command(t, unconfined, "inspect")
		cmd.Env = append(cmd.Env, "TERM=xterm", "NO_COLOR="+noColour)
		cmd.Stdin, cmd.Stdout = strings.NewReader(savedReadOnly), terminal
		_ = cmd.Run() // it finds a problem
		_ = terminal.Close()
		if text, _ := io.ReadAll(screen); strings.Contains(string(text), "\x1b[1;31mPROBLEM") != want || len(text) == 0 {
			t.Errorf("NO_COLOR=%s: %q", noColour, text)
		}
	}
}
