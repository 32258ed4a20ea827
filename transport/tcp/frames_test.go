package tcp

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/pinpool/pinpool/internal/link"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// trickle is a stream that moves a random number of bytes, often none.
type trickle struct {
	*rand.Rand
	bytes.Buffer
}

func (s *trickle) some(n int) int { return min(n, s.IntN(2)*s.IntN(1<<s.IntN(18))) }

func (s *trickle) read(b []byte) (int, error) { return copy(b, s.Next(s.some(len(b)))), nil }

func (s *trickle) write(first, second []byte) (int, error) {
	n := s.some(len(first) + len(second))
	s.Write(first[:min(n, len(first))])
	s.Write(second[:max(0, n-len(first))])
	return n, nil
}

// FuzzDecoder gives a reader any bytes in any pieces. Its frames may hold only those, and it may write only where it is told to.
func FuzzDecoder(f *testing.F) {
	f.Add(uint64(1), append(appendHeader(nil, link.Header{Kind: 1}, ordinary, 2), 7, 8))
	f.Add(uint64(2), appendHeader(append(appendHeader(nil, link.Header{}, long, 5000), tt.Pattern(5000, 1)...), link.Header{}, last, 0))
	f.Add(uint64(3), appendHeader(nil, link.Header{}, ordinary, 1<<32-1))
	f.Add(uint64(4), []byte("GET / HTTP/1.1\r\n\r\n"))
	f.Fuzz(func(t *testing.T, seed uint64, input []byte) {
		s, memory := &trickle{Rand: rand.New(rand.NewPCG(seed, 0))}, make([]byte, 200)
		s.Write(input)
		r := reader{stream: s, place: func(link.Header) []byte { return memory[:s.IntN(2)*100] }}
		for rest := input; ; {
			frame, err := r.peek()
			if err != nil || frame == nil && s.Len() == 0 {
				if err != nil && !errors.Is(err, link.ErrProtocol) && !errors.Is(err, io.EOF) || len(r.buffer) > 2*link.MaxPayload || bytes.Count(memory[100:], []byte{0}) != 100 {
					t.Errorf("it ends with %v and a buffer of %d bytes, or has written beyond its place", err, len(r.buffer))
				}
				return
			}
			if frame != nil {
				var found bool
				if _, rest, found = bytes.Cut(rest, frame.Payload); !found || len(frame.Payload) > link.MaxPayload {
					t.Fatalf("a payload of %d bytes is too long, or was not in the input", len(frame.Payload))
				}
				r.advance()
			}
		}
	})
}

func TestALongFrameThatIsCutLeavesTheStreamInOrder(t *testing.T) {
	const size = 300_000
	message := bytes.Repeat([]byte{1}, size)
	for seed := range uint64(100) {
		s := &trickle{Rand: rand.New(rand.NewPCG(seed, 0))}
		w, sent := writer{stream: s}, 0
		for stop := s.IntN(size); w.open == 0 && sent == 0 || sent < stop; {
			n, _ := w.sendLong(link.Header{Kind: 1, Word: uint64(sent)}, message[sent:])
			sent += n
		}
		if ok, err := w.send(link.Header{Kind: 2}, ordinary, []byte("next")); !ok {
			t.Fatalf("a frame cannot wait behind a long one: %v", err)
		}
		for w.cutLong(); !w.idle(); {
			w.flush()
		}
		got, next := make([]byte, size), ""
		for r := (reader{stream: s, place: func(h link.Header) []byte { return got[h.Word:] }}); next == ""; {
			switch f, err := r.peek(); {
			case err != nil:
				t.Fatal(err)
			case f == nil:
			case f.Kind == 2:
				next = string(f.Payload)
			default:
				copy(got[f.Word:], f.Payload)
				r.advance()
			}
		}
		if next != "next" || bytes.Count(got[:sent], message[:1]) != sent || bytes.Contains(got[sent:], message[:1]) {
			t.Fatalf("seed %d: after %d bytes, the next frame is %q", seed, sent, next)
		}
	}
}
