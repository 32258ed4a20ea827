package transporttest

import (
	"encoding/binary"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport"
)

// The kinds of the engine's frames, for tests that play the peer. They are
// stated again here so that a change of the wire format fails those tests.
const (
	FrameEager uint8 = iota + 1
	FrameOffer
	FrameInvite
	FramePushed
	FramePull
	FrameData
	FrameWithdraw
	FrameAnswer
	FrameCredit
	FrameHalt
	FrameBundle
	FrameDescription
	FrameExpose
	FrameRevoke
	FrameLetGo
	FrameAsk
	FrameServed
	FrameVerdict
	FrameWrite
)

// Words encodes values as the wire formats do.
func Words(values ...uint64) (b []byte) {
	for _, v := range values {
		b = binary.LittleEndian.AppendUint64(b, v)
	}
	return b
}

// Frame makes a frame of any kind.
func Frame(kind uint8, ticket link.Ticket, word uint64, payload ...byte) link.Frame {
	return link.Frame{Header: link.Header{Kind: kind, Ticket: ticket, Word: word}, Payload: payload}
}

// Pull asks for a message from host memory as frames.
func Pull(ticket link.Ticket) link.Frame {
	return Frame(FramePull, ticket, uint64(transport.PathPipelined))
}

// Offer announces a large message with tag 1.
func Offer(ticket link.Ticket, length uint64, path transport.Path, descriptor ...byte) link.Frame {
	fixed := binary.LittleEndian.AppendUint32(Words(length), uint32(path))
	return Frame(FrameOffer, ticket, 1, append(fixed, descriptor...)...)
}

// Delivered answers that a message has arrived by a path.
func Delivered(ticket link.Ticket, path transport.Path) link.Frame {
	return Frame(FrameAnswer, ticket, uint64(path)<<16)
}
