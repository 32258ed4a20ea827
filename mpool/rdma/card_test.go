package rdma_test

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/internal/verbstest"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/rcache"
)

var check = verbstest.Check

// fill writes bytes that depend on seed into b, and returns b.
func fill(b []byte, seed int) []byte {
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(b)
	return b
}

type queue struct {
	*ibv.QueuePair
	completions *ibv.Completions
}

// queueOn makes a queue pair, and a route that lacks only the peer's number.
func queueOn(t *testing.T, d *rdma.Device) (queue, ibv.Route) {
	t.Helper()
	port, domain := d.Info().Ports[0], ibv.Domain{Pointer: d.PD()}
	state, err := domain.Port(port.Number)
	check(t, err)
	route := ibv.Route{Port: port.Number, Global: true, MTU: 1024, MaxReads: 1, PeerLID: state.LID}
	for gid := range port.GIDs() {
		if route.GIDIndex, route.PeerGID = gid.Index, gid.Addr.As16(); gid.Routable() {
			break
		}
	}
	var q queue
	q.completions, err = domain.NewCompletions(2, 0)
	check(t, err)
	q.QueuePair, err = domain.NewQueuePair(ibv.QueueConfig{Port: port.Number, Completions: q.completions, Sends: 1, MaxPieces: 1, PeerMay: access.RemoteRead})
	check(t, err)
	t.Cleanup(func() { check(t, errors.Join(q.Close(), q.completions.Close())) })
	return q, route
}

// card reads registered memory as the device sees it, through a queue pair that
// is connected to itself. It is of no use after a read has failed.
type card struct {
	queue   queue
	device  *rdma.Device
	landing rdma.Buffer
}

func newCard(t *testing.T, d *rdma.Device) *card {
	t.Helper()
	c := &card{device: d, landing: alloc(t, newPool(t, d, rdma.PoolConfig{}), 1<<20)}
	var route ibv.Route
	c.queue, route = queueOn(t, d)
	route.PeerQPN = c.queue.Number()
	check(t, c.queue.Connect(route))
	return c
}

func local(b []byte, mr rdma.MR) ibv.Local {
	return ibv.Local{Addr: rcache.RangeOf(b).Addr, Len: uint32(len(b)), Key: mr.LKey()}
}

func (c *card) copy(to ibv.Local, from []byte, mr rdma.MR) error {
	err := c.queue.Post([]ibv.Work{{
		Op: ibv.Read, Flags: ibv.Signalled, Count: 1, Local: [ibv.MaxPieces]ibv.Local{to},
		Remote: ibv.Remote{Addr: uint64(rcache.RangeOf(from).Addr), Key: mr.RKey()},
	}})
	var done []ibv.Completion
	for buf := make([]ibv.Completion, 1); err == nil && len(done) == 0; runtime.Gosched() {
		done, err = c.queue.completions.Poll(buf)
	}
	if err == nil && done[0].Status != ibv.Success {
		err = fmt.Errorf("the read ended with: %v", done[0].Status)
	}
	return err
}

// compare fails unless the device finds in mr what b holds now.
func (c *card) compare(b []byte, mr rdma.MR) error {
	landing := c.landing.Bytes()[:len(b)]
	if err := c.copy(local(landing, c.landing.MR()), b, mr); err != nil {
		return err
	}
	if !bytes.Equal(landing, b) {
		return errors.New("the device sees other bytes than the address holds")
	}
	return nil
}

// use is compare with a key from the cache.
func (c *card) use(b []byte) error {
	h, err := c.device.Cache().Acquire(b, access.RemoteRead)
	if err != nil {
		return err
	}
	defer h.Release()
	return c.compare(b, h.Key())
}

func newPool(t *testing.T, d *rdma.Device, cfg rdma.PoolConfig) *rdma.Pool {
	t.Helper()
	p, err := rdma.NewPool(d, cfg)
	check(t, err)
	t.Cleanup(func() { check(t, p.Close()) })
	return p
}

func alloc(t *testing.T, p *rdma.Pool, size int) rdma.Buffer {
	t.Helper()
	b, err := p.Alloc(size)
	check(t, err)
	t.Cleanup(b.Free)
	return b
}

func acquire(t *testing.T, d *rdma.Device, b []byte, flags access.Flags) rdma.MR {
	t.Helper()
	h, err := d.Cache().Acquire(b, flags)
	check(t, err)
	t.Cleanup(h.Release)
	return h.Key()
}

// readerProgram compiles testdata/reader.c, unless that was done outside a slow guest.
func readerProgram(t *testing.T) string {
	if path := os.Getenv("PINPOOL_VERBS_READER"); path != "" {
		return path
	}
	path := filepath.Join(t.TempDir(), "reader")
	out, err := exec.Command("gcc", "-o", path, "testdata/reader.c", "-libverbs").CombinedOutput()
	if err != nil {
		testenv.Need(t, testenv.Verbs, fmt.Errorf("%w: %s", err, out))
	}
	return path
}

func TestIndependentProgramReadsOurMemory(t *testing.T) {
	const size = 100_001
	d := verbstest.Open(t, rdma.Config{})
	pooled := alloc(t, newPool(t, d, rdma.PoolConfig{Remote: access.RemoteRead}), size)
	buffers := map[string][]byte{
		"heap":      fill(make([]byte, size), 1),
		"anonymous": fill(verbstest.Anonymous(t, size+3)[3:], 2),
		"pool":      fill(pooled.Bytes(), 3),
	}
	if !verbstest.PinsForWrite() {
		path := verbstest.File(t, "/dev/shm", fill(make([]byte, size), 4))
		buffers["read-only"] = verbstest.Map(t, path, unix.PROT_READ, unix.MAP_SHARED)
	}

	q, route := queueOn(t, d)
	reader := exec.CommandContext(t.Context(), readerProgram(t), d.Info().Name, fmt.Sprint(route.GIDIndex), fmt.Sprint(q.Number()))
	reader.Stderr = os.Stderr
	requests, err := reader.StdinPipe()
	check(t, err)
	pipe, err := reader.StdoutPipe()
	check(t, err)
	check(t, reader.Start())
	answers := bufio.NewReader(pipe)
	_, err = fmt.Fscanln(answers, &route.PeerQPN)
	check(t, err)
	check(t, q.Connect(route))

	for name, b := range buffers {
		mr := pooled.MR()
		if name != "pool" {
			mr = acquire(t, d, b, access.RemoteRead)
		}
		fmt.Fprintln(requests, rcache.RangeOf(b).Addr, mr.RKey(), size)
		got := make([]byte, size)
		if _, err := io.ReadFull(answers, got); err != nil || !bytes.Equal(got, b) {
			t.Fatalf("%s: the program read other bytes (error: %v)", name, err)
		}
	}
	check(t, errors.Join(requests.Close(), reader.Wait()))
}
