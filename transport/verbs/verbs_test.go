package verbs

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/internal/verbstest"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/transporttest"
)

const (
	loopback = "127.0.0.1:0"
	large    = maxPayload + 1
)

var (
	check  = verbstest.Check
	fill   = transporttest.Fill
	secret = []byte("sixteen or more bytes")
)

// onDevice returns a Config with a device of its own, whose cache counts only one end.
func onDevice(t *testing.T, cfg rdma.Config) Config { return Config{Device: verbstest.Open(t, cfg)} }

func listen(t *testing.T, address string, cfg Config) *transport.Listener {
	t.Helper()
	verbstest.Need(t)
	l, err := Listen(address, cfg)
	check(t, err)
	t.Cleanup(func() { check(t, l.Close()) })
	return l
}

func accept(t *testing.T, l *transport.Listener) *transport.Conn {
	t.Helper()
	c, err := l.Accept(t.Context())
	check(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func dial(t *testing.T, l *transport.Listener, cfg Config) (from, to *transport.Conn) {
	t.Helper()
	from, err := Dial(t.Context(), l.Addr().String(), cfg)
	check(t, err)
	t.Cleanup(func() { _ = from.Close() })
	return from, accept(t, l)
}

func pair(t *testing.T, sender, receiver Config) (from, to *transport.Conn) {
	t.Helper()
	return dial(t, listen(t, loopback, receiver), sender)
}

// move sends one message, and returns what the two ends say about it.
func move(t *testing.T, from, to *transport.Conn, src, dst transport.Buf) (sent, received transport.Status) {
	t.Helper()
	recv, err := to.StartRecv(1, dst)
	check(t, err)
	defer recv.Free()
	send, err := from.StartSend(1, src)
	check(t, err)
	defer send.Free()
	received, err = recv.Wait(t.Context())
	check(t, err)
	sent, err = send.Wait(t.Context())
	check(t, err)
	return sent, received
}

// deliver checks that src arrives whole by the path, and returns why not by a faster one.
func deliver(t *testing.T, from, to *transport.Conn, src, dst []byte, path transport.Path) (fallback error) {
	t.Helper()
	clear(dst)
	sent, received := move(t, from, to, transport.Bytes(src), transport.Bytes(dst))
	if sent.Path != path || received.Path != path || !bytes.Equal(src, dst[:received.Len]) {
		t.Fatalf("want %d equal bytes by %v; sent %+v, received %+v", len(src), path, sent, received)
	}
	return errors.Join(sent.Fallback, received.Fallback)
}

func works(t *testing.T, from, to *transport.Conn) {
	t.Helper()
	check(t, deliver(t, from, to, fill(make([]byte, large), 1), make([]byte, large), transport.PathRDMARead))
}

func wantError(t *testing.T, err, kind error, text string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %v with %q", err, kind, text)
	}
}

// needGuest returns the guest's own address. Only there may tests change the network.
func needGuest(t *testing.T) string {
	addr := os.Getenv("GUEST_ADDR")
	if addr == "" {
		testenv.Need(t, "guest", errors.New("not in scripts/guest"))
	}
	return addr
}

func TestSizesAcrossEveryThreshold(t *testing.T) {
	// The packet sequence numbers wrap on the way.
	defer func(old func() uint32) { firstPSN = old }(firstPSN)
	firstPSN = func() uint32 { return mask24 - 20 }
	from, to := pair(t, Config{MTU: 1024, QueueDepth: 5}, Config{QueueDepth: 4})
	for _, limit := range []int{1, maxInline - headerSize, maxPayload, sizesFor(rdma.Port{}).window / 4, 1 << 20} {
		for size := limit - 1; size <= limit+1; size++ {
			path := transport.PathEager
			if size > maxPayload {
				path = transport.PathRDMARead
			}
			check(t, deliver(t, from, to, fill(make([]byte, size), size), make([]byte, size+1), path))
			from, to = to, from
		}
	}
}

func TestFastSenderNeverFindsTheReceiverNotReady(t *testing.T) {
	cfg := onDevice(t, rdma.Config{})
	notReady := func() (n uint64) {
		counters, err := cfg.Device.Info().Ports[0].Counters()
		check(t, err)
		for name, count := range counters {
			if strings.Contains(name, "rnr") || name == "out_of_buffer" {
				n += count
			}
		}
		return n
	}
	before, count := notReady(), verbstest.Rounds(10_000)
	cfg.QueueDepth = 4
	from, to := pair(t, cfg, cfg)
	sent := make(chan error)
	go func() {
		var err error
		for i := 0; i < count && err == nil; i++ {
			err = from.Send(t.Context(), 1, fill(make([]byte, i%400), i))
		}
		sent <- cmp.Or(err, from.Close())
	}()
	b := make([]byte, 400)
	for i := range count {
		n, err := to.Recv(t.Context(), 1, b)
		if err != nil || !bytes.Equal(b[:n], fill(make([]byte, i%400), i)) {
			t.Fatalf("message %d is wrong (error: %v)", i, err)
		}
	}
	check(t, <-sent)
	if _, err := to.Recv(t.Context(), 1, b); !errors.Is(err, io.EOF) {
		t.Errorf("after the last message: %v", err)
	}
	time.Sleep(20 * time.Millisecond) // sysfs keeps counters for 10 ms
	if n := notReady() - before; n != 0 {
		t.Errorf("the receiver was not ready %d times", n)
	}
}

func TestConnectionsShareADeviceAndLeaveNothing(t *testing.T) {
	t.Run("use", func(t *testing.T) {
		l, src := listen(t, loopback, Config{}), make([]byte, large)
		for range 3 {
			from, to := dial(t, l, Config{})
			check(t, deliver(t, from, to, src, make([]byte, large), transport.PathRDMARead))
		}
		adapters.Lock()
		defer adapters.Unlock()
		for _, a := range adapters.open {
			// One for src, each receive buffer, and the chunks.
			if got, want := a.device.Cache().Stats().Misses, 1+3+a.frames.Stats().Chunks+a.flags.Stats().Chunks; len(adapters.open) != 1 || got != uint64(want) {
				t.Errorf("%d devices are open; one has made %d registrations, want %d", len(adapters.open), got, want)
			}
		}
	})
	adapters.Lock()
	defer adapters.Unlock()
	if n := len(adapters.open); n != 0 {
		t.Errorf("%d devices are still open", n)
	}
}

func TestListenerBeyondLoopbackNeedsASecret(t *testing.T) {
	for _, address := range []string{":0", "0.0.0.0:0", "[::]:0"} {
		_, err := Listen(address, Config{})
		wantError(t, err, nil, "Config.Secret")
	}
}

func TestSecret(t *testing.T) {
	address := needGuest(t) + ":0"
	l := listen(t, address, Config{Secret: secret})
	for _, wrong := range [][]byte{nil, bytes.ToUpper(secret)} {
		_, err := Dial(t.Context(), l.Addr().String(), Config{Secret: wrong})
		wantError(t, err, transport.ErrRejected, "Config.Secret")
	}
	from, to := dial(t, l, Config{Secret: secret})
	works(t, from, to)
	from, to = dial(t, listen(t, address, Config{Insecure: true}), Config{})
	works(t, from, to)
}

func TestBadConfig(t *testing.T) {
	for field, cfg := range map[string]Config{
		"Secret":       {Secret: []byte("short")},
		"Port":         {Port: -1},
		"GIDIndex":     {GIDIndex: new(256)},
		"MTU":          {MTU: 1500},
		"ServiceLevel": {ServiceLevel: 16},
		"QueueDepth":   {QueueDepth: 3},
		"CloseTimeout": {Config: transport.Config{CloseTimeout: -1}},
	} {
		_, err := Listen(loopback, cfg)
		wantError(t, err, nil, "Config."+field)
	}
}

func TestWithoutADevice(t *testing.T) {
	verbstest.FakeSysfs(t)
	want := rdma.ErrNoDevice
	if !ibv.Supported {
		want = errors.ErrUnsupported
	}
	_, err := Listen(loopback, Config{})
	wantError(t, err, want, "")
	_, err = Dial(t.Context(), loopback, Config{})
	wantError(t, err, want, "")
}

func shell(t *testing.T, script string) {
	t.Helper()
	if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
}

func TestPortDown(t *testing.T) {
	needGuest(t)
	shell(t, "ip link add down0 type dummy; rdma link add down0 type rxe netdev down0")
	defer shell(t, "rdma link delete down0; ip link delete down0")
	_, err := Listen(loopback, Config{DeviceName: "down0"})
	wantError(t, err, rdma.ErrPortDown, "port 1 of down0 is DOWN")
	from, to := pair(t, Config{}, Config{}) // the device that is down comes first, and is passed over
	works(t, from, to)
}

func TestEndsOnDifferentFabricsSayWhy(t *testing.T) {
	needGuest(t) // where GID 0 is IPv6 and the other IPv4
	l := listen(t, loopback, Config{})
	_, err := Dial(t.Context(), l.Addr().String(), Config{GIDIndex: new(0)})
	wantError(t, err, nil, "this end uses RoCE v2 over IPv6 and the other RoCE v2 over IPv4")
}

func TestMemlockTooLowToConnect(t *testing.T) {
	verbstest.Need(t)
	if testenv.Rerun(t, testenv.Confinement{Memlock: 64 << 10, Unprivileged: true}) {
		return
	}
	rejected := make(chan error, 1)
	l := listen(t, loopback, Config{Config: transport.Config{OnReject: func(err error) { rejected <- err }}})
	_, err := Dial(context.Background(), l.Addr().String(), Config{})
	wantError(t, err, rdma.ErrMemlock, "ulimit -l")
	wantError(t, <-rejected, rdma.ErrMemlock, "ulimit -l")
}
