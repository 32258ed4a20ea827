package handshake

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/pinpool/pinpool/internal/errkind"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/wait"
)

// Role says which end of a socket this is.
type Role uint8

// The roles.
const (
	Dialling Role = iota
	Listening
)

// Setup makes a link over a fresh socket, beginning with a hello that has our
// limits, and returns the peer's. The socket's deadline passes when ctx ends.
// On success the link owns the socket; on failure this package closes it.
type Setup func(ctx context.Context, socket net.Conn, role Role, ours engine.Limits) (link.Link, engine.Limits, error)

// Serve makes a connection over one socket whose peer dials. cfg has passed Check.
func Serve(ctx context.Context, socket net.Conn, cfg engine.Config, setup Setup) (*engine.Conn, error) {
	ctx, cancel := withDeadline(ctx, cfg)
	defer cancel()
	return connect(ctx, socket, Listening, cfg, cfg.Limits(), setup)
}

// Dial makes a connection over the socket that dial returns. HandshakeTimeout
// covers both steps. cfg has passed Check.
func Dial(ctx context.Context, dial func(context.Context) (net.Conn, error), cfg engine.Config, setup Setup) (*engine.Conn, error) {
	ctx, cancel := withDeadline(ctx, cfg)
	defer cancel()
	socket, err := dial(ctx)
	if err == nil {
		cfg.MaxTotalUnexpectedBytes = 0 // which is a listener's
		return connect(ctx, socket, Dialling, cfg, cfg.Limits(), setup)
	}
	// A socket can notice the deadline a moment before its context does.
	if deadline, _ := ctx.Deadline(); ctx.Err() != nil || time.Until(deadline) <= 0 {
		<-ctx.Done()
		err = fmt.Errorf("%w: %w", ended(ctx), err)
	}
	return nil, err
}

func withDeadline(ctx context.Context, cfg engine.Config) (context.Context, context.CancelFunc) {
	timeout := cfg.WithDefaults().HandshakeTimeout
	return context.WithTimeoutCause(ctx, timeout, errkind.New(
		fmt.Sprintf("the peer did not finish it within %v; check the address, or if it is only slow, raise Config.HandshakeTimeout", timeout),
		context.DeadlineExceeded))
}

func ended(ctx context.Context) error {
	return fmt.Errorf("transport: handshake: %w", context.Cause(ctx))
}

// connect makes a connection over a socket, which it takes over.
func connect(ctx context.Context, socket net.Conn, role Role, cfg engine.Config, ours engine.Limits, setup Setup) (*engine.Conn, error) {
	stop := context.AfterFunc(ctx, func() { _ = socket.SetDeadline(time.Unix(1, 0)) })
	l, theirs, err := setup(ctx, socket, role, ours)
	if ours.Full && err == nil { // the peer should have given up at our hello
		l.Stop()
		err = errors.Join(engine.ErrFull, l.Close())
	}
	switch inTime := stop(); {
	case err != nil:
		if _ = socket.Close(); !inTime {
			err = ended(ctx)
		} else if ours.Full {
			err = engine.ErrFull
		}
		return nil, err
	case !inTime:
		l.Stop()
		return nil, errors.Join(ended(ctx), l.Close())
	}
	c := engine.Open(l, cfg, theirs, wait.ThisProcess)
	if e, ok := socket.(Explainer); ok {
		c.ExplainLink(e.NoBetterLink())
	}
	return c, nil
}
