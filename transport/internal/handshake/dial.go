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

// Setup makes a link over a fresh socket, beginning with a hello that has our
// limits, and returns the peer's. The socket's deadline passes when ctx ends.
// On success the link owns the socket; on failure Connect closes it.
type Setup func(ctx context.Context, socket net.Conn, ours engine.Limits) (link.Link, engine.Limits, error)

// WithDeadline bounds ctx by cfg's HandshakeTimeout.
func WithDeadline(ctx context.Context, cfg engine.Config) (context.Context, context.CancelFunc) {
	timeout := cfg.WithDefaults().HandshakeTimeout
	return context.WithTimeoutCause(ctx, timeout, errkind.New(
		fmt.Sprintf("the peer did not finish it within %v; if it is only slow, raise Config.HandshakeTimeout", timeout),
		context.DeadlineExceeded))
}

// Ended is the error of a handshake whose context has ended.
func Ended(ctx context.Context) error {
	return fmt.Errorf("transport: handshake: %w", context.Cause(ctx))
}

// Connect makes a connection over a socket, which it takes over. cfg has passed Check.
func Connect(ctx context.Context, socket net.Conn, cfg engine.Config, setup Setup) (*engine.Conn, error) {
	ctx, cancel := WithDeadline(ctx, cfg)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = socket.SetDeadline(time.Unix(1, 0)) })
	l, theirs, err := setup(ctx, socket, cfg.Limits())
	switch inTime := stop(); {
	case err != nil:
		if _ = socket.Close(); !inTime {
			err = Ended(ctx)
		}
		return nil, err
	case !inTime:
		l.Stop()
		return nil, errors.Join(Ended(ctx), l.Close())
	}
	return engine.Open(l, cfg, theirs, wait.ThisProcess), nil
}
