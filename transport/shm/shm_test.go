package shm

import (
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

func TestBadArguments(t *testing.T) {
	for want, c := range map[string]struct {
		path string
		cfg  Config
	}{
		"AllowPush and CopyOnly": {socketPath(t), Config{AllowPush: true, CopyOnly: true}},
		"has 0 bytes":            {"", Config{}},
		"has 108 bytes":          {strings.Repeat("x", 108), Config{}},
		"no such file":           {socketPath(t) + "/below", Config{}},
	} {
		_, listenErr := Listen(c.path, c.cfg)
		_, dialErr := Dial(t.Context(), c.path, c.cfg)
		for _, err := range []error{listenErr, dialErr} {
			if err == nil || !strings.HasPrefix(err.Error(), "shm: ") || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want an error with %q", err, want)
			}
		}
	}
}

func TestListenReplacesNothingThatLives(t *testing.T) {
	f := plain.Fixture(t)
	l := f.Listen(transport.Config{})
	path := l.Addr().String()
	_, err := Listen(path, Config{})
	f.Is("a second Listen", err, unix.EADDRINUSE)
	f.Works(f.Dial(l, transport.Config{}), f.Accept(l))
	f.Must(l.Close())
	_, err = os.Lstat(path)
	f.Is("the socket after Close", err, os.ErrNotExist)

	f.Must(os.WriteFile(path, []byte("data"), 0o600))
	_, err = Listen(path, Config{})
	f.Is("Listen on a file", err, unix.EADDRINUSE)
	if data, err := os.ReadFile(path); string(data) != "data" {
		t.Errorf("the file now holds %q (%v)", data, err)
	}
}

func TestAbstractName(t *testing.T) {
	f := plain.Fixture(t)
	l, err := Listen("@"+socketPath(t), Config{})
	f.Must(err)
	defer l.Close()
	f.Works(f.Dial(l, transport.Config{}), f.Accept(l))
}

// The ring's counters start just below their wrap, and its stamps wrap every 65,536 frames.
func TestCountersWrap(t *testing.T) {
	const count, window = 70_000, 100
	if last := (cursor{firstCursor.slots + count, firstCursor.bytes + count*lineSize}); last.slots > count || last.bytes > count*lineSize {
		t.Fatalf("the counters start at %+v, and would not wrap", firstCursor)
	}
	f := plain.Fixture(t)
	a, b := f.Pair()
	src, got := make([]byte, maxPayload), make([]byte, maxPayload)
	size := func(i int) int { return []int{i % 50, 65, i % 200, 65 + i%1000}[i%4] }
	for first := 0; first < count; first += window {
		for i := first; i < first+window; i++ {
			f.Must(a.Send(f.Ctx, 1, tt.Fill(src[:size(i)], i)))
		}
		for i := first; i < first+window; i++ {
			n, err := b.Recv(f.Ctx, 1, got)
			f.Must(errors.Join(err, tt.Verify(got[:n], size(i), i)))
		}
	}
}

func TestWhoPushes(t *testing.T) {
	needCrossMemory(t)
	const size = 1 << 20
	for _, c := range []struct {
		sender, receiver *tt.Transport
		want             bool
	}{{plain, pushing, true}, {pushing, plain, false}, {copyOnly, pushing, false}} {
		f := c.receiver.Fixture(t)
		l := f.Listen(transport.Config{})
		from, to := c.sender.Fixture(t).Dial(l, transport.Config{}), f.Accept(l)
		sealed := plain.Fixture(t).Buffer(tt.Pool, size, 0).Bytes
		for i, dst := range [][]byte{f.Buffer(tt.Pool, size, 0).Bytes, f.Buffer(tt.Shm, size, 0).Bytes, make([]byte, size), sealed} {
			for _, kind := range []tt.Kind{tt.Pool, tt.Heap} {
				clear(dst)
				sent, received := f.Transfer(from, to, f.Buffer(kind, size, i).Bytes, dst)
				f.Must(tt.Verify(dst, size, i))
				if sent.Pushed != c.want || received.Pushed != c.want {
					t.Errorf("%s to %s, from %s into buffer %d: %+v, %+v", c.sender.Name, c.receiver.Name, kind, i, sent, received)
				}
			}
		}
	}
}

// Without process_vm_writev, a peer can push only into a pool made for it.
func TestPushIntoAPoolNeedsNoSystemCall(t *testing.T) {
	f := pushing.Fixture(t)
	_, c := f.Connect(tt.Echo, tt.Script{Kind: tt.Pool, Size: tt.Large, Confinement: noCrossMemory})
	for kind, want := range map[tt.Kind]bool{tt.Pool: true, tt.Heap: false} {
		got := f.Buffer(kind, tt.Large, 0).Bytes
		f.Must(c.Send(f.Ctx, 1, tt.Pattern(tt.Large, 1)))
		if status := f.Wait(f.StartRecv(c, 1, got)); status.Pushed != want {
			t.Errorf("into %s the status is %+v", kind, status)
		}
		f.Must(tt.Verify(got, tt.Large, 1))
	}
}

func TestReceiverMapsOnceAndLetsGo(t *testing.T) {
	f := plain.Fixture(t)
	a, b := f.Pair()
	pool, err := mpool.New(mpool.Config{})
	f.Must(err)
	src, err := pool.Alloc(tt.Large)
	f.Must(err)
	before := f.Resources().SharedMappings
	for offset := range 10 {
		f.Transfer(a, b, src.Bytes()[offset*5000:], make([]byte, tt.Large))
	}
	if imported := f.Resources().SharedMappings - before; imported != 1 {
		t.Errorf("the receiver has mapped the chunk %d times", imported)
	}
	src.Free()
	f.Must(pool.Close())
	f.Eventually(func() error {
		if f.Resources().SharedMappings >= before {
			return errors.New("the idle receiver keeps the memory of a closed pool")
		}
		return nil
	})
}

func TestFileThatGrows(t *testing.T) {
	f := plain.Fixture(t)
	a, b := f.Pair()
	fd := newMemfd(t, 0, 0)
	for round := 1; round <= 3; round++ {
		size := round * tt.Large
		f.Must(unix.Ftruncate(fd, int64(size)))
		src, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		f.Must(err)
		got := make([]byte, size)
		if _, status := f.Transfer(a, b, tt.Fill(src, round), got); status.Path != transport.PathMapped {
			t.Errorf("round %d has the status %+v", round, status)
		}
		f.Must(errors.Join(tt.Verify(got, size, round), unix.Munmap(src)))
	}
}

// A persistent send does not go stale because its file was written to.
func TestPersistentSendOfAFileThatIsRewritten(t *testing.T) {
	f := plain.Fixture(t)
	a, b := f.Pair()
	src := f.Buffer(tt.ShmReadOnly, tt.Large, 0)
	send, err := a.NewSend(1, transport.Bytes(src.Bytes))
	f.Must(err)
	for round := range 3 {
		f.Must(os.WriteFile(src.Path, tt.Pattern(tt.Large, round), 0))
		f.Must(send.Start())
		f.Expect(b, 1, tt.Large, round)
		if status := f.Wait(send); status.Path != transport.PathMapped {
			t.Errorf("round %d has the status %+v", round, status)
		}
	}
}
