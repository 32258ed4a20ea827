package engine

import (
	"fmt"
	"os"
	"slices"
)

// A blockedError is the error of a context that has ended while a limit held the connection's messages back.
type blockedError struct {
	cause error
	limit string
}

func (e *blockedError) Error() string   { return fmt.Sprintf("%v: transport: %s", e.cause, e.limit) }
func (e *blockedError) Unwrap() []error { return []error{e.cause, ErrLimit} }
func (e *blockedError) Timeout() bool   { return os.IsTimeout(e.cause) }

// blameLimit adds to the error of a context the limit that r may have been waiting behind, if there is one.
func (c *Conn) blameLimit(r *request, cause error) error {
	var limit string
	switch m := r.machine.(type) {
	case *send:
		if m.state == sendQueued {
			limit = c.sender.blocked()
		}
	case *receive:
		if m.state == receivePosted {
			limit = c.receiver.blocking()
		}
	}
	if limit == "" {
		return cause
	}
	return &blockedError{cause, limit}
}

// blocked says which of the peer's limits the next send waits behind, or nothing.
func (out *sender) blocked() string {
	switch s := out.queue.First(); {
	case s == nil:
	case s.eager() && out.credit < cost(s.status.Len), !s.eager() && out.credit < offerCost:
		return "sends wait behind the peer's Config.MaxUnexpectedBytes, or its share of MaxTotalUnexpectedBytes; " +
			"the peer has to receive or Abandon earlier messages, or raise that limit"
	case !s.eager() && !out.hasTicket():
		return fmt.Sprintf("sends wait behind the peer's Config.MaxLargeMessages, which is %d; "+
			"the peer has to receive or Abandon earlier messages, or raise that limit", out.maxOffers)
	}
	return ""
}

// blocking says which of this side's limits may be keeping the peer from sending, or nothing.
func (in *receiver) blocking() string {
	cfg, a := &in.conn.cfg, &in.account
	const remedy = "so the peer may be unable to send; receive or Abandon them, or raise that limit"
	switch {
	case a.left+a.owed < cost(in.conn.maxPayload)+a.batch && cfg.MaxTotalUnexpectedBytes > 0:
		return fmt.Sprintf("unreceived messages fill the %d bytes that Config.MaxUnexpectedBytes and MaxTotalUnexpectedBytes leave the connection, %s",
			cfg.MaxUnexpectedBytes, remedy)
	case a.left+a.owed < cost(in.conn.maxPayload)+a.batch:
		return fmt.Sprintf("unreceived messages fill Config.MaxUnexpectedBytes, which is %d, %s", cfg.MaxUnexpectedBytes, remedy)
	case len(in.offers) == cfg.MaxLargeMessages && !slices.Contains(in.offers, nil):
		return fmt.Sprintf("unreceived messages fill Config.MaxLargeMessages, which is %d, %s", cfg.MaxLargeMessages, remedy)
	}
	return ""
}
