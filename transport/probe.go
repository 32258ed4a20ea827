package transport

import (
	"context"

	"github.com/pinpool/pinpool/transport/internal/engine"
)

// Message is a message that a probe has claimed: no other receive or probe gets
// it. Until it is received or discarded it counts against
// Config.MaxUnexpectedBytes, and the send of a large one does not complete.
type Message struct{ m engine.Message }

// Probe waits for the next message with the tag, and claims it. Unlike Recv it
// also looks when ctx has already ended, so such a context makes it a poll.
func (c *Conn) Probe(ctx context.Context, tag Tag) (Message, error) {
	m, err := c.engine().Probe(ctx, engine.Tag(tag))
	return Message{m}, err
}

// ProbeAny is Probe for the oldest message of any tag. A receive or a Probe that
// waits for a message's own tag comes first.
func (c *Conn) ProbeAny(ctx context.Context) (Message, error) {
	m, err := c.engine().ProbeAny(ctx)
	return Message{m}, err
}

// Tag is the message's tag.
func (m Message) Tag() Tag { return Tag(m.m.Tag) }

// Len is the message's length, as the peer states it. It is at most Config.MaxMessageBytes.
func (m Message) Len() int { return m.m.Len }

// Recv receives the message into b. If it does not fit, the error is a
// [*TooLongError] and the message stays claimed.
func (m Message) Recv(ctx context.Context, b []byte) (n int, err error) { return m.m.Recv(ctx, b) }

// StartRecv is Recv as a started request. Started again, the request receives
// the next message with the same tag.
func (m Message) StartRecv(b Buf) (Request, error) {
	r, err := m.m.StartRecv(b.b)
	return Request{r}, err
}

// Discard drops the message. It does nothing if the message was received.
func (m Message) Discard() { m.m.Discard() }
