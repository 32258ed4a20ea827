package auto

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
	"github.com/pinpool/pinpool/transport/verbs"
)

// contained dials from its own namespaces. Its TCP connections are sockets of the test's network, as if a bridge joined the two.
var contained = testenv.NewChild("contained", func(args []string) error {
	if hide := args[0]; hide != "" {
		if err := errors.Join(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""), unix.Mount("tmpfs", hide, "tmpfs", 0, "")); err != nil {
			return err
		}
	}
	next := uintptr(3)
	dialTCP = func(_ context.Context, address string) (net.Conn, error) {
		to, err := net.ResolveTCPAddr("tcp", address)
		if err == nil {
			err = unix.Connect(int(next), &unix.SockaddrInet4{Port: to.Port, Addr: [4]byte(to.IP.To4())})
		}
		file := os.NewFile(next, "socket")
		defer file.Close()
		if next++; err != nil {
			return nil, err
		}
		return net.FileConn(file)
	}
	ctx := context.Background()
	c, err := Dial(ctx, args[1], Config{Secret: secret})
	if err != nil {
		return err
	}
	fmt.Println(c.Link())
	return errors.Join(c.Send(ctx, 1, tt.Pattern(tt.Large, 1)), c.Close())
})

func TestAcrossNamespaces(t *testing.T) {
	testenv.NeedMounts(t)
	const all = unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID
	for name, c := range map[string]struct {
		namespaces uintptr
		hidesDir   bool
		want       transport.LinkKind
	}{
		"its own processes":            {unix.CLONE_NEWPID, false, transport.LinkShm},
		"its own files, as in one pod": {unix.CLONE_NEWNS | unix.CLONE_NEWPID, true, transport.LinkShm},
		"all its own but a volume":     {all, false, transport.LinkShm},
		"all its own":                  {all, true, transport.LinkTCP},
	} {
		t.Run(name, func(t *testing.T) {
			f, dir := fixture(t), tt.OpenDir(t, os.TempDir())
			l, err := Listen(loopback, Config{Secret: secret, SocketDir: dir, Verbs: verbs.Config{DeviceName: "none"}})
			f.Must(err)
			defer l.Close()
			cmd := contained.Command(t, testenv.Confinement{}, map[bool]string{true: dir}[c.hidesDir], l.Addr().String())
			if cmd.SysProcAttr == nil {
				cmd.SysProcAttr = new(syscall.SysProcAttr)
			}
			cmd.SysProcAttr.Cloneflags, cmd.SysProcAttr.Pdeathsig = c.namespaces, 0 // it cannot see its parent
			for range kinds {
				fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
				f.Must(err)
				socket := os.NewFile(uintptr(fd), "socket")
				defer socket.Close()
				cmd.ExtraFiles = append(cmd.ExtraFiles, socket)
			}
			var out []byte
			ended := f.Go(func() (err error) { out, err = cmd.CombinedOutput(); return err })
			conn := f.Accept(l)
			f.Expect(conn, 1, tt.Large, 1)
			if err := ended(); err != nil || conn.Link().Kind != c.want || c.want == transport.LinkTCP && !strings.Contains(string(out), "Config.SocketDir") {
				t.Errorf("the listener has %+v, and the dialler says %s (error: %v)", conn.Link(), out, err)
			}
		})
	}
}
