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
			const limit = 1 << 20
			w, size := s.nextWork(limit, ibv.MaxPieces)
			last := offset + size - 1
			lastKey, _ := d.key(last)
			if size == 0 || size > limit || last >= length || length-s.left != last+1 ||
				w.Remote != (ibv.Remote{Addr: d.addr + uint64(offset), Key: lastKey}) || offset/d.stride != last/d.stride {
				t.Fatalf("at %d of %d it posts %+v", offset, length, w)
			}
			for _, to := range w.Local[:w.Count] {
				if to.Addr != uintptr(offset) || offset/stride != (offset+int(to.Len)-1)/stride {
					t.Fatalf("at %d of %d it reads into %+v", offset, length, to)
				}
				offset += int(to.Len)
			}
		}
	})
}

// If the device completes only the signalled requests, the queue must never stay full, also where its numbers wrap.
func TestFullQueueIsAlwaysDueACompletion(t *testing.T) {
	const requests, first = 3000, 1<<32 - 1000
	for _, size := range []int{16, 32} {
		q, signals, completed := sendQueue{size: size, posted: first, signalled: first, retired: first}, 0, uint32(first)
		for range requests {
			if q.room() == 1 {
				q.retire(completed)
			}
			if q.room() <= 1 || q.room() > size {
				t.Fatalf("it is stuck at %+v", q)
			}
			var w ibv.Work
			if q.number(&w); w.Flags == ibv.Signalled {
				_, _, completed = parseSendID(w.ID)
				signals++
			}
		}
		if signals > requests/4 {
			t.Errorf("with %d places, %d of %d requests are signalled", size, signals, requests)
		}
	}
}

var sampleEndpoint = endpoint{QPNs: [queueKinds]uint32{17, 18}, MaxMessage: 1 << 30, MTU: 1024, Depth: 16, MaxReads: 1, Fabric: roceV2IPv4}

func FuzzEndpoint(f *testing.F) {
	f.Add(sampleEndpoint.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		e, err := parseEndpoint(b)
		if err != nil {
			wantError(t, err, link.ErrProtocol, "")
			return
		}
		r, err := routeBetween(sampleEndpoint, e, 0)
		if !bytes.Equal(e.encode(), b) || err == nil && (!validMTU(r.MTU) || r.MaxReads < 1) {
			t.Errorf("%x gives %+v and the route %+v", b, e, r)
		}
	})
}
