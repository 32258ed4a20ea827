package transporttest

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/pinpool/pinpool/transport"
)

var panicTests = []test{
	{"CloseAfterNilContext", closeAfterNilContext},
	{"ListenAfterNilContext", listenAfterNilContext},
}

// noContext is what a caller passes by mistake.
var noContext context.Context

// nilContextCalls each prepare a call of c that has to wait, and so to look at its context.
var nilContextCalls = map[string]func(f *Fixture, c, peer *transport.Conn) func() error{
	"Wait for a receive": func(f *Fixture, c, _ *transport.Conn) func() error {
		r := f.StartRecv(c, 1, nil)
		return func() error { _, err := r.Wait(noContext); return err }
	},
	"Wait for a send": func(f *Fixture, c, _ *transport.Conn) func() error {
		r := f.StartSend(c, 1, Pattern(Large, 1))
		return func() error { _, err := r.Wait(noContext); return err }
	},
	"Send": func(_ *Fixture, c, _ *transport.Conn) func() error {
		return func() error { return c.Send(noContext, 1, Pattern(Large, 1)) }
	},
	"Recv": func(_ *Fixture, c, _ *transport.Conn) func() error {
		return func() error { _, err := c.Recv(noContext, 1, nil); return err }
	},
	"Probe": func(_ *Fixture, c, _ *transport.Conn) func() error {
		return func() error { _, err := c.Probe(noContext, 1); return err }
	},
	"ProbeAny": func(_ *Fixture, c, _ *transport.Conn) func() error {
		return func() error { _, err := c.ProbeAny(noContext); return err }
	},
	"Message.Recv": func(f *Fixture, c, peer *transport.Conn) func() error {
		f.StartSend(peer, 1, Pattern(Large, 1))
		m := f.probe(c, 1)
		return func() error { _, err := m.Recv(noContext, make([]byte, Large)); return err }
	},
}

var errPanicked = errors.New("the call panicked")

// panics checks that a call does, and recovers.
func (f *Fixture) panics(what string, call func() error) {
	f.Helper()
	f.Is(what, f.Go(func() (err error) {
		defer func() {
			if recover() != nil {
				err = errPanicked
			}
		}()
		return call()
	})(), errPanicked)
}

func closeAfterNilContext(f *Fixture) {
	for name, prepare := range nilContextCalls {
		f.Sub(name, func(f *Fixture) {
			// The fixture does not own c, since it would wait for ever for a Close that hangs.
			l := f.Listen(transport.Config{})
			c, err := f.Transport.Dial(f.Ctx, l.Addr().String(), patient(transport.Config{}))
			f.Must(err)
			peer := f.Accept(l)
			f.panics(name, prepare(f, c, peer))

			// This is well within CloseTimeout, which must not be what ends the wait.
			const limit = Patience / 9
			closed := make(chan error, 1)
			go func() { closed <- c.Close() }()
			select {
			case err := <-closed:
				f.Must(err)
			case <-time.After(limit):
				f.Fatalf("after the panic, Close has not returned in %v", limit)
			}
			f.Is("the peer's Recv", Expect(f.Ctx, peer, 2, 0, 0), io.EOF)
		})
	}
}

func listenAfterNilContext(f *Fixture) {
	l := f.Listen(transport.Config{})
	f.panics("Accept", func() error { _, err := l.Accept(noContext); return err })
	f.panics("Dial", func() error {
		_, err := f.Transport.Dial(noContext, l.Addr().String(), transport.Config{})
		return err
	})
	f.Works(f.Dial(l, transport.Config{}), f.Accept(l))
	f.Must(f.Go(l.Close)())
}
