package engine

import (
	"errors"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// Over a link.Streamer, contiguous host memory goes as long frames, straight from one buffer to the other. A
// message's last byte always has an ordinary frame, so one whose long frame was cut short never seems whole.

func (s *send) goesLong() bool {
	return s.conn.streamer != nil && s.payload.plain() && s.payload.offset < s.status.Len-1 &&
		(s.conn.sender.long == s || s.status.Len-s.payload.offset > s.conn.maxPayload)
}

// streamLong is stream for a send that goesLong.
func (s *send) streamLong() bool {
	c, p := s.conn, &s.payload
	taken, open, err := c.streamer.SendLong(link.Header{Kind: kindData, Ticket: s.ticket, Word: uint64(p.offset)}, p.Host[p.offset:s.status.Len-1])
	if p.offset, c.sender.long = p.offset+taken, nil; open {
		c.sender.long = s
	}
	if errors.Is(err, safecopy.ErrFault) {
		s.cancel(err)
		return true
	} else if err != nil {
		c.life.fault = err
	}
	return taken > 0
}

// endLong follows each move of a send.
func (out *sender) endLong(s *send) {
	if out.long != s {
		return
	}
	if out.long = nil; !out.conn.life.ended() {
		out.conn.streamer.CutLong()
	}
}

// placeOf returns the rest of the buffer that a data frame is the next for, or nil.
func (in *receiver) placeOf(h link.Header) []byte {
	m := in.unanswered(h.Ticket)
	if h.Kind != kindData || m == nil || m.receive == nil {
		return nil
	}
	if r := m.receive; r.state == receivePulling && r.payload.plain() && h.Word == uint64(r.payload.offset) {
		return r.payload.Host[h.Word:r.status.Len]
	}
	return nil
}
