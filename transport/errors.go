package transport

import (
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// Errors that say why a connection has ended or was not made. Test for these
// and the others with errors.Is. After the peer's Close, a receive gets io.EOF.
var (
	// ErrClosed follows this side's Close. It also matches fs.ErrClosed.
	ErrClosed = engine.ErrClosed
	// ErrPeerClosed is what a send gets after the peer's Close. It also matches io.EOF.
	ErrPeerClosed = engine.ErrPeerClosed
	// ErrPeerLost says that the peer died, or the way to it broke.
	ErrPeerLost = link.ErrPeerLost
	// ErrProtocol says that the peer sent something invalid or went over a limit.
	ErrProtocol = link.ErrProtocol
	// ErrVersion says that the peer uses another version of a wire format.
	ErrVersion = link.ErrVersion
	// ErrRejected says that one side does not admit the other: it is another
	// user, or does not know the secret.
	ErrRejected = link.ErrRejected
)

// Errors that concern one message. The connection carries on.
var (
	// ErrCanceled is the result of a request that Cancel ended.
	ErrCanceled = engine.ErrCanceled
	// ErrWithdrawn is what a receive gets if the send that it had matched was cancelled or failed.
	ErrWithdrawn = engine.ErrWithdrawn
	// ErrRefused is what a large send gets if the receive that it had matched was cancelled or failed.
	ErrRefused = engine.ErrRefused
	// ErrForbidden says that the message needs a path in either side's Config.Forbid.
	ErrForbidden = engine.ErrForbidden
	// ErrTooLarge says that the message is over the peer's Config.MaxMessageBytes.
	ErrTooLarge = engine.ErrTooLarge
	// ErrFault says that the buffer could not be read or written, for instance
	// because its file was truncated, or its GPU has no access to it.
	ErrFault = safecopy.ErrFault
	// ErrStale says that a request's buffer is known to have been unmapped or freed.
	ErrStale = engine.ErrStale
	// ErrRevoked is what a read or write gets for a window that was revoked, or for an id that never existed.
	ErrRevoked = engine.ErrRevoked
	// ErrLimit says that a request needs more than a limit allows, which the error names. It is also matched,
	// beside the context's error, when a context ends while a limit is holding the connection's messages back.
	ErrLimit = engine.ErrLimit
)

// Errors that report a mistake of the caller's.
var (
	// ErrInvalid is from a bad Buf, extent or other argument, or from a use of a window that it does not allow.
	ErrInvalid = engine.ErrInvalid
	// ErrActive is from starting a request that has not completed.
	ErrActive = engine.ErrActive
	// ErrInactive is from waiting for a request that was never started.
	ErrInactive = engine.ErrInactive
	// ErrFreed is from a freed Request, a Message that was received or discarded, or a zero value.
	ErrFreed = engine.ErrFreed
)

// TooLongError says that a message did not fit the receive buffer. Its fields
// are Len, the message's length, and BufferLen. A *TooLongError also matches
// io.ErrShortBuffer.
type TooLongError = engine.TooLongError
