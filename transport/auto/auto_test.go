package auto

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/internal/verbstest"
	"github.com/pinpool/pinpool/internal/verbstest/standin"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
	"github.com/pinpool/pinpool/transport/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const loopback = "127.0.0.1:0"

var secret = []byte("sixteen or more bytes")

var subject = tt.Transport{
	Address: func(testing.TB) string { return loopback },
	Listen: func(address string, cfg transport.Config) (*transport.Listener, error) {
		return Listen(address, Config{Config: cfg})
	},
	Dial: func(ctx context.Context, address string, cfg transport.Config) (*transport.Conn, error) {
		return Dial(ctx, address, Config{Config: cfg})
	},
}

func fixture(t *testing.T) *tt.Fixture { return subject.Fixture(t) }

// connect returns the dialler's link, which it has tried and compared with the listener's, or its error.
func connect(f *tt.Fixture, listening, dialling Config) (transport.Link, error) {
	f.Helper()
	l, err := Listen(loopback, listening)
	f.Must(err)
	defer l.Close()
	client, err := Dial(f.Ctx, l.Addr().String(), dialling)
	if err != nil {
		return transport.Link{}, err
	}
	defer client.Close()
	server := f.Accept(l)
	f.Works(client, server)
	ours, theirs := client.Link(), server.Link()
	if ours.Kind != theirs.Kind || (ours.Fallback == nil) != (theirs.Fallback == nil) || l.Stats().Rejected != 0 {
		f.Errorf("the dialler has %+v, and the listener %+v and %+v", ours, theirs, l.Stats())
	}
	if addr := client.Peer().Addr; addr != l.Addr().String() || !strings.HasPrefix(server.Peer().Addr, "127.0.0.1:") {
		f.Errorf("the dialler's peer is at %q, and the listener's at %q", addr, server.Peer().Addr)
	}
	if text, err := json.Marshal(ours); err != nil || bytes.Contains(text, []byte("{}")) {
		f.Errorf("as JSON the link is %s (error: %v)", text, err)
	}
	return ours, nil
}

func wantLink(f *tt.Fixture, listening, dialling Config, kind transport.LinkKind, because ...string) {
	f.Helper()
	got, err := connect(f, listening, dialling)
	if f.Must(err); got.Kind != kind || (got.Fallback == nil) != (because == nil) {
		f.Fatalf("got %+v, want %s", got, kind)
	}
	for _, text := range because {
		if !strings.Contains(got.Fallback.Error(), text) {
			f.Errorf("the reason is %q, want %q", got.Fallback, text)
		}
	}
}

func TestChoice(t *testing.T) {
	fixture(t).LeavesNothing(func(f *tt.Fixture) {
		dir := t.TempDir()
		wantLink(f, Config{SocketDir: dir}, Config{}, transport.LinkShm)
		wantLink(f, Config{Secret: secret}, Config{Secret: secret, Require: transport.LinkShm}, transport.LinkShm)
		wantLink(f, Config{}, Config{Require: transport.LinkTCP}, transport.LinkTCP)
		wantLink(f, Config{Require: transport.LinkTCP}, Config{}, transport.LinkTCP, "shm: the listener says", "Config.Require", "verbs: ")
		if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
			f.Errorf("it leaves %v (error: %v)", left, err)
		}
	})
}

func TestTriesDoNotCompeteForTheLastPlace(t *testing.T) {
	for range 50 {
		wantLink(fixture(t), Config{Config: transport.Config{MaxConns: 1}, Require: transport.LinkTCP}, Config{}, transport.LinkTCP, "shm: ")
	}
}

func TestRefusals(t *testing.T) {
	for says, c := range map[string][2]Config{
		"Config.Secret":           {{Secret: secret}, {Secret: bytes.ToUpper(secret)}},
		`Config.Require is \"shm`: {{Require: transport.LinkShm}, {Require: transport.LinkTCP}},
		"verbs: ":                 {{}, {Require: transport.LinkVerbs, Verbs: verbs.Config{DeviceName: "none"}}},
	} {
		if _, err := connect(fixture(t), c[0], c[1]); !errors.Is(err, transport.ErrRejected) || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want %q", err, says)
		}
	}
	for says, cfg := range map[string]Config{
		"Config.Secret":    {},
		"Config.SocketDir": {Insecure: true, SocketDir: "/nowhere"},
		"at most 67 bytes": {Insecure: true, SocketDir: t.TempDir() + "/" + strings.Repeat("x", 68)},
		"Config.Require":   {Insecure: true, Require: "rdma"},
		"cannot encrypt":   {Insecure: true, Require: transport.LinkVerbs, TLS: new(tls.Config)},
	} {
		if _, err := Listen(":0", cfg); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want %q", err, says)
		}
	}
}

func TestATokenOfAnotherSessionIsRefused(t *testing.T) {
	f := fixture(t)
	l, err := net.Listen("tcp", loopback)
	f.Must(err)
	defer l.Close()
	hello := handshake.Hello{Magic: handshake.Auto, Terms: handshake.Terms{Limits: engine.Config{}.Limits()}}
	session := func() (dialler, listener *handshake.Session) {
		dialled, err := net.Dial("tcp", l.Addr().String())
		f.Must(err)
		defer dialled.Close()
		accepted, err := l.Accept()
		f.Must(err)
		defer accepted.Close()
		served := f.Go(func() (err error) {
			listener, err = handshake.Authenticate(accepted, handshake.Listening, hello, secret)
			return err
		})
		dialler, err = handshake.Authenticate(dialled, handshake.Dialling, hello, secret)
		f.Must(errors.Join(err, served()))
		return dialler, listener
	}
	stranger, _ := session()
	_, listener := session()
	a, b := net.Pipe()
	shown := f.Go(func() error { return showTokens(a, stranger, handshake.Dialling) })
	f.Is("the listener", errors.Join(showTokens(b, listener, handshake.Listening), b.Close()), transport.ErrRejected)
	f.Is("the stranger", shown(), transport.ErrPeerLost)
}

func TestSharedMemoryUnderTLS(t *testing.T) {
	web := httptest.NewTLSServer(nil) // for its certificate
	defer web.Close()
	wantLink(fixture(t), Config{TLS: web.TLS}, Config{TLS: web.Client().Transport.(*http.Transport).TLSClientConfig}, transport.LinkShm)
	if _, err := connect(fixture(t), Config{TLS: web.TLS}, Config{TLS: new(tls.Config)}); err == nil || !strings.Contains(err.Error(), "certificate") {
		t.Errorf("a listener that is not trusted gives %v", err)
	}
}

func TestChoiceOnSimulatedCards(t *testing.T) {
	if standin.Rerun(t, standin.Card{Name: "a", Profile: standin.MLX5}, standin.Card{Name: "walled", Profile: standin.MLX5, Network: 1}) == nil {
		return
	}
	f, on := fixture(t), func(device string) Config { return Config{Verbs: verbs.Config{DeviceName: device}} }
	wantLink(f, on("a"), on("a"), transport.LinkShm)
	wantLink(f, Config{Require: transport.LinkVerbs}, on("a"), transport.LinkVerbs, "shm: ")
	defer func(old func() []byte) { bootID = old }(bootID)
	bootID = func() []byte { return []byte(rand.Text()) }
	wantLink(f, on("a"), on("a"), transport.LinkVerbs, "another machine")
	wantLink(f, on("none"), on("a"), transport.LinkTCP, "another machine", `no RDMA device named \"none`)
	wantLink(f, on("walled"), on("a"), transport.LinkTCP, "gets no answer")

	web := httptest.NewTLSServer(nil) // for its certificate
	defer web.Close()
	wantLink(f, Config{TLS: web.TLS}, Config{TLS: web.Client().Transport.(*http.Transport).TLSClientConfig}, transport.LinkTCP, "cannot encrypt")
}

func TestChoiceWithVerbs(t *testing.T) {
	verbstest.Need(t)
	wantLink(fixture(t), Config{Secret: secret, Require: transport.LinkVerbs}, Config{Secret: secret}, transport.LinkVerbs, "shm: ")
}
