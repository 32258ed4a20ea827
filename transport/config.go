package transport

import "time"

// Config holds the settings that all transports share. The zero value of each
// field is its default, and the two ends need not agree.
type Config struct {
	// Forbid is a set of paths, such as PathPipelined|PathStaged, that no message
	// of the connection may take, in either direction. One that would have to
	// fails with ErrForbidden. PathEager cannot be forbidden. Without PathPipelined,
	// large messages always take their direct path, also where that is the slower one.
	Forbid Path

	// MaxMessageBytes is the largest message that the peer may send. A larger
	// one fails at the sender with ErrTooLarge. The default is 64 GiB.
	MaxMessageBytes int64

	// MaxUnexpectedBytes is how much may arrive ahead of its receives without the
	// sender waiting, which it does from about 1.25 times that. An eager message
	// counts as its length plus 256 bytes, and a large one, which stays with its
	// sender, as 428. The default is 4 MiB.
	MaxUnexpectedBytes int64

	// MaxHandshakes bounds the connections that a listener has taken and Accept
	// has not returned yet. The default is 128.
	MaxHandshakes int

	// HandshakeTimeout bounds setting up a connection. The default is 10 s.
	HandshakeTimeout time.Duration

	// CloseTimeout bounds how long Close waits for the peer. The default is 5 s.
	CloseTimeout time.Duration

	// OnReject, if set, is told why a listener turned a peer away, which Accept
	// never reports. It is called from many goroutines, and must not call the
	// listener's Close.
	OnReject func(error)

	// MaxLargeMessages is how many large messages the peer can have sent and this side not
	// received, before the peer waits. The default is 1,024, and the most is 16,384.
	MaxLargeMessages int

	// MaxConns bounds a listener's connections. One counts from its handshake until it is closed, or has
	// ended without messages. Beyond it Dial fails at once, with ErrLimit. The default is no bound, or with
	// MaxTotalUnexpectedBytes 1,024, or as many as that has room for.
	MaxConns int

	// MaxTotalUnexpectedBytes bounds what all of a listener's connections together hold and have not
	// received. Each of the MaxConns has an equal share, of at least 32 KiB, which lowers its
	// MaxUnexpectedBytes to a little over half of that. The default is no bound. Beside it, each
	// window that a peer has open takes about 400 bytes.
	MaxTotalUnexpectedBytes int64
}
