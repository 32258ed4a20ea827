package tcp

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// maxSilence is how long a TCP peer may acknowledge nothing. Only tests change it.
var maxSilence = 15 * time.Second

// A socket is a stream that can be read and written without waiting, as a link has to. A connection that has
// no descriptor of its own, such as one with TLS, gets a pair of Unix sockets and two goroutines that copy.
type socket struct {
	net.Conn // with the descriptor
	raw      syscall.RawConn
	outer    net.Conn // as it was given

	pumps   sync.WaitGroup
	written chan struct{} // closed when all is copied to outer; nil without pumps
	failure atomic.Pointer[error]
}

// newSocket takes conn over.
func newSocket(conn net.Conn, withTLS *tls.Config, role handshake.Role) (net.Conn, error) {
	s := &socket{Conn: conn, outer: conn}
	err := limitSilence(conn)
	_, isTCP := conn.(*net.TCPConn) // a type that embeds one may do more in its Read and Write
	switch {
	case err != nil:
	case withTLS != nil && role == handshake.Dialling:
		err = s.pump(tls.Client(conn, withTLS))
	case withTLS != nil:
		err = s.pump(tls.Server(conn, withTLS))
	case !isTCP:
		err = s.pump(conn)
	}
	if err == nil {
		s.raw, err = s.Conn.(syscall.Conn).SyscallConn()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("tcp: %w", err), conn.Close())
	}
	return s, nil
}

// limitSilence covers the time while bytes are unacknowledged, which keep-alive does not.
func limitSilence(conn net.Conn) error {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return nil
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(maxSilence.Milliseconds())) // a sandbox may lack it
	})
}

func (s *socket) pump(stream io.ReadWriter) error {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	near, nearErr := connOf(fds[0])
	far, farErr := connOf(fds[1])
	if err := errors.Join(nearErr, farErr); err != nil {
		for _, c := range []*net.UnixConn{near, far} {
			if c != nil {
				_ = c.Close()
			}
		}
		return err
	}
	s.Conn, s.written = near, make(chan struct{})
	s.pumps.Go(func() {
		_, err := io.Copy(far, stream)
		s.failure.CompareAndSwap(nil, &err)
		_ = far.CloseWrite()
		<-s.written
		_ = far.Close()
	})
	s.pumps.Go(func() {
		defer close(s.written)
		if _, err := io.Copy(stream, far); err != nil {
			_ = far.CloseRead()
		}
	})
	return nil
}

func connOf(fd int) (*net.UnixConn, error) {
	file := os.NewFile(uintptr(fd), "pump")
	defer file.Close()
	conn, err := net.FileConn(file)
	c, _ := conn.(*net.UnixConn)
	return c, err
}

func (s *socket) SyscallConn() (syscall.RawConn, error) { return s.raw, nil }

func (s *socket) LocalAddr() net.Addr  { return s.outer.LocalAddr() }
func (s *socket) RemoteAddr() net.Addr { return s.outer.RemoteAddr() }

// Explain adds to the loss of the peer what has ended the copying.
func (s *socket) Explain(err error) error {
	cause := s.failure.Load()
	switch {
	case cause == nil || *cause == nil || !errors.Is(err, link.ErrPeerLost):
		return err
	case errors.As(*cause, new(tls.RecordHeaderError)):
		return fmt.Errorf("%w: %w; set Config.TLS at both ends or at neither", link.ErrProtocol, *cause)
	}
	return fmt.Errorf("%w: %w", link.ErrPeerLost, *cause)
}

// lastWords is how long the end of a handshake that has failed may take to be copied.
const lastWords = 100 * time.Millisecond

// Close is for a handshake that has failed.
func (s *socket) Close() error {
	if s.written != nil {
		_ = s.Conn.Close()
		select {
		case <-s.written:
		case <-time.After(lastWords):
		}
	}
	s.stop()
	s.pumps.Wait()
	return nil
}

// stop does not wait for the pumps, which then end.
func (s *socket) stop() { _, _ = s.Conn.Close(), s.outer.Close() }
