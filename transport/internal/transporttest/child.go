package transporttest

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/transport"
)

// Role is what a child process does, with any registered transport.
type Role struct{ child testenv.Child }

// Script is all that a child is told.
type Script struct {
	Address string
	Kind    Kind
	Size    int
	Seed    int
	// OnCue makes a client wait for Child.Cue after it has dialed.
	OnCue bool
	// Confinement and Prepare set up the process.
	Confinement testenv.Confinement `json:"-"`
	Prepare     func(*exec.Cmd)     `json:"-"`
}

// Actor is a child process's view of its test.
type Actor struct {
	Script
	*Store
	Transport *Transport      `json:"-"`
	Ctx       context.Context `json:"-"`

	cues *bufio.Scanner
}

// NewRole names a function that a child can run. Call it in the initializer of
// a package variable.
func NewRole(name string, play func(*Actor) error) Role {
	return Role{testenv.NewChild("role "+name, func(args []string) error {
		a := &Actor{Transport: transports[args[0]], Ctx: context.Background(), cues: bufio.NewScanner(os.Stdin)}
		if err := json.Unmarshal([]byte(args[1]), a); err != nil {
			return err
		}
		return play(a)
	})}
}

// NewClient is NewRole for a child that dials, plays and closes.
func NewClient(name string, play func(*Actor, *transport.Conn) error) Role {
	return NewRole(name, func(a *Actor) error {
		c, err := a.Dial()
		if err != nil {
			return err
		}
		if a.OnCue {
			a.AwaitCue()
		}
		if err := play(a, c); err != nil {
			return err
		}
		return c.Close()
	})
}

// Dial connects to the script's address.
func (a *Actor) Dial() (*transport.Conn, error) {
	return a.Transport.Dial(a.Ctx, a.Address, patient(transport.Config{}))
}

// Say sends a line to Child.Hear.
func (a *Actor) Say(values ...any) { _, _ = fmt.Fprintln(os.Stdout, values...) }

// AwaitCue waits for Child.Cue.
func (a *Actor) AwaitCue() { a.cues.Scan() }

// Child is a process that plays a role. It is killed when the test ends.
type Child struct {
	f     *Fixture
	cmd   *exec.Cmd
	cues  io.Writer
	out   *os.File
	lines *bufio.Scanner
}

// Start starts a child.
func (f *Fixture) Start(role Role, script Script) *Child {
	f.Helper()
	c, err := f.TryStart(role, script)
	f.Must(err)
	return c
}

// TryStart is Start where the machine may refuse.
func (f *Fixture) TryStart(role Role, script Script) (*Child, error) {
	f.Helper()
	text, err := json.Marshal(Actor{Script: script, Store: f.Store})
	f.Must(err)
	c := &Child{f: f, cmd: role.child.Command(f.T, script.Confinement, f.Transport.Name, string(text))}
	c.cues, err = c.cmd.StdinPipe()
	f.Must(err)
	out, said, err := os.Pipe()
	f.Must(err)
	defer said.Close()
	c.out, c.lines = out, bufio.NewScanner(out)
	c.cmd.Stdout, c.cmd.Stderr = said, said
	if script.Prepare != nil {
		script.Prepare(c.cmd)
	}
	if err := c.cmd.Start(); err != nil {
		_ = out.Close()
		return nil, err
	}
	f.Cleanup(func() {
		if c.cmd.ProcessState == nil {
			c.Kill()
		}
	})
	return c, nil
}

// Connect starts a child that dials, and returns this end of its connection.
func (f *Fixture) Connect(role Role, script Script) (*Child, *transport.Conn) {
	f.Helper()
	l := f.Listen(transport.Config{})
	defer l.Close()
	script.Address = l.Addr().String()
	return f.Start(role, script), f.Accept(l)
}

// PID is the child's process id.
func (c *Child) PID() int { return c.cmd.Process.Pid }

// Cue lets the child go on from Actor.AwaitCue.
func (c *Child) Cue() {
	c.f.Helper()
	_, err := io.WriteString(c.cues, "\n")
	c.f.Must(err)
}

// Hear returns the child's next line.
func (c *Child) Hear() string {
	c.f.Helper()
	c.f.Must(c.out.SetReadDeadline(time.Now().Add(Patience)))
	if !c.lines.Scan() {
		c.f.Fatalf("the child says no more (%v)", c.lines.Err())
	}
	return c.lines.Text()
}

// Says checks the child's next line.
func (c *Child) Says(want string) {
	c.f.Helper()
	if got := c.Hear(); got != want {
		c.f.Fatalf("the child says %q, want %q", got, want)
	}
}

// Stop returns when SIGSTOP has stopped all of the child.
func (c *Child) Stop() {
	c.f.Helper()
	c.f.Must(c.cmd.Process.Signal(syscall.SIGSTOP))
	// A thread in munmap may be waiting for the cache's watcher, which has stopped.
	// It then goes no further either, but the kernel never reports the stop.
	for start := time.Now(); time.Since(start) < time.Second/4; time.Sleep(50 * time.Microsecond) {
		var info unix.Siginfo
		c.f.Must(unix.Waitid(unix.P_PID, c.PID(), &info, unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT|unix.WNOHANG, nil))
		if info.Signo != 0 {
			return
		}
	}
}

// Resume undoes Stop.
func (c *Child) Resume() {
	c.f.Helper()
	c.f.Must(c.cmd.Process.Signal(syscall.SIGCONT))
}

// Kill returns when SIGKILL has ended the child, which must not have failed before.
func (c *Child) Kill() {
	c.f.Helper()
	_ = c.cmd.Process.Kill()
	if said, err := c.reap(); c.cmd.ProcessState.ExitCode() > 0 || strings.Contains(said, "DATA RACE") {
		c.f.Errorf("the child failed (%v):\n%s", err, said)
	}
}

// Succeeds waits for the child, which has to end well.
func (c *Child) Succeeds() {
	c.f.Helper()
	c.f.Must(c.Wait())
}

// Wait waits for the child, and returns its last words if it has failed.
func (c *Child) Wait() error {
	said, err := c.reap()
	if err != nil {
		return fmt.Errorf("the child failed (%w):\n%s", err, said)
	}
	return nil
}

func (c *Child) reap() (said string, err error) {
	// SIGQUIT makes a child that hangs show where.
	defer time.AfterFunc(Patience, func() { _ = c.cmd.Process.Signal(syscall.SIGQUIT) }).Stop()
	defer c.out.Close()
	_ = c.out.SetReadDeadline(time.Time{})
	var lines []string
	for c.lines.Scan() {
		lines = append(lines, c.lines.Text())
	}
	return strings.Join(lines, "\n"), c.cmd.Wait()
}
