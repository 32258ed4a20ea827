package shm

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// In these tests another program takes the place of a sender whose message has
// not been fetched. It has other bytes at the same address, and the sender's
// socket stays open, so the receiver gets no warning.

// atFixedAddress returns a pattern at an address that every process has free.
func atFixedAddress(seed int) ([]byte, error) {
	hint := unsafe.Add(unsafe.Pointer(nil), 0x3f_0000_0000)
	p, err := unix.MmapPtr(-1, 0, hint, tt.Large, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED_NOREPLACE)
	if err != nil {
		return nil, err
	}
	return tt.Fill(unsafe.Slice((*byte)(p), tt.Large), seed), nil
}

var impostor = tt.NewRole("impostor", impersonate)

func impersonate(a *tt.Actor) error {
	_, err := atFixedAddress(2)
	a.Say("impostor", err)
	a.AwaitCue()
	return nil
}

// afterExec is set in the environment of the sender's second program.
const afterExec = "PINPOOL_TEST_AFTER_EXEC"

// keeperFD is a socket whose queue keeps descriptors open.
const keeperFD = 3

var offerThenExec = tt.NewRole("offer then exec", func(a *tt.Actor) error {
	if os.Getenv(afterExec) != "" {
		return impersonate(a)
	}
	c, err := a.Dial()
	if err != nil {
		return err
	}
	src, err := atFixedAddress(1)
	if err != nil {
		return err
	}
	if _, err := c.StartSend(1, transport.Bytes(src)); err != nil {
		return err
	}
	for fd := keeperFD + 1; fd < 64; fd++ {
		if kind, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE); kind == unix.SOCK_SEQPACKET {
			if err := unix.Sendmsg(keeperFD, []byte{0}, unix.UnixRights(fd), nil, 0); err != nil {
				return err
			}
		}
	}
	a.Say("offered")
	a.AwaitCue()
	environment, err := os.ReadFile("/proc/self/environ") // still names this role
	if err != nil {
		return err
	}
	return syscall.Exec("/proc/self/exe", os.Args, strings.Split(string(environment)+afterExec+"=1", "\x00"))
})

// abandonedOffer returns a sender that waits for its cue, and a function that
// checks this side once an impostor has the sender's process id.
func abandonedOffer(f *tt.Fixture) (sender *tt.Child, check func()) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	f.Must(err)
	ours, theirs := os.NewFile(uintptr(ends[0]), "keeper"), os.NewFile(uintptr(ends[1]), "keeper")
	defer theirs.Close()
	sender, c := f.Connect(offerThenExec, tt.Script{Prepare: func(cmd *exec.Cmd) { cmd.ExtraFiles = []*os.File{theirs} }})
	sender.Says("offered")
	return sender, func() {
		got := make([]byte, tt.Large)
		recv := f.StartRecv(c, 1, got)
		f.StaysActive(recv)
		f.StaysActive(recv)
		f.Must(ours.Close())
		status, err := recv.Wait(f.Ctx)
		f.Is("the receive", err, transport.ErrPeerLost)
		if status.Len != tt.Large || status.Fallback == nil {
			f.Errorf("the receiver has not tried to fetch: %+v", status)
		}
		if string(got) != string(make([]byte, tt.Large)) {
			f.Error("the buffer holds the impostor's bytes")
		}
	}
}

func TestPeerRunsAnotherProgram(t *testing.T) {
	needCrossMemory(t)
	sender, check := abandonedOffer(plain.Fixture(t))
	sender.Cue()
	sender.Says("impostor <nil>")
	check()
}

func TestProcessIDIsReused(t *testing.T) {
	needCrossMemory(t)
	if rerunInContainer(t) {
		return
	}
	// Where the kernel gives a pidfd, the sender's death ends the connection before that.
	openPidfd = func(*socket, int) (int, error) { return noFD, unix.ENOSYS }
	f := plain.Fixture(t)
	sender, check := abandonedOffer(f)
	sender.Kill()
	f.Eventually(func() error { // a new thread may take the id first
		f.Must(os.WriteFile("/proc/sys/kernel/ns_last_pid", fmt.Append(nil, sender.PID()-1), 0))
		child := f.Start(impostor, tt.Script{})
		child.Says("impostor <nil>")
		if child.PID() != sender.PID() {
			child.Kill()
			return fmt.Errorf("the impostor has the id %d, want %d", child.PID(), sender.PID())
		}
		return nil
	})
	check()
}
