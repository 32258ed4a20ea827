package transporttest

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"net"
	"strings"
	"time"

	"github.com/pinpool/pinpool/transport"
)

var listenerTests = []test{
	{"ListenerClose", listenerClose},
	{"DialNobody", dialNobody},
	{"DialSilentListener", dialSilentListener},
	{"BadHandshakes", badHandshakes},
	{"HandshakeTimeout", handshakeTimeout},
	{"MaxHandshakes", maxHandshakes},
	{"StalledHandshakesMakeRoom", stalledHandshakesMakeRoom},
}

// Socket connects to l's socket, without a handshake.
func (f *Fixture) Socket(l *transport.Listener) net.Conn {
	f.Helper()
	socket, err := net.Dial(l.Addr().Network(), l.Addr().String())
	f.Must(err)
	f.Cleanup(func() { _ = socket.Close() })
	f.Must(socket.SetDeadline(time.Now().Add(Patience)))
	return socket
}

// ListenForRejects returns a listener, and a function that waits for the next
// reason that it gives to OnReject.
func (f *Fixture) ListenForRejects(cfg transport.Config) (l *transport.Listener, next func() error) {
	f.Helper()
	rejects := make(chan error, 100)
	cfg.OnReject = func(err error) { rejects <- err }
	return f.Listen(cfg), func() error {
		select {
		case err := <-rejects:
			return err
		case <-f.Ctx.Done():
			f.Fatal("the listener rejects nobody")
			return nil
		}
	}
}

func listenerClose(f *Fixture) {
	l := f.Listen(transport.Config{})
	_, err := l.Accept(f.Briefly())
	f.Is("Accept", err, context.DeadlineExceeded)
	a, b := f.Dial(l, transport.Config{}), f.Accept(l)
	accepting := f.Go(func() error { _, err := l.Accept(f.Ctx); return err })
	f.Socket(l) // a handshake that Close must not wait for
	time.Sleep(Moment)
	f.Must(f.Go(l.Close)())
	f.Is("a waiting Accept", accepting(), transport.ErrClosed)
	_, err = l.Accept(f.Ctx)
	f.Is("a later Accept", err, fs.ErrClosed)
	f.Must(l.Close())
	f.Works(a, b)

	l = f.Listen(transport.Config{})
	neverAccepted := f.Dial(l, transport.Config{})
	f.Must(l.Close())
	if _, err = neverAccepted.Recv(f.Ctx, 1, nil); !errors.Is(err, io.EOF) {
		f.Is("Recv on a connection that was never accepted", err, transport.ErrPeerLost)
	}
}

func dialNobody(f *Fixture) {
	l := f.Listen(transport.Config{})
	f.Must(l.Close())
	if _, err := f.Transport.Dial(f.Ctx, l.Addr().String(), transport.Config{}); err == nil || f.Ctx.Err() != nil {
		f.Fatalf("Dial gives %v", err)
	}
}

func dialSilentListener(f *Fixture) {
	silent, err := net.Listen(f.Listen(transport.Config{}).Addr().Network(), f.Transport.Address(f.T))
	f.Must(err)
	defer silent.Close()
	_, err = f.Transport.Dial(f.Briefly(), silent.Addr().String(), transport.Config{})
	f.Is("Dial with a deadline", err, context.DeadlineExceeded)
	_, err = f.Transport.Dial(context.Background(), silent.Addr().String(), transport.Config{HandshakeTimeout: Moment})
	f.Is("Dial with a HandshakeTimeout", err, context.DeadlineExceeded)
}

func badHandshakes(f *Fixture) {
	l, rejected := f.ListenForRejects(transport.Config{})
	f.Socket(l) // stalls throughout

	_, err := f.Socket(l).Write(Pattern(4096, 1))
	f.Must(err)
	f.Is("the reason for garbage", rejected(), transport.ErrProtocol)
	f.Must(f.Socket(l).Close())
	f.Is("the reason for hanging up", rejected(), transport.ErrPeerLost)
	f.Works(f.Dial(l, transport.Config{}), f.Accept(l))
}

func handshakeTimeout(f *Fixture) {
	l, rejected := f.ListenForRejects(transport.Config{HandshakeTimeout: Moment})
	socket := f.Socket(l)
	f.Is("the reason", rejected(), context.DeadlineExceeded)
	_, err := io.Copy(io.Discard, socket)
	f.Must(err)
}

func maxHandshakes(f *Fixture) {
	l := f.Listen(transport.Config{MaxHandshakes: 2})
	f.Dial(l, transport.Config{})
	f.Dial(l, transport.Config{})
	_, err := f.Transport.Dial(f.Briefly(), l.Addr().String(), transport.Config{})
	f.Is("a third Dial", err, context.DeadlineExceeded)
	f.Accept(l)
	f.Accept(l)
	f.Works(f.Dial(l, transport.Config{}), f.Accept(l))
}

func stalledHandshakesMakeRoom(f *Fixture) {
	l, rejected := f.ListenForRejects(transport.Config{MaxHandshakes: 2, HandshakeTimeout: 4 * time.Second})
	f.Socket(l)
	f.Socket(l)
	f.Dial(l, transport.Config{})
	f.Accept(l)
	if err := rejected(); !strings.Contains(err.Error(), "MaxHandshakes") {
		f.Errorf("the stalled peer was turned away with %v", err)
	}
}
