package link

import (
	"errors"
	"fmt"
)

// The errors that links share, which package transport documents.
var (
	ErrPeerLost = errors.New("transport: the peer went away without closing the connection")
	ErrProtocol = errors.New("transport: the peer broke the protocol")
	ErrVersion  = errors.New("transport: the peer speaks another version of the protocol")
	ErrRejected = errors.New("transport: the peer is not allowed to connect")
)

// Violation returns an error that matches ErrProtocol and says what the peer did.
func Violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

// Fatal reports whether err from a transfer ends the connection.
func Fatal(err error) bool { return errors.Is(err, ErrProtocol) || errors.Is(err, ErrPeerLost) }
