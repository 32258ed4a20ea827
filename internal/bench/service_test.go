package bench

import (
	"errors"
	"net"
	"testing"
	"time"
)

func TestServiceChecksItsReplies(t *testing.T) {
	pipeEnd := func(c net.Conn) Conn {
		conn, _ := newSocket(t.Context(), c, nil) // It returns the error that it is given.
		t.Cleanup(func() { conn.Close() })
		return framed(conn)
	}
	near, far := net.Pipe()
	c := ServiceCase{Size: 5000, Time: time.Hour}
	go answerCalls(t.Context(), &faultyConn{pipeEnd(far), 3}, c.Size, func(error) {})
	if _, err := c.measure(t.Context(), []Conn{pipeEnd(near)}); !errors.Is(err, errCorrupt) {
		t.Errorf("with the third call damaged: %v", err)
	}
}
