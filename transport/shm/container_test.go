package shm

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// inContainer gives a process its own users, process ids and mounts. It is root there.
func inContainer(cmd *exec.Cmd) {
	cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWUSER | unix.CLONE_NEWPID | unix.CLONE_NEWNS
	cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
	cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
}

var mountTmpfs = tt.NewRole("mount tmpfs", func(a *tt.Actor) error { return unix.Mount("", a.ShmDir, "tmpfs", 0, "") })

func needContainers(f *tt.Fixture) {
	f.Helper()
	child, err := f.TryStart(mountTmpfs, tt.Script{Prepare: inContainer})
	if err == nil {
		err = child.Wait()
	}
	testenv.Need(f, testenv.Namespaces, err)
}

// rerunInContainer is testenv.Rerun for a container.
func rerunInContainer(t *testing.T) bool {
	t.Helper()
	if os.Getpid() == 1 {
		return false
	}
	needContainers(plain.Fixture(t))
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.v", "-test.timeout=3m", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	cmd.SysProcAttr = new(syscall.SysProcAttr)
	inContainer(cmd)
	if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()+" (") {
		t.Fatalf("in the container (%v):\n%s", err, strings.ReplaceAll(string(out), "---", "|"))
	}
	return true
}

// receiveKind listens for one child that plays tt.SendKind, and says what it saw.
var receiveKind = tt.NewRole("receive kind", func(a *tt.Actor) error {
	l, err := Listen(a.Address, Config{})
	if err != nil {
		return err
	}
	a.Say("listening")
	c, err := l.Accept(a.Ctx)
	if err != nil {
		return err
	}
	a.Say(c.Peer().PID)
	got := make([]byte, tt.Large)
	for i := range 4 {
		r, err := c.StartRecv(1, transport.Bytes(got))
		if err != nil {
			return err
		}
		status, err := r.Wait(a.Ctx)
		if err == nil && i == 0 {
			a.Say(status.Path)
			err = tt.Verify(got, tt.Large, 1)
		}
		if err != nil {
			return err
		}
	}
	return errors.Join(c.Close(), l.Close())
})

func TestPeersInTwoContainers(t *testing.T) {
	needContainers(plain.Fixture(t))
	for name, confinement := range map[string]testenv.Confinement{"hidden": {}, "hidden and denied": noCrossMemory} {
		for _, kind := range []tt.Kind{tt.Heap, tt.Pool, tt.ShmReadOnly} {
			t.Run(name+"/"+string(kind), func(t *testing.T) {
				f := plain.Fixture(t)
				script := tt.Script{Address: socketPath(t), Kind: kind, Confinement: confinement, Prepare: inContainer}
				server := f.Start(receiveKind, script)
				server.Says("listening")
				client := f.Start(tt.SendKind, script)
				server.Says("-1")
				server.Says(denied.Path(kind).String())
				client.Says(denied.Path(kind).String())
				client.Succeeds()
				server.Succeeds()
			})
		}
	}
}

// The sender knows from the handshake that the peer cannot read it, and says what to do.
func TestDenialIsExplained(t *testing.T) {
	needCrossMemory(t)
	f := plain.Fixture(t)
	_, c := f.Connect(tt.Echo, tt.Script{Kind: tt.Heap, Size: tt.Large, Confinement: noCrossMemory})
	status := f.Wait(f.StartSend(c, 1, tt.Pattern(tt.Large, 1)))
	if status.Path != transport.PathPipelined || !errors.Is(status.Fallback, unix.EPERM) ||
		!strings.Contains(status.Fallback.Error(), "process_vm_readv") {
		t.Errorf("the status is %+v", status)
	}
	got := make([]byte, tt.Large)
	if back := f.Wait(f.StartRecv(c, 1, got)); back.Path != transport.PathCrossMemory {
		t.Errorf("the other direction has the status %+v", back)
	}
	f.Must(tt.Verify(got, tt.Large, 1))
}

func TestFullDevShm(t *testing.T) {
	if rerunInContainer(t) {
		return
	}
	if err := unix.Mount("", "/dev/shm", "tmpfs", 0, "size=64k"); err != nil {
		t.Fatal(err)
	}
	f := plain.Fixture(t)
	sparse, err := os.CreateTemp(f.ShmDir, "")
	f.Must(err)
	defer sparse.Close()
	f.Must(sparse.Truncate(tt.Large))
	holes, err := unix.Mmap(int(sparse.Fd()), 0, tt.Large, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	f.Must(err)
	f.Is("filling /dev/shm", os.WriteFile(f.ShmDir+"/ballast", make([]byte, 1<<20), 0o600), unix.ENOSPC)

	for _, setting := range []*tt.Transport{plain, pushing, copyOnly} {
		f := setting.Fixture(t)
		child, c := f.Connect(tt.SendKind, tt.Script{Kind: tt.Pool})
		f.ExpectKind(child, c, setting.Path(tt.Pool))

		a, b := f.Pair()
		for _, size := range []int{tt.Small, tt.Large} {
			recv := f.StartRecv(b, 1, make([]byte, size))
			f.Is("a send from holes", a.Send(f.Ctx, 1, holes[:size]), transport.ErrFault)
			recv.Free()
			f.StartSend(a, 2, f.Buffer(tt.Pool, size, 1).Bytes)
			_, err := b.Recv(f.Ctx, 2, holes[:size])
			f.Is("a receive into holes", err, transport.ErrFault)
		}
		f.Works(a, b)
	}
}

var dialWithSmallFiles = tt.NewRole("dial with small files", func(a *tt.Actor) error {
	if err := unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 4096, Max: 4096}); err != nil {
		return err
	}
	if _, err := a.Dial(); !errors.Is(err, unix.EFBIG) {
		return errors.Join(errors.New("dialing does not report the limit"), err)
	}
	return nil
})

func TestNoRoomForARing(t *testing.T) {
	f := plain.Fixture(t)
	f.Start(dialWithSmallFiles, tt.Script{Address: f.Listen(transport.Config{}).Addr().String()}).Succeeds()
}

func TestOutOfDescriptors(t *testing.T) {
	needCrossMemory(t)
	if testenv.Rerun(t, testenv.Confinement{}) {
		return
	}
	f := plain.Fixture(t)
	l, rejected := f.ListenForRejects(transport.Config{})
	sender := f.Start(tt.SendKind, tt.Script{Address: l.Addr().String(), Kind: tt.Pool, OnCue: true})
	c := f.Accept(l)
	late := f.Start(dialOnCue, tt.Script{Address: l.Addr().String()})

	var limit unix.Rlimit
	f.Must(unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	f.Must(unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: limit.Max}))
	sender.Cue()
	status := f.ExpectKind(sender, c, transport.PathCrossMemory)
	if !errors.Is(status.Fallback, errNoDescriptors) {
		t.Errorf("the reason is %v", status.Fallback)
	}
	late.Cue()
	f.Is("the listener's complaint", rejected(), unix.EMFILE)
	f.Must(unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	f.Accept(l)
	late.Succeeds()
}

var dialOnCue = tt.NewRole("dial on cue", func(a *tt.Actor) error {
	a.AwaitCue()
	_, err := a.Dial()
	return err
})
