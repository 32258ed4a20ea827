package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/pinpool/pinpool/transport"
)

var errNoStream = fmt.Errorf("%w: a message is too long to be part of a stream; use package stream at both ends", transport.ErrProtocol)

type reader struct {
	messages *transport.Conn
	deadline deadline

	mu   sync.Mutex     // guards the rest
	view transport.View // of a piece that did not fit the caller's buffer
	rest []byte         // what is unread of it
	err  error          // what has ended the stream
}

func (r *reader) init(c *transport.Conn) {
	r.messages = c
	r.deadline.renew()
}

func (r *reader) read(b []byte) (n int, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	ctx := r.deadline.context()
	switch {
	case ctx.Err() != nil:
		return 0, context.Cause(ctx)
	case len(b) == 0:
		return 0, nil
	case len(r.rest) > 0:
		return r.takeRest(b), nil
	case r.err != nil:
		return 0, r.err
	}
	switch n, err = r.receive(ctx, b); {
	case n > 0:
		return n, nil
	case errors.Is(err, context.Canceled):
		return 0, context.Cause(ctx)
	case err == nil:
		r.err = io.EOF
	case errors.Is(err, io.ErrShortBuffer):
		r.err = errNoStream
	default:
		r.err = socketError(ctx, err)
	}
	return 0, r.err
}

// receive takes the next piece. A buffer that is sure to hold it gets it straight from the link. For a
// smaller one it finds the length first, so that a waiting stream needs no buffer of its own.
func (r *reader) receive(ctx context.Context, b []byte) (int, error) {
	limit := r.messages.EagerLimit()
	if len(b) >= limit {
		return r.messages.Recv(ctx, tag, b[:limit])
	}
	m, err := r.messages.Probe(ctx, tag)
	if err != nil {
		return 0, err
	}
	// The piece is here and claimed, so the deadline must not come between it and the caller.
	ctx = context.Background()
	switch {
	case m.Len() <= len(b):
		return m.Recv(ctx, b)
	case m.Len() > limit:
		m.Discard()
		return 0, io.ErrShortBuffer
	}
	if r.view, err = m.View(ctx); err != nil {
		return 0, err
	}
	r.rest = r.view.Bytes()
	return r.takeRest(b), nil
}

func (r *reader) takeRest(b []byte) int {
	n := copy(b, r.rest)
	if r.rest = r.rest[n:]; len(r.rest) == 0 {
		_ = r.view.Release() // only a borrowed view can fail, and an eager message is never borrowed
		r.view, r.rest = transport.View{}, nil
	}
	return n
}
