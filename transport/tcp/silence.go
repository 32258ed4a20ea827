package tcp

import (
	"fmt"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// maxSilence is how long a TCP peer's machine may acknowledge nothing. Only tests change it.
var maxSilence = 10 * time.Second

// limitSilence ends the connection when the peer's machine stops answering. Keep-alive covers only the time while
// nothing is under way. TCP_USER_TIMEOUT would cover the rest, but also ends a peer that is merely stopped.
func (s *socket) limitSilence(conn *net.TCPConn, limit time.Duration) {
	_ = conn.SetKeepAliveConfig(handshake.KeepAlive) // a sandbox may lack it
	s.silence = time.AfterFunc(time.Hour, func() {
		switch silent, awaited, err := silenceOf(conn); {
		case err != nil: // it is closed
		case awaited && silent >= limit:
			cause := fmt.Errorf("its machine has not answered for %v; check the network: %w", limit, syscall.ETIMEDOUT)
			s.failure.CompareAndSwap(nil, &cause)
			_ = conn.CloseRead()
		default:
			s.silence.Reset(max(limit-silent, limit/10))
		}
	})
	s.silence.Reset(limit)
}

// silenceOf returns the time since the last acknowledgement, and whether one is overdue.
func silenceOf(conn *net.TCPConn) (silent time.Duration, awaited bool, err error) {
	raw, _ := conn.SyscallConn() // it fails only for a nil conn
	var info *unix.TCPInfo
	if closed := raw.Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO) }); closed != nil {
		err = closed
	}
	if err != nil {
		return 0, false, err
	}
	// The probes of a full window grow rare, so one of them may be under way after a long silence.
	return time.Duration(info.Last_ack_recv) * time.Millisecond, info.Retransmits > 0 || info.Probes > 1, nil
}
