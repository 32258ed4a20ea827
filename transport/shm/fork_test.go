package shm

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// lifelineFD is the first of a command's ExtraFiles.
const lifelineFD = 3

// forkIdler makes a process that holds this one's descriptors until its lifeline
// gives a byte or ends. It has one thread, so it must not enter the runtime.
//
//go:nosplit
//go:norace
//go:nocheckptr
func forkIdler(b *byte) syscall.Errno {
	pid, _, errno := syscall.RawSyscall(syscall.SYS_CLONE, uintptr(syscall.SIGCHLD), 0, 0)
	if errno != 0 || pid != 0 {
		return errno
	}
	// The test reads its child's output to the end.
	_, _, _ = syscall.RawSyscall(syscall.SYS_CLOSE, 1, 0, 0)
	_, _, _ = syscall.RawSyscall(syscall.SYS_CLOSE, 2, 0, 0)
	_, _, _ = syscall.RawSyscall(syscall.SYS_READ, lifelineFD, uintptr(unsafe.Pointer(b)), 1)
	_, _, errno = syscall.RawSyscall(syscall.SYS_EXIT_GROUP, 0, 0, 0)
	return errno
}

func sendAndFork(a *tt.Actor, c *transport.Conn) error {
	if err := c.Send(a.Ctx, 1, tt.Pattern(tt.Small, 1)); err != nil {
		return err
	}
	if errno := forkIdler(new(byte)); errno != 0 {
		return os.NewSyscallError("clone", errno)
	}
	a.Say("forked")
	a.AwaitCue()
	return nil
}

var (
	forkingClient = tt.NewClient("forking client", sendAndFork)
	forkingServer = tt.NewRole("forking server", func(a *tt.Actor) error {
		l, err := a.Transport.Listen(a.Address, transport.Config{HandshakeTimeout: tt.Patience})
		if err != nil {
			return err
		}
		a.Say("listening")
		c, err := l.Accept(a.Ctx)
		if err != nil {
			return err
		}
		return sendAndFork(a, c)
	})
)

func TestKilledPeerIsLostThoughItsForkLives(t *testing.T) {
	for name, connect := range map[string]func(*tt.Fixture, tt.Script) (*tt.Child, *transport.Conn){
		"client": func(f *tt.Fixture, script tt.Script) (*tt.Child, *transport.Conn) {
			return f.Connect(forkingClient, script)
		},
		"server": func(f *tt.Fixture, script tt.Script) (*tt.Child, *transport.Conn) {
			script.Address = f.Transport.Address(f.T)
			server := f.Start(forkingServer, script)
			server.Says("listening")
			c, err := f.Transport.Dial(f.Ctx, script.Address, transport.Config{HandshakeTimeout: tt.Patience})
			f.Must(err)
			f.Cleanup(func() { _ = c.Close() })
			return server, c
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachSetting(t, func(setting *tt.Transport, t *testing.T) { losesForkedPeer(setting.Fixture(t), connect) }, plain, copyOnly)
		})
	}
}

func losesForkedPeer(f *tt.Fixture, connect func(*tt.Fixture, tt.Script) (*tt.Child, *transport.Conn)) {
	theirs, lifeline, err := os.Pipe()
	f.Must(err)
	defer lifeline.Close()
	peer, c := connect(f, tt.Script{Prepare: func(cmd *exec.Cmd) { cmd.ExtraFiles = []*os.File{theirs} }})
	f.Must(theirs.Close())
	peer.Says("forked")
	recv, send := f.StartRecv(c, 2, nil), f.StartSend(c, 2, tt.Pattern(tt.Large, 2))
	f.StaysActive(recv)

	// Nobody reaps the peer yet, so its process id stays in use.
	f.Must(syscall.Kill(peer.PID(), syscall.SIGKILL))
	limit := allow(f, time.Second)
	for _, r := range []transport.Request{recv, send} {
		if _, err := r.Wait(f.Ctx); !errors.Is(err, transport.ErrPeerLost) {
			f.Fatalf("within %v of the peer's death, a request gives %v, want %v", limit, err, transport.ErrPeerLost)
		}
	}
	f.Expect(c, 1, tt.Small, 1)
	f.Must(c.Close())

	peer.Kill()
	_, err = lifeline.Write([]byte{0})
	f.Is("writing to the fork, which has to be alive", err, nil)
}
