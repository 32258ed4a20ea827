package engine

import (
	"math"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// A bundle is one frame with several small messages of one tag, each behind a byte with its
// length. They share the frame's cache lines, and its cost at both ends.
const (
	maxBundled    = 128 // bytes of one message
	maxBundleSize = link.MinPayload
	// maxBundleCount lets the receiver begin while the sender packs the rest.
	maxBundleCount = 16
)

// addToBundle starts an idle send as a part of the next bundle, if it can be one.
// sendBundle must follow before anything else is done with the connection.
func (out *sender) addToBundle(r *request) bool {
	length := len(r.payload.Host)
	if length > min(maxBundled, out.eagerLimit) || !r.payload.plain() {
		return false
	}
	if n := len(out.bundled); n == 0 {
		out.bundleSize = 0
	} else if n == maxBundleCount || r.tag != out.bundled[0].tag || out.bundleSize+length >= maxBundleSize {
		return false
	}
	out.bundleSize += 1 + length
	out.bundled = append(out.bundled, r)
	r.activate()
	return true
}

// sendBundle sends what addToBundle has collected. Whatever keeps it from that, each send meets again on its usual way.
func (out *sender) sendBundle() {
	sends := out.bundled
	if len(sends) == 0 {
		return
	}
	price := int64(out.bundleSize-len(sends)) + int64(len(sends))*messageOverhead
	bundled := len(sends) > 1 && out.mayGoAtOnce(price) && out.trySendBundle()
	if bundled {
		out.paidFor(len(sends), out.bundleSize-len(sends))
	}
	for _, r := range sends {
		if bundled || out.sendAtOnce(r.tag, r.payload.Host) {
			r.setReceipt(len(r.payload.Host))
			r.waiter.End()
		} else {
			r.machine.start()
		}
	}
	out.bundled = sends[:0]
}

func (out *sender) trySendBundle() (sent bool) {
	var fault error
	defer safecopy.End(safecopy.Begin(), &fault)
	if out.bundle == nil {
		out.bundle = make([]byte, maxBundleSize)
	}
	rest := out.bundle
	for _, r := range out.bundled {
		rest[0] = byte(len(r.payload.Host))
		rest = rest[1+copy(rest[1:], r.payload.Host):]
	}
	sent, _ = out.conn.link.Send(link.Header{Kind: kindBundle, Word: uint64(out.bundled[0].tag)}, out.bundle[:out.bundleSize])
	return sent
}

func (in *receiver) onBundle(tag Tag, data []byte) error {
	for data = in.unpack(tag, data); len(data) > 0; data = in.unpack(tag, data) {
		end := 1 + int(data[0])
		if end > len(data) {
			return link.Violation("a bundle that ends within a message")
		}
		if err := in.onEager(tag, data[1:end]); err != nil {
			return err
		}
		data = data[end:]
	}
	return nil
}

// unpack is the short way for the messages at the front of a bundle that fit posted receives. It returns the rest.
func (in *receiver) unpack(tag Tag, data []byte) (rest []byte) {
	var fault error
	defer safecopy.End(safecopy.Begin(), &fault)
	q := in.match.queue(tag)
	if rest = data; int64(len(data))*cost(1) > in.account.left || in.conn.cfg.MaxMessageBytes < math.MaxUint8 || !q.abandoned.Empty() {
		return rest // each message has to be looked at by itself
	}
	for len(rest) > 0 {
		r, length := q.posted.First(), int(rest[0])
		if r == nil || !r.takesFrames() || length >= len(rest) || length > len(r.payload.Host) {
			break
		}
		copy(r.payload.Host, rest[1:1+length])
		rest = rest[1+length:]
		in.settle(length)
		r.takeEager(length)
	}
	return rest
}
