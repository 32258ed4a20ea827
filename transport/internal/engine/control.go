package engine

import (
	"errors"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/transport/internal/list"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// A notice is a control frame that waits for room. Those go before all others, and cost no
// credit. Their queue is bounded, since a ticket stays in use until its last frame has left.
type notice struct {
	node list.Node[notice] // in Conn.control
	link.Header
	payload     []byte
	description []byte  // of a list, which goes ahead in frames of its own
	sent        int     // bytes of it
	window      *window // that it announces
}

var spareNotices spare.Pool[notice]

func newNotice(h link.Header) *notice {
	n := spareNotices.Take()
	n.node.Owner, n.Header = n, h
	return n
}

func (n *notice) recycle() {
	if n.node.Unlink(); n.window != nil {
		n.window.unsent = nil
	}
	*n = notice{payload: n.payload[:0], description: n.description[:0]}
	spareNotices.Put(n)
}

// emit sends a control frame now, or as soon as there is room.
func (c *Conn) emit(h link.Header) {
	if c.life.phase < flushing && (!c.control.Empty() || !c.sendControl(h, nil)) {
		c.control.Push(&newNotice(h).node)
	}
}

// emitNotice is emit for a frame with a payload, on an open connection.
func (c *Conn) emitNotice(n *notice) {
	if c.control.Push(&n.node); c.control.First() == n {
		c.sendNotice(n)
	}
}

// sendNotice sends as much of the first notice as there is room for.
func (c *Conn) sendNotice(n *notice) (worked, done bool) {
	for n.sent < len(n.description) {
		piece := n.description[n.sent:min(len(n.description), n.sent+c.maxPayload)]
		if !c.sendFrame(link.Header{Kind: kindDescription, Word: uint64(len(n.description))}, piece) {
			return worked, false
		}
		n.sent, worked = n.sent+len(piece), true
	}
	if !c.sendControl(n.Header, n.payload) {
		return worked, false
	}
	n.recycle()
	return true, true
}

func (c *Conn) sendControl(h link.Header, payload []byte) bool {
	switch h.Kind {
	case kindInvite:
		return c.receiver.sendInvitation(h)
	case kindAnswer:
		return c.receiver.sendAnswer(h)
	case kindLetGo:
		return c.client.sendLetGo(h)
	}
	return c.sendFrame(h, payload)
}

// sendFrame sends a frame whose payload is the engine's own memory.
func (c *Conn) sendFrame(h link.Header, payload []byte) bool {
	sent, err := c.link.Send(h, payload)
	if err != nil {
		c.life.fault = err
	}
	return sent
}

// sendUsersFrame sends a frame whose payload may be the program's memory. Its error concerns only that.
func (c *Conn) sendUsersFrame(h link.Header, payload []byte) (bool, error) {
	sent, err := c.link.Send(h, payload)
	if err != nil && !errors.Is(err, safecopy.ErrFault) {
		c.life.fault, err = err, nil
	}
	return sent, err
}

// flushControl sends the control frames that wait, and credit that is due.
func (c *Conn) flushControl() (worked bool) {
	for done := true; done && !c.control.Empty(); {
		var some bool
		some, done = c.sendNotice(c.control.First())
		worked = worked || some
	}
	if a := &c.receiver.account; a.due() && c.life.phase < flushing && c.sendFrame(link.Header{Kind: kindCredit, Word: uint64(a.owed)}, nil) {
		a.paid()
		worked = true
	}
	return worked
}

// owesAnswer reports whether the answer to an offer waits for room.
func (c *Conn) owesAnswer() bool {
	for n := range c.control.All {
		if n.Kind == kindAnswer {
			return true
		}
	}
	return false
}

func (c *Conn) dropControl() {
	for n := range c.control.All {
		n.recycle()
	}
}
