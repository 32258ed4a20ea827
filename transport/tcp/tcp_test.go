package tcp

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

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
	lax := mutual.Clone()
	lax.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) { return certified(1), nil }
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
		"a lax second config":   {Config{TLS: lax}, Config{TLS: nameless}, transport.ErrRejected, "GetConfigForClient"},
		"TLS at the other end":  {Config{TLS: certified(1)}, Config{}, transport.ErrPeerLost, "both ends use TLS"},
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
	say := func(text string) {
		stranger, err := net.Dial("tcp", l.Addr().String())
		f.Must(err)
		f.Cleanup(func() { _ = stranger.Close() })
		_, err = stranger.Write([]byte(text))
		f.Must(err)
	}
	for text, want := range map[string]string{
		"GET / HTTP/1.1\r\n\r\n": "does not speak pinpool's protocol",
		"ping\r\n":               "does not speak pinpool's protocol",
		"\x16\x03\x01":           "Config.TLS",
		"pinpoolA":               "it uses package auto, and this end tcp",
	} {
		say(text)
		wantError(t, <-rejected, transport.ErrProtocol, want)
	}
	say("pinp")
	client, err := plain.Dial(f.Ctx, l.Addr().String(), transport.Config{})
	f.Must(err)
	defer client.Close()
	f.Works(client, f.Accept(l))
	wantError(t, <-rejected, context.DeadlineExceeded, "HandshakeTimeout")
}

func TestTheEndOfTheListenerUnderneath(t *testing.T) {
	f := plain.Fixture(t)
	under, err := net.Listen("tcp", loopback)
	f.Must(err)
	l, err := NewListener(under, Config{})
	f.Must(errors.Join(err, under.Close()))
	defer l.Close()
	_, err = l.Accept(f.Ctx)
	wantError(t, err, transport.ErrClosed, net.ErrClosed.Error())
}

func TestAReceiverNamesTheLinkAsItsFallback(t *testing.T) {
	f := plain.Fixture(t)
	a, b := f.Pair()
	f.StartSend(a, 1, tt.Pattern(tt.Large, 1))
	f.Expect(b, 1, tt.Large, 1)
	if got := b.Stats().Fallbacks; len(got) != 1 || got[transport.FallbackNoDirectPath] != 1 {
		t.Errorf("the fallbacks are %v", got)
	}
}
