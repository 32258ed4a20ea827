package tcp

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

func wantError(t *testing.T, err, kind error, text string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %v with %q", err, kind, text)
	}
}

// over connects the two ends of any connection.
func over(f *tt.Fixture, a, b net.Conn, cfg Config) (client, server *transport.Conn) {
	served := f.Go(func() (err error) {
		server, err = Server(f.Ctx, b, cfg)
		return err
	})
	client, err := Client(f.Ctx, a, cfg)
	f.Must(errors.Join(err, served()))
	f.Cleanup(func() { _, _ = client.Close(), server.Close() })
	return client, server
}

func TestOverAPipe(t *testing.T) {
	plain.Fixture(t).LeavesNothing(func(f *tt.Fixture) {
		a, b := net.Pipe()
		client, server := over(f, a, b, Config{Secret: secret})
		f.Works(client, server)
		f.Must(errors.Join(client.Send(f.Ctx, 1, tt.Pattern(100, 1)), client.Close()))
		f.Expect(server, 1, 100, 1)
	})
}

func TestWhoIsLetIn(t *testing.T) {
	mutual := certified(1)
	mutual.ClientAuth = tls.RequireAndVerifyClientCert
	nameless := certified(1)
	nameless.Certificates = nil
	for name, c := range map[string]struct {
		listener, dialler Config
		kind              error
		says              string // unless it works
	}{
		"this user":             {Config{}, Config{}, nil, ""},
		"a wrong secret":        {Config{Secret: secret}, Config{Secret: bytes.ToUpper(secret)}, transport.ErrRejected, "Config.Secret"},
		"the same under TLS":    {Config{Secret: secret, TLS: certified(1)}, Config{TLS: certified(1)}, transport.ErrRejected, "Config.Secret"},
		"certificates":          {Config{TLS: mutual}, Config{TLS: certified(1)}, nil, ""},
		"no certificate":        {Config{TLS: mutual}, Config{TLS: nameless}, transport.ErrPeerLost, "certificate"},
		"an unknown server":     {Config{TLS: certified(2)}, Config{TLS: certified(1)}, transport.ErrPeerLost, "certificate"},
		"TLS at one end":        {Config{}, Config{TLS: certified(1)}, transport.ErrProtocol, "Config.TLS"},
		"a secret that is weak": {Config{}, Config{Secret: secret[:4]}, nil, "at least 16"},
	} {
		t.Run(name, func(t *testing.T) {
			f := plain.Fixture(t)
			l, err := Listen(loopback, c.listener)
			f.Must(err)
			defer l.Close()
			client, err := Dial(f.Ctx, l.Addr().String(), c.dialler)
			if c.says != "" {
				wantError(t, err, c.kind, c.says)
				return
			}
			f.Must(err)
			defer client.Close()
			f.Works(client, f.Accept(l))
		})
	}
	_, err := Listen(":0", Config{})
	wantError(t, err, nil, "Config.Secret")
	a, _ := net.Pipe()
	_, err = Server(t.Context(), a, Config{})
	wantError(t, err, nil, "Config.Secret")
}

func TestStrangersHoldUpNobody(t *testing.T) {
	f, rejected := plain.Fixture(t), make(chan error, 2)
	l := f.Listen(transport.Config{HandshakeTimeout: time.Second, OnReject: func(err error) { rejected <- err }})
	for _, says := range []string{"pinp", "GET / HTTP/1.1\r\n\r\n"} {
		stranger, err := net.Dial("tcp", l.Addr().String())
		f.Must(err)
		defer stranger.Close()
		_, err = stranger.Write([]byte(says))
		f.Must(err)
	}
	client, err := plain.Dial(f.Ctx, l.Addr().String(), transport.Config{})
	f.Must(err)
	defer client.Close()
	f.Works(client, f.Accept(l))
	wantError(t, <-rejected, transport.ErrProtocol, "does not speak pinpool's protocol")
	wantError(t, <-rejected, context.DeadlineExceeded, "HandshakeTimeout")
}

func TestCutCable(t *testing.T) {
	// The thread keeps a network of its own, and ends with the test.
	runtime.LockOSThread()
	testenv.Need(t, testenv.Root, unix.Unshare(unix.CLONE_NEWNET))
	defer func(old time.Duration) { maxSilence = old }(maxSilence)
	maxSilence = 500 * time.Millisecond
	f := plain.Fixture(t)
	control, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	f.Must(err)
	defer unix.Close(control)
	setFlags := func(flags uint16) {
		lo, err := unix.NewIfreq("lo")
		f.Must(err)
		lo.SetUint16(flags)
		f.Must(unix.IoctlIfreq(control, unix.SIOCSIFFLAGS, lo))
	}
	setFlags(unix.IFF_UP)
	a, b := f.Pair()
	f.Works(a, b)
	setFlags(0)
	f.Is("Send", a.Send(f.Ctx, 1, make([]byte, tt.Large)), transport.ErrPeerLost)
	f.Must(b.Send(f.Ctx, 1, nil))
	<-b.Done()
}
