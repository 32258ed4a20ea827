package transport

import (
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/readable"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// Traffic is a number of Messages, and their Bytes.
type Traffic = engine.Traffic

// FallbackReason sorts the errors of Status.Fallback into a few kinds.
type FallbackReason = engine.FallbackReason

// The reasons.
const (
	// FallbackNoDirectPath is that of every large message on a link without one, such as TCP.
	FallbackNoDirectPath FallbackReason = engine.NoDirectPath
	// FallbackPeer says that the cause lies at the other end, whose statistics have it.
	FallbackPeer FallbackReason = engine.PeerChose
	// FallbackShortPieces is for a list that is faster to pack.
	FallbackShortPieces FallbackReason = engine.ShortPieces
	// FallbackLimit is for a cause that matches ErrLimit.
	FallbackLimit FallbackReason = engine.AtLimit
	// FallbackMemory is for the rest: this end could not share, map, register or fetch the memory.
	FallbackMemory FallbackReason = engine.OwnMemory
)

// Stats is what a connection has done so far. Its maps have no entries that are zero.
type Stats struct {
	// Sent and Received count what has arrived, by path: an eager message when the link takes or gives
	// it, and a large one when it is whole. This side's writes and reads of windows count too.
	Sent, Received map[Path]Traffic
	// Fallbacks counts those of them that had a Status.Fallback.
	Fallbacks map[FallbackReason]uint64
	// CreditWait is how long sends have waited behind the peer's Config.MaxUnexpectedBytes.
	CreditWait time.Duration
}

// Stats returns the connection's figures, also after its end.
func (c *Conn) Stats() Stats { return Stats(c.engine().Stats()) }

// ListenerStats is what a listener and its connections have done so far.
type ListenerStats struct {
	Conns              int    // that count against Config.MaxConns now
	Admitted, Rejected uint64 // peers
	Total              Stats  // of all connections that it has made
}

// Stats returns the listener's figures, also after Close.
func (l *Listener) Stats() ListenerStats {
	s := (*handshake.Listener)(l).Stats()
	return ListenerStats{s.Conns, s.Admitted, s.Rejected, Stats(s.Total)}
}

// LinkKind names what carries a connection.
type LinkKind = link.Kind

// The links, from the fastest.
const (
	LinkShm   LinkKind = link.SharedMemory
	LinkVerbs LinkKind = link.Verbs
	LinkTCP   LinkKind = link.TCP
)

// Link describes what carries a connection.
type Link struct {
	Kind LinkKind
	// Fallback says why package auto got no faster link. It is an explanation, not a failure.
	Fallback error
}

// Link says what carries the connection.
func (c *Conn) Link() Link {
	kind, noBetter := c.engine().Link()
	return Link{kind, readable.Error(noBetter)}
}
