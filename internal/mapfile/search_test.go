package mapfile

import (
	"errors"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/procmap"
	"github.com/pinpool/pinpool/internal/testenv"
)

// hide leaves a mapped file only one descriptor, whose number no guess reaches.
func hide(t *testing.T) (fd int, m access.Mapping) {
	f, m := mapNewFile(t)
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 100)
	must(t, err, f.Close(), os.Remove(m.Path))
	return fd, m
}

func (f *finder) finds(t *testing.T, m access.Mapping) bool {
	fd, err := f.find(m)
	if errors.Is(err, ErrNotFound) {
		return false
	}
	must(t, err, unix.Close(fd))
	return true
}

func TestOldNoteGivesNoOtherFile(t *testing.T) {
	f := newFinder()
	fd, m := hide(t)
	defer unix.Close(fd)
	if !f.finds(t, m) {
		t.Fatal("not found")
	}
	other, _ := mapNewFile(t)
	must(t, unix.Dup3(int(other.Fd()), fd, unix.O_CLOEXEC))
	if f.finds(t, m) {
		t.Error("found at a number that another file has now")
	}
}

func TestLostFileIsLookedForAgain(t *testing.T) {
	f := newFinder()
	fd, m := hide(t)
	sockets, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(t, err)
	defer unix.Close(sockets[0])
	defer unix.Close(sockets[1])
	must(t, unix.Sendmsg(sockets[0], []byte{0}, unix.UnixRights(fd), nil, 0), unix.Close(fd))
	if f.finds(t, m) {
		t.Fatal("found without a descriptor")
	}

	control := make([]byte, unix.CmsgSpace(4))
	_, _, _, _, err = unix.Recvmsg(sockets[1], make([]byte, 1), control, unix.MSG_CMSG_CLOEXEC)
	messages, parseErr := unix.ParseSocketControlMessage(control)
	must(t, err, parseErr)
	received, err := unix.ParseUnixRights(&messages[0])
	must(t, err, unix.Dup3(received[0], fd, unix.O_CLOEXEC), unix.Close(received[0]))
	defer unix.Close(fd)

	f.scanned = f.scanned.Add(-rescanAfter)
	for deadline := time.Now().Add(rescanAfter / 2); !f.finds(t, m); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("still lost")
		}
	}
}

func TestShortageIsNotRemembered(t *testing.T) {
	if testenv.Rerun(t, testenv.Confinement{}) {
		return
	}
	fd, m := hide(t)
	defer unix.Close(fd)
	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit), unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Max: limit.Max}))
	_, openErr := Open(m, false)
	_, _, holdErr := Hold(m)
	multigrain()
	filesystem := procmap.Filesystem(m.Device)
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))

	if !errors.Is(openErr, unix.EMFILE) || !errors.Is(holdErr, unix.EMFILE) || probedMultigrain.Load() != nil || filesystem != m.Filesystem {
		t.Errorf("Open: %v; Hold: %v; multigrain: %v; file system: %q", openErr, holdErr, probedMultigrain.Load(), filesystem)
	}
	f, err := Open(m, false)
	must(t, err, f.Close())
}
