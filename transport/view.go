package transport

import (
	"context"

	"github.com/pinpool/pinpool/transport/internal/engine"
)

// View shows the bytes of a message until it is released. It is a small handle, and its copies are the same view.
type View struct{ v engine.View }

// View receives the message without a buffer of the caller's. A large message that lies in one piece in
// the sender's pool, or in a memfd that is sealed against shrinking, is borrowed: it is read where
// it lies, and its send completes at [View.Release]. Any other is copied, as by [Message.Recv].
func (m Message) View(ctx context.Context) (View, error) {
	v, err := m.m.View(ctx)
	return View{v}, err
}

// Bytes returns the message, or nil after Release. The slice must not be written, nor used after Release.
func (v View) Bytes() []byte { return v.v.Bytes() }

// Borrowed reports whether the bytes are the sender's own memory.
func (v View) Borrowed() bool { return v.v.Borrowed }

// Release ends the view. Trust what was read from a borrowed one only if the error is nil: if
// the sender cancels meanwhile, the bytes stay mapped but may change, and the error is [ErrWithdrawn].
// It is the connection's if that has ended otherwise, and [ErrFreed] from a second Release.
func (v View) Release() error { return v.v.Release() }
