package cuda_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool/cuda"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/shm"
)

const (
	controlTag transport.Tag = iota
	dataTag
)

type action int

const (
	receive  action = iota // messages, and check the last against Seed
	send                   // messages of pattern Seed
	allocate               // a buffer of pattern Seed in an allocation of its own, and export it
	open                   // Handle, and check it against Seed
	calls                  // report the driver calls since the last time
	read                   // Window, and check that against Seed
	write                  // the pattern Seed to it
	openGPU                // as a program does that means to use it
	work                   // keep the GPU busy for Kernel
	echo                   // rounds of messages, for a benchmark
)

// A command is what a test asks of its peer.
type command struct {
	Action           action
	Size, Seed, More int // More is the number of messages after the first
	In               place
	Cut              cut
	Handle           cuda.Handle
	Window           transport.WindowID
	Theirs           *cut // of the window's memory, which makes its extents
	Kernel           time.Duration
	Rounds           int
	Sends            bool
}

type reply struct {
	Err, Fallback string
	Path          transport.Path
	Pushed        bool
	Handle        cuda.Handle
	Calls         map[string]int
}

type peerConfig struct {
	ours, theirs shm.Config // of theirs, only AllowPush
	sameProcess  bool
	env          []string
}

// A peer is the other end of a connection, which carries out commands.
type peer struct {
	t     testing.TB
	ctx   context.Context
	conn  *transport.Conn
	cmd   *exec.Cmd
	ended <-chan struct{}
}

var peerChild = testenv.NewChild("peer", func(args []string) error {
	return serve(args[0], shm.Config{AllowPush: args[1] == "true"})
})

func startPeer(t testing.TB, cfg peerConfig) *peer {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	t.Cleanup(cancel)
	t.Cleanup(func() { awaitBackground(t) })
	dir := must(os.MkdirTemp("", "cuda")) // a test's own directory can be too long for a socket
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "socket")
	listener := must(shm.Listen(path, cfg.ours))
	defer listener.Close()

	done := make(chan struct{})
	p := &peer{t: t, ctx: ctx, ended: done}
	if cfg.sameProcess {
		go func() {
			defer close(done)
			if err := serve(path, cfg.theirs); err != nil {
				t.Error(err)
			}
		}()
	} else {
		p.cmd = peerChild.Command(t, testenv.Confinement{}, path, strconv.FormatBool(cfg.theirs.AllowPush))
		p.cmd.Env, p.cmd.Stderr = append(p.cmd.Env, cfg.env...), os.Stderr
		check(t, p.cmd.Start())
		go func() {
			defer close(done)
			_ = p.cmd.Wait() // the end of the test kills it
		}()
	}
	p.conn = must(listener.Accept(ctx))
	t.Cleanup(func() {
		_ = p.conn.Close() // the peer may be dead
		select {
		case <-done:
		case <-ctx.Done():
			t.Error("the peer did not end")
		}
	})
	return p
}

// in returns the same peer for a subtest.
func (p peer) in(t *testing.T) *peer {
	p.t = t
	return &p
}

// stop returns when all of the peer's threads have stopped.
func (p *peer) stop() {
	check(p.t, p.cmd.Process.Signal(syscall.SIGSTOP))
	check(p.t, unix.Waitid(unix.P_PID, p.cmd.Process.Pid, nil, unix.WSTOPPED, nil))
}

func dialPair(dialling, listening transport.Config) (dialed, accepted *transport.Conn) {
	address := fmt.Sprintf("@pinpool-cuda-test-%d", rand.Uint64())
	listener := must(shm.Listen(address, shm.Config{Config: listening}))
	defer listener.Close()
	return must(shm.Dial(context.Background(), address, shm.Config{Config: dialling})), must(listener.Accept(context.Background()))
}

// forbiddingPair is both ends of a connection.
func forbiddingPair(t *testing.T, bySender, byReceiver transport.Path) (from, to *transport.Conn) {
	from, to = dialPair(transport.Config{Forbid: bySender}, transport.Config{Forbid: byReceiver})
	t.Cleanup(func() { _, _ = from.Close(), to.Close() })
	return from, to
}

func connPair(t *testing.T) (from, to *transport.Conn) { return forbiddingPair(t, 0, 0) }

// statusOf waits for a request that must have started, and frees it.
func statusOf(r transport.Request, err error) (transport.Status, error) {
	defer must(r, err).Free()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	return r.Wait(ctx)
}

func resultOf(r transport.Request, err error) error {
	_, err = statusOf(r, err)
	return err
}

func receiveOne(conn *transport.Conn, b transport.Buf) (transport.Status, error) {
	return statusOf(conn.StartRecv(dataTag, b))
}

func (p *peer) tell(c command) {
	p.t.Helper()
	check(p.t, p.conn.Send(p.ctx, controlTag, must(json.Marshal(c))))
}

func (p *peer) rawReply() (r reply) {
	p.t.Helper()
	b := make([]byte, 4*kib)
	n, err := p.conn.Recv(p.ctx, controlTag, b)
	check(p.t, err)
	check(p.t, json.Unmarshal(b[:n], &r))
	return r
}

func (p *peer) reply() reply {
	p.t.Helper()
	r := p.rawReply()
	if r.Err != "" {
		p.t.Fatalf("the peer failed: %s", r.Err)
	}
	return r
}

func (p *peer) ask(c command) reply {
	p.t.Helper()
	p.tell(c)
	return p.reply()
}

func (p *peer) wait(r transport.Request, err error) transport.Status {
	p.t.Helper()
	check(p.t, err)
	defer r.Free()
	status, err := r.Wait(p.ctx)
	check(p.t, err)
	return status
}

// deliver sends m into the peer's device memory, which must then hold the pattern.
func (p *peer) deliver(m cuda.Memory, seed int, want transport.Path) (transport.Status, reply) {
	p.t.Helper()
	p.tell(command{Action: receive, Size: m.Len(), Seed: seed})
	status := p.wait(p.conn.StartSend(dataTag, transport.Device(m)))
	r := p.reply()
	if status.Path != want || r.Path != want {
		p.t.Fatalf("the sender took path %v (%v) and the receiver %v (%s), want %v", status.Path, status.Fallback, r.Path, r.Fallback, want)
	}
	return status, r
}

// collect receives the pattern from the peer's device memory into m.
func (p *peer) collect(m cuda.Memory, seed int, want transport.Path) transport.Status {
	p.t.Helper()
	p.tell(command{Action: send, Size: m.Len(), Seed: seed})
	status := p.wait(p.conn.StartRecv(dataTag, transport.Device(m)))
	p.reply()
	if status.Path != want {
		p.t.Fatalf("took path %v (%v), want %v", status.Path, status.Fallback, want)
	}
	check(p.t, holds(m, seed))
	return status
}
