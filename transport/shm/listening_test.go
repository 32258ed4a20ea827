package shm

import (
	"context"
	"errors"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// crowdedListener returns a listener that has not accepted its first peer, and
// whose socket takes no more. The thousands in between have given up, which frees
// their descriptors but not their places.
func crowdedListener(f *tt.Fixture) *transport.Listener {
	l := f.Listen(transport.Config{MaxHandshakes: 1})
	f.Dial(l, transport.Config{})
	for f.Ctx.Err() == nil {
		socket, err := net.Dial(l.Addr().Network(), l.Addr().String())
		if errors.Is(err, unix.EAGAIN) {
			return l
		}
		f.Must(err)
		f.Must(socket.Close())
	}
	f.Fatal("the listener's backlog never fills")
	return nil
}

func TestDialsWaitForASlowListener(t *testing.T) {
	dial := func(ctx context.Context, l *transport.Listener, timeout time.Duration) error {
		c, err := plain.Dial(ctx, l.Addr().String(), transport.Config{HandshakeTimeout: timeout})
		if err != nil {
			return err
		}
		return errors.Join(c.Send(ctx, 1, tt.Pattern(tt.Small, 1)), c.Close())
	}

	t.Run("until it accepts", func(t *testing.T) {
		f := plain.Fixture(t)
		l := crowdedListener(f)
		dials := make([]func() error, 50)
		for i := range dials {
			dials[i] = f.Go(func() error { return dial(f.Ctx, l, tt.Patience) })
		}
		f.Is("Dial with a deadline", dial(f.Briefly(), l, tt.Patience), context.DeadlineExceeded)
		f.Accept(l)
		for range dials {
			f.Expect(f.Accept(l), 1, tt.Small, 1)
		}
		for _, result := range dials {
			f.Must(result())
		}
	})
	t.Run("until the handshake's timeout", func(t *testing.T) {
		f := plain.Fixture(t)
		l := crowdedListener(f)
		f.Is("Dial", f.Go(func() error { return dial(context.Background(), l, tt.Moment) })(), context.DeadlineExceeded)
	})
	t.Run("until it closes", func(t *testing.T) {
		f := plain.Fixture(t)
		l := crowdedListener(f)
		waiting := f.Go(func() error { return dial(f.Ctx, l, tt.Patience) })
		f.Is("Dial with a deadline", dial(f.Briefly(), l, tt.Patience), context.DeadlineExceeded)
		f.Must(l.Close())
		if err := waiting(); err == nil || errors.Is(err, unix.EAGAIN) || f.Ctx.Err() != nil {
			t.Errorf("the waiting Dial gives %v", err)
		}
	})
}

func TestCloseRemovesOnlyItsOwnSocket(t *testing.T) {
	f := plain.Fixture(t)
	first := f.Listen(transport.Config{})
	path := first.Addr().String()
	f.Must(os.Remove(path))
	second, err := plain.Listen(path, transport.Config{})
	f.Must(err)
	defer second.Close()
	f.Must(first.Close())
	_, err = os.Lstat(path)
	f.Is("the second listener's socket, after the first has closed", err, nil)
	f.Works(f.Dial(second, transport.Config{}), f.Accept(second))

	f.Must(errors.Join(os.Remove(path), os.WriteFile(path, nil, 0o600), second.Close()))
	_, err = os.Lstat(path)
	f.Is("a file in the socket's place, after the listener has closed", err, nil)
}
