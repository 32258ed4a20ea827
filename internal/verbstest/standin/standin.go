// Package standin runs tests on simulated RDMA cards. The code under test loads a libibverbs
// that this package builds, by the dlopen that it always uses, and finds the cards in a sysfs of this package's.
//
// The test runs in a child process. Its parent is the fabric: it keeps the queues, checks each verb as a
// driver would, and moves the bytes. It follows addresses and not pages, so unlike soft-RoCE it cannot show a stale registration.
package standin

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/rpc"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/Mellanox/rdmamap"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/rcache"
)

// Card is a device with one port.
type Card struct {
	Name    string
	Profile Profile
	Gbps    int // 100 by default
	Node    int

	NodeType string // as in sysfs; a channel adapter by default
	Hidden   bool   // it has no device file, as in a container that was given another
	DMABuf   bool
	// SlowNeighbours is how many times connecting a queue pair times out at first.
	SlowNeighbours int
	// SlowFlush has a queue pair that fails hold a shared buffer for that long, as in the middle of a frame.
	SlowFlush time.Duration
	// RefusedQueuePair is which of those that are asked for, from 1, meets a lack of memory, however often it is asked for.
	RefusedQueuePair int
	// Network tells cards apart that do not reach each other.
	Network int

	// A card with a LID is on InfiniBand, and its GID has the prefix Subnet, by default fe80::.
	LID, RouterLID uint16
	Subnet         string
	PKeys          []uint16 // 0xffff by default
	NeedsGRH       bool
}

//go:embed testdata/libibverbs.c
var source string

// variable names the directory of the library, the sockets and the sysfs.
const variable = "PINPOOL_STANDIN"

func init() {
	if dir := os.Getenv(variable); dir != "" {
		rdmamap.RdmaClassDir, rdmamap.RdmaUverbsDir, rdmamap.RdmaDeviceDir = dir+"/class", dir+"/uverbs", dir+"/dev"
		rdmamap.RdmaUmadDir, rdmamap.RdmaIbUcmDir = dir+"/none", dir+"/none"
	}
}

// Rerun runs the calling test again in a process that has the cards, takes over its result
// and returns nil. In that process it returns the fabric's controls.
func Rerun(t *testing.T, cards ...Card) *Controls {
	t.Helper()
	if os.Getenv(variable) != "" {
		c, err := Dial()
		check(t, err)
		return c
	}
	Start(t, cards...)
	testenv.Rerun(t, testenv.Confinement{})
	return nil
}

// Start gives the cards to the processes that t starts from now on. At the end it reports what they did that a real card would not survive.
func Start(t testing.TB, cards ...Card) {
	t.Helper()
	if os.Getenv("GUEST_ADDR") != "" {
		t.Skip("the guest is slow, and adds nothing to a simulated card")
	}
	if budget := rcache.MemlockBudget(); budget != 0 && budget < 1<<30 { // the cache heeds it, though nothing is pinned
		testenv.Need(t, testenv.Memlock, errors.New("RLIMIT_MEMLOCK is below 1 GiB"))
	}
	dir, err := os.MkdirTemp("", "standin") // the path of a socket is short
	check(t, err)
	t.Cleanup(func() { check(t, os.RemoveAll(dir)) })
	testenv.Need(t, "verbs-header", cmp.Or(canReachMemory(), build(dir)))
	f := newFabric(dir, cards)
	check(t, f.writeSysfs())

	verbs, err := net.Listen("unixpacket", dir+"/verbs")
	check(t, err)
	controls, err := net.Listen("unix", dir+"/controls")
	check(t, err)
	server := rpc.NewServer()
	check(t, errors.Join(server.Register(&Operator{f}), os.Chmod(dir, 0o755), os.Chmod(dir+"/verbs", 0o666)))
	go serve(verbs, f.serve)
	go serve(controls, func(c *net.UnixConn) { server.ServeConn(c) })
	t.Cleanup(func() {
		check(t, errors.Join(verbs.Close(), controls.Close()))
		f.mu.Lock()
		defer f.mu.Unlock()
		for _, fault := range f.faults {
			t.Errorf("the fabric says: %s", fault)
		}
	})
	t.Setenv(variable, dir)
	t.Setenv("LD_LIBRARY_PATH", dir)
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func build(dir string) error {
	if !ibv.Supported {
		return errors.New("without cgo no library is loaded")
	}
	cc := exec.Command("gcc", "-Wall", "-Werror", "-shared", "-fPIC", "-o", filepath.Join(dir, ibv.Library), "-xc", "-", "-lpthread")
	cc.Stdin = strings.NewReader(source)
	if out, err := cc.CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	return nil
}

func serve(l net.Listener, handle func(*net.UnixConn)) {
	for c, err := l.Accept(); err == nil; c, err = l.Accept() {
		go handle(c.(*net.UnixConn))
	}
}

func (f *fabric) writeSysfs() (err error) {
	write := func(path, text string) {
		path = filepath.Join(f.dir, path)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text+"\n"), 0o644))
	}
	err = os.MkdirAll(f.dir+"/class", 0o755)
	for i, c := range f.cards {
		dir, file := "devices/"+c.Name, fmt.Sprint("uverbs", i)
		port := dir + "/ports/1/"
		write("uverbs/"+file+"/ibdev", c.Name)
		if !c.Hidden {
			write("dev/"+file, "")
		}
		write(dir+"/node_type", cmp.Or(c.NodeType, "1: CA"))
		write(dir+"/device/numa_node", fmt.Sprint(c.Node))
		write(port+"state", map[bool]string{false: "4: ACTIVE", true: "1: DOWN"}[c.down])
		write(port+"rate", fmt.Sprintf("%d Gb/sec (4X)", c.Gbps))
		write(port+"link_layer", map[bool]string{false: "Ethernet", true: "InfiniBand"}[c.LID != 0])
		write(port+"gids/0", netip.AddrFrom16(c.gid).StringExpanded())
		write(port+"gid_attrs/types/0", map[bool]string{false: "RoCE v2", true: "IB/RoCE v1"}[c.LID != 0])
		for index, key := range c.PKeys {
			write(fmt.Sprint(port, "pkeys/", index), fmt.Sprintf("%#04x", key))
		}
		if e := os.Symlink(filepath.Join(f.dir, dir), filepath.Join(f.dir, "class", c.Name)); !os.IsExist(e) {
			err = errors.Join(err, e)
		}
	}
	return err
}
