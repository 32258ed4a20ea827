package bench

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"sync"

	"github.com/pinpool/pinpool/transport"
)

// A framedSocket puts a length before each message, so that the receiver need not know it.
// Any number of goroutines may send, and one may receive.
type framedSocket struct {
	socket
	in     *bufio.Reader
	length [4]byte

	mu    sync.Mutex
	frame []byte // guarded by mu; it makes a message one write
}

// framed returns a Conn that keeps the boundaries of messages, as a *transport.Conn does by itself.
func framed(conn Conn) Conn {
	if s, ok := conn.(socket); ok {
		return &framedSocket{socket: s, in: bufio.NewReader(s.Conn)}
	}
	return conn
}

func (s *framedSocket) Send(_ context.Context, _ transport.Tag, b []byte) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.frame = append(binary.LittleEndian.AppendUint32(s.frame[:0], uint32(len(b))), b...)
	_, err := s.Write(s.frame)
	return err
}

func (s *framedSocket) Recv(_ context.Context, _ transport.Tag, b []byte) (int, error) {
	if _, err := io.ReadFull(s.in, s.length[:]); err != nil {
		return 0, err
	}
	n := int(binary.LittleEndian.Uint32(s.length[:]))
	if n > len(b) {
		return 0, fmt.Errorf("a message of %d bytes does not fit in %d", n, len(b))
	}
	return io.ReadFull(s.in, b[:n])
}
