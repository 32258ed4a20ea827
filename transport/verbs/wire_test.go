package verbs

import (
	"bytes"
	"testing"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/scatter"
)

func encodeFrame(h frameHeader, payload []byte) []byte {
	b := make([]byte, headerSize)
	h.put(b)
	return append(b, payload...)
}

func encodeDescriptor(addr, stride uint64, keys ...uint32) []byte {
	b := le.AppendUint64(le.AppendUint64(nil, addr), stride)
	for _, key := range keys {
		b = le.AppendUint32(b, key)
	}
	return b
}

func FuzzFrame(f *testing.F) {
	f.Add(encodeFrame(frameHeader{link.Header{Kind: 2, Ticket: 3, Word: 4}, dataFrame, 5}, []byte("payload")))
	f.Add(encodeFrame(frameHeader{typ: creditFrame, credits: 8}, nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		h, payload, err := parseFrame(b)
		if err != nil {
			wantError(t, err, link.ErrProtocol, "")
		} else if len(payload) > maxPayload || !bytes.Equal(encodeFrame(h, payload), b) {
			t.Errorf("%x gives %+v and %x", b, h, payload)
		}
	})
}

// Whatever the descriptor says, the reads must tile the receive buffer, each
// within one region at either end.
func FuzzDescriptor(f *testing.F) {
	const gib = 1 << 30
	f.Add(encodeDescriptor(4096, 100, 7), 100, 30)
	f.Add(encodeDescriptor(1<<40, 2*gib+1, 7), 2*gib+1, 2*gib+1)
	f.Add(encodeDescriptor(1<<40, 2*gib, 7, 8, 9), 5*gib, gib+1)
	f.Add(encodeDescriptor(1<<64-1, 1<<63, 7), 2, 2)
	f.Fuzz(func(t *testing.T, b []byte, length, stride int) {
		d, err := parseDescriptor(b, length)
		if err != nil {
			wantError(t, err, link.ErrProtocol, "")
			return
		}
		if length > 8*gib || stride <= 0 || segmentCount(length, stride) > maxSegments {
			return // no such receive buffer is registered
		}
		whole := (*scatter.Shape)(nil).Cursor(nil, 0)
		s := transfer{own: &binding{stride: stride, segments: make([]segment, maxSegments)}, single: d, left: length, ours: whole, theirs: whole}
		for offset := 0; offset < length; offset = length - s.left {
			to, from := s.nextPiece(maxReadSize)
			last := offset + int(to.Len) - 1
			lastKey, _ := d.key(last)
			if to.Len == 0 || to.Len > maxReadSize || last >= length || length-s.left != last+1 ||
				to.Addr != uintptr(offset) || from != (ibv.Remote{Addr: d.addr + uint64(offset), Key: lastKey}) ||
				offset/stride != last/stride || offset/d.stride != last/d.stride {
				t.Fatalf("at %d of %d it reads %+v from %+v", offset, length, to, from)
			}
		}
	})
}

// If the device completes only the signalled requests, the queue must never stay full.
func TestFullQueueIsAlwaysDueACompletion(t *testing.T) {
	for places := 2; places <= 2*sendQueueDepth; places++ {
		var q sendQueue
		w, signals := newWindow(places), 0
		const requests = 3000
		for i := range requests {
			windowed := i%3 != 0
			if !q.hasRoom() || windowed && !w.hasRoom(&q) {
				q.retired = q.signalled
			}
			if !q.hasRoom() || windowed && !w.hasRoom(&q) {
				t.Fatalf("with %d places it is stuck at %+v", places, q)
			}
			var flags ibv.SendFlags
			if windowed {
				flags = w.take(&q)
			}
			if _, flags = q.next(flags); flags == ibv.Signalled {
				signals++
			}
		}
		if places >= defaultDepth/2 && signals > requests/4 {
			t.Errorf("with %d places, %d of %d requests are signalled", places, signals, requests)
		}
	}
}

var sampleEndpoint = endpoint{QPN: 17, MaxMessage: 1 << 30, MTU: 1024, Depth: 16, MaxReads: 1, Fabric: roceV2IPv4}

func FuzzEndpoint(f *testing.F) {
	f.Add(sampleEndpoint.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		e, err := parseEndpoint(b)
		if err != nil {
			wantError(t, err, link.ErrProtocol, "")
			return
		}
		r, err := routeBetween(sampleEndpoint, e)
		if !bytes.Equal(e.encode(), b) || err == nil && (!validMTU(r.MTU) || r.MaxReads < 1) {
			t.Errorf("%x gives %+v and the route %+v", b, e, r)
		}
	})
}
