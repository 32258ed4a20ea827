package stream

import (
	"context"
	"errors"
	"sync"
	"syscall"

	"github.com/pinpool/pinpool/transport"
)

type writer struct {
	messages *transport.Conn
	deadline deadline

	mu        sync.Mutex // guards the rest, and keeps the pieces of a Write together
	pieceSize int
	closed    bool
}

func (w *writer) init(c *transport.Conn) {
	w.messages, w.pieceSize = c, c.EagerLimit()
	w.deadline.renew()
}

func (w *writer) write(b []byte) (n int, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	ctx := w.deadline.context()
	if ctx.Err() != nil {
		return 0, context.Cause(ctx)
	}
	for n < len(b) {
		piece := b[n:min(n+w.pieceSize, len(b))]
		switch err := w.messages.Send(ctx, tag, piece); {
		case err == nil:
			n += len(piece)
		case errors.Is(err, transport.ErrTooLarge) && len(piece) > 1:
			w.pieceSize = len(piece) / 2 // the peer's Config.MaxMessageBytes is no limit on a Write
		default:
			return n, socketError(ctx, err)
		}
	}
	return n, nil
}

// close only starts the empty piece, which may have to wait for credit. Closing the
// connection frees the request, and tells the peer the same if the piece has not left.
func (w *writer) close() error {
	w.deadline.end(syscall.EPIPE)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return nil
	}
	w.closed = true
	_, err := w.messages.StartSend(tag, transport.Buf{})
	if errors.Is(err, transport.ErrPeerClosed) {
		return nil // nobody is left to tell
	}
	return socketError(context.Background(), err)
}
