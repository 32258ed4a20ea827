package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/inspect"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/transport/shm"
)

// receiver takes two messages at a socket, and keeps the connection.
var receiver = testenv.NewChild("receiver", func(args []string) error {
	ctx := context.Background()
	listener, err := shm.Listen(args[0], shm.Config{})
	if err != nil {
		return err
	}
	fmt.Println("ready")
	conn, err := listener.Accept(ctx)
	for i := 0; i < 2 && err == nil; i++ {
		_, err = conn.Recv(ctx, 1, make([]byte, bufferBytes))
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	return linger()
})

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

// inspectAReceiver checks a process that has received from a file and from a pool.
func inspectAReceiver(t *testing.T) {
	socket, path := filepath.Join(t.TempDir(), "socket"), bufferFile(t, "/dev/shm")
	pid := startSubject(t, receiver.Command(t, unconfined, socket))
	f := must(os.OpenFile(path, os.O_RDWR, 0))(t)
	defer f.Close()
	mapped := must(unix.Mmap(int(f.Fd()), 0, bufferBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))(t)
	defer unix.Munmap(mapped) //nolint:errcheck // it is a whole mapping
	pool := must(mpool.New(mpool.Config{}))(t)
	defer pool.Close()
	pooled := must(pool.Alloc(bufferBytes))(t)
	defer pooled.Free()
	conn := must(shm.Dial(t.Context(), socket, shm.Config{}))(t)
	defer conn.Close()
	if err := errors.Join(conn.Send(t.Context(), 1, mapped), conn.Send(t.Context(), 1, pooled.Bytes())); err != nil {
		t.Fatal(err)
	}

	for _, args := range [][]string{{pid}, {pid, path}, {pid, "memfd:pinpool"}, {"--maps", "/proc/" + pid + "/maps"}} {
		rep := diagnoseJSON[inspect.Report](t, pinpool.Command(t, unconfined, append([]string{"inspect"}, args...)...))
		wantFinding(t, rep.Findings, "peer-view", report.Note, "read-only")
		for _, f := range rep.Findings {
			if f.Severity != report.Note && f.ID != "memlock" { // a low limit counts where there is a card
				t.Errorf("%v: %+v", args, f)
			}
		}
	}
	diagnose(t, pinpool.Command(t, unconfined, "inspect", pid)).mentions(t, 0, path)
}

func TestInspectAReceiver(t *testing.T) { inspectAReceiver(t) }

func TestInspectAReceiverWithVerbs(t *testing.T) {
	needVerbs(t)
	inspectAReceiver(t)
}

func TestReadOnlyMemoryWithoutRDMAIsAWarning(t *testing.T) {
	if len(rdma.List()) > 0 {
		t.Skip("this machine has an RDMA device; TestInspectWithVerbs covers it")
	}
	path := bufferFile(t, "/dev/shm")
	pid := startSubject(t, sender.Command(t, unconfined, path, "ro"))
	for _, args := range [][]string{{"inspect", pid}, {"inspect", pid, path}} {
		diagnose(t, pinpool.Command(t, unconfined, args...)).mentions(t, 0, "WARNING: Read-only shared memory", "no active RDMA device", "would cost when")
	}
}

// onOverlay mounts an overlay whose upper layer is in the directory that is its
// second argument, or else in a tmpfs, and maps a file in it. The first is a directory to work in.
var onOverlay = testenv.NewChild("on-overlay", func(args []string) error {
	if err := errors.Join(unix.Mount("layers", args[0], "tmpfs", 0, "size=9m"), os.Chdir(args[0])); err != nil {
		return err
	}
	upper := filepath.Join(args[1], "upper")
	if err := errors.Join(
		os.Mkdir("lower", 0o755), os.Mkdir("merged dir", 0o755), os.Mkdir(upper, 0o755), os.Mkdir(upper+".work", 0o755),
		os.WriteFile("lower/buffer", bufferContents(), 0o644),
		unix.Mount("overlay", "merged dir", "overlay", 0, "lowerdir=lower,upperdir="+upper+",workdir="+upper+".work"),
	); err != nil {
		fmt.Println("unsupported:", err)
		return nil
	}
	return mapAndLinger([]string{"merged dir/buffer", "rw"})
})

func TestInspectLooksThroughAnOverlay(t *testing.T) {
	needMountNamespace(t)
	findings := func(t *testing.T, upper func() string) report.Findings {
		probe, subject := onOverlay.Command(t, unconfined, t.TempDir(), upper()), onOverlay.Command(t, unconfined, t.TempDir(), upper())
		probe.SysProcAttr.Unshareflags, subject.SysProcAttr.Unshareflags = unix.CLONE_NEWNS, unix.CLONE_NEWNS
		if out := string(must(probe.Output())(t)); strings.HasPrefix(out, "unsupported") {
			testenv.Need(t, "overlay", errors.New(out))
		}
		return diagnoseJSON[inspect.Report](t, pinpool.Command(t, unconfined, "inspect", startSubject(t, subject), "/buffer")).Findings
	}
	t.Run("tmpfs", func(t *testing.T) {
		wantNoFinding(t, findings(t, func() string { return "" }), "disk-file")
	})
	t.Run("disk", func(t *testing.T) {
		wantFinding(t, findings(t, func() string {
			dir := must(os.MkdirTemp(diskDirectory(t), "pinpool-test-"))(t)
			t.Cleanup(func() { _ = os.RemoveAll(dir) })
			return dir
		}), "disk-file", report.Warning, "/buffer")
	})
}
