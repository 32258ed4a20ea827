package engine

import (
	"encoding/binary"

	"github.com/pinpool/pinpool/internal/link"
)

// The kinds of frame, with what Header.Word and the payload hold.
const (
	kindEager    uint8 = iota + 1 // tag; the message
	kindOffer                     // tag; the length, the path, the flags and the lane's descriptor
	kindInvite                    // offset to write from; the lane's descriptor
	kindPushed                    // 1 if it was all written
	kindPull                      // the path
	kindData                      // offset; the next bytes
	kindWithdraw                  // nothing
	kindAnswer                    // answer
	kindCredit                    // bytes of credit
	kindHalt                      // nothing
	kindBundle                    // tag; several messages
)

var wire = binary.LittleEndian

const (
	offerFixedSize = 12
	maxOfferSize   = offerFixedSize + link.MaxDescriptor
)

type offerFlags uint16

const (
	fromDevice offerFlags = 1 << iota // not every path tells: a network card reads both kinds of memory
	withRelay                         // data frames may follow unasked
)

// putOffer fills in the fixed part in front of a descriptor.
func putOffer(payload []byte, length int, path link.Path, flags offerFlags) {
	wire.PutUint64(payload, uint64(length))
	wire.PutUint16(payload[8:], uint16(path))
	wire.PutUint16(payload[10:], uint16(flags))
}

// parseOffer returns an offer that points into payload.
func parseOffer(payload []byte, maxMessage int64) (o link.Offer, flags offerFlags, err error) {
	if len(payload) < offerFixedSize || len(payload) > maxOfferSize {
		return o, 0, link.Violation("an offer of %d bytes", len(payload))
	}
	o = link.Offer{Len: int(wire.Uint64(payload)), Path: link.Path(wire.Uint16(payload[8:])), Descriptor: payload[offerFixedSize:]}
	if flags = offerFlags(wire.Uint16(payload[10:])); o.Path&(link.Staged|link.DeviceIPC) != 0 {
		flags |= fromDevice
	}
	switch {
	case o.Len <= 0 || int64(o.Len) > maxMessage:
		err = link.Violation("an offer of a message of %d bytes, where the limit is %d", o.Len, maxMessage)
	case flags > withRelay || flags == withRelay && o.Path&relayable == 0 || !o.Path.Single() || o.Path == link.Eager:
		err = link.Violation("an offer by the path %#x", wire.Uint32(payload[8:]))
	}
	return o, flags, err
}

// outcome is what became of an offered message.
type outcome uint8

const (
	delivered outcome = iota
	dropped           // discarded or too long: as with an eager message, the sender is not concerned
	refused
	withdrawn
	pathForbidden
)

// answer ends the exchange about one offer.
type answer struct {
	outcome outcome
	pushed  bool
	path    link.Path // 0 if the receiver has chosen none
}

func (a answer) word() uint64 {
	return uint64(a.outcome) | bit(a.pushed)<<8 | uint64(a.path)<<16
}

func parseAnswer(word uint64) (answer, error) {
	a := answer{outcome(word), word>>8&1 != 0, link.Path(word >> 16)}
	if a.word() != word || a.outcome > pathForbidden || (a.outcome == delivered || a.path != 0) && !a.path.Single() {
		return answer{}, link.Violation("the answer %#x", word)
	}
	return a, nil
}

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}
