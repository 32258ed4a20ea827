package handshake

import (
	"bytes"
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/engine"
)

var (
	secret = []byte("sixteen or more bytes")
	hello  = Hello{Magic: Verbs, Terms: Terms{Limits: engine.Config{}.Limits()}, Extra: make([]byte, challengeSize)}
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, kind error, text string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %v with %q", err, kind, text)
	}
}

func socketPair(t *testing.T) (ends [2]*os.File) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	for i, fd := range fds {
		ends[i] = os.NewFile(uintptr(fd), "socket")
		t.Cleanup(func() { _ = ends[i].Close() })
	}
	return ends
}

// script is a socket whose peer's bytes are fixed.
type script struct {
	io.Reader
	io.Writer
}

// meet authenticates two ends, and records what each sent. All are by role.
func meet(t *testing.T, secrets [2][]byte) (sessions [2]*Session, errs [2]error, sent *[2]bytes.Buffer) {
	ends := socketPair(t)
	sent = new([2]bytes.Buffer)
	run := func(r Role) {
		sessions[r], errs[r] = Authenticate(script{ends[r], io.MultiWriter(ends[r], &sent[r])}, r, hello, secrets[r])
	}
	done := make(chan struct{})
	go func() { run(Listening); close(done) }()
	run(Dialling)
	<-done
	return sessions, errs, sent
}

func TestListenerProvesNothingToAStranger(t *testing.T) {
	for _, secrets := range [][2][]byte{{nil, secret}, {secret, nil}, {bytes.ToUpper(secret), secret}, {nil, make([]byte, 16)}} {
		_, errs, sent := meet(t, secrets)
		wantError(t, errs[Dialling], link.ErrRejected, "Config.Secret")
		wantError(t, errs[Listening], link.ErrRejected, "Config.Secret")
		if got := sent[Listening].Bytes()[len(hello.Encode()):]; !bytes.Equal(got, []byte{denial, 0, 0}) {
			t.Errorf("after its hello the listener sent %x", got)
		}
	}
}

func TestProofCannotBeReplayedOrReflected(t *testing.T) {
	_, errs, sent := meet(t, [2][]byte{secret, secret})
	check(t, errors.Join(errs[:]...))
	for _, r := range []Role{Dialling, Listening} {
		if bytes.Contains(sent[r].Bytes(), secret) {
			t.Error("the secret was sent")
		}
		_, err := Authenticate(script{&sent[1-r], io.Discard}, r, hello, secret)
		wantError(t, err, link.ErrRejected, "")
	}
	_, err := Authenticate(new(bytes.Buffer), Dialling, hello, secret) // it reads what it wrote
	wantError(t, err, link.ErrRejected, "")
}

func TestMessagesAreAuthenticated(t *testing.T) {
	sessions, errs, _ := meet(t, [2][]byte{secret, secret})
	check(t, errors.Join(errs[:]...))
	from, to := sessions[Dialling], sessions[Listening]
	var buffer bytes.Buffer
	from.socket, to.socket = &buffer, &buffer

	check(t, from.send(1, make([]byte, 20)))
	buffer.Bytes()[10] ^= 1
	_, err := to.receive()
	wantError(t, err, link.ErrRejected, "")

	check(t, from.send(2, nil))
	_, err = to.receive()
	wantError(t, err, link.ErrProtocol, "in place of")

	from.Refuse(errors.New("no memory\x1b"))
	_, err = to.receive()
	wantError(t, err, link.ErrRejected, `"no memory\x1b"`)
}

func withLimits(l engine.Limits) []byte { return Hello{Magic: Verbs, Terms: Terms{Limits: l}}.Encode() }

// A later release may set bits that this one does not know, and say more in Extra.
func TestHelloHasRoomToGrow(t *testing.T) {
	later := hello
	later.Capabilities, later.Extra = 1<<63|Direct, make([]byte, 200)
	if got, err := Parse(later.Encode(), Verbs); err != nil || got.Terms != later.Terms || len(got.Extra) != 200 {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestBadOpening(t *testing.T) {
	for name, c := range map[string]struct {
		sent []byte
		want error
	}{
		"nothing":          {nil, link.ErrPeerLost},
		"another protocol": {[]byte("GET / HTTP/1.1\r\n\r\n"), link.ErrProtocol},
		"another link":     {Hello{Magic: SharedMemory, Terms: hello.Terms}.Encode(), link.ErrProtocol},
		"a newer version":  {[]byte("pinpoolV\x03\x00\x00\x00"), link.ErrVersion},
		"version 1":        {append([]byte("pinpoolV\x01\x00\x00\x00"), make([]byte, 32)...), link.ErrVersion},
		"a short hello":    {[]byte("pinpoolV\x02\x00\x00\x00\x01\x00"), link.ErrProtocol},
		"no window":        {withLimits(engine.Limits{MaxMessageBytes: 1}), link.ErrProtocol},
		"a vast window":    {withLimits(engine.Limits{MaxMessageBytes: 1, MaxUnexpectedBytes: 1 << 62}), link.ErrProtocol},
		"a negative limit": {withLimits(engine.Limits{MaxMessageBytes: -1, MaxUnexpectedBytes: 1}), link.ErrProtocol},
		"a huge message":   {append(hello.Encode(), 0, 0xff, 0xff), link.ErrProtocol},
		"half a message":   {append(hello.Encode(), 0, 0, 0, 1), link.ErrPeerLost},
	} {
		_, err := Authenticate(script{bytes.NewReader(c.sent), io.Discard}, Listening, hello, secret)
		if !errors.Is(err, c.want) || errors.Is(err, io.EOF) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

func FuzzHandshake(f *testing.F) {
	f.Add(slices.Concat(hello.Encode(), []byte{0, 0, 0}, make([]byte, 32)), true)
	f.Add(slices.Concat(hello.Encode(), []byte{refusal, 1, 0}, make([]byte, 33)), false)
	f.Fuzz(func(t *testing.T, sent []byte, listens bool) {
		r := Dialling
		if listens {
			r = Listening
		}
		_, err := Authenticate(script{bytes.NewReader(sent), io.Discard}, r, hello, secret)
		if !link.Fatal(err) && !errors.Is(err, link.ErrRejected) && !errors.Is(err, link.ErrVersion) {
			t.Errorf("a peer without the secret got %v", err)
		}
	})
}
