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

// A socket is a stream that can be read and written without waiting, as a link has to. A connection that has
// no descriptor of its own, such as one with TLS, gets a pair of Unix sockets and two goroutines that copy.
type socket struct {
	net.Conn // with the descriptor
	raw      syscall.RawConn
	outer    net.Conn    // as it was given
	tls      *tls.Conn   // over outer, if there is one
	silence  *time.Timer // nil unless outer is TCP

	pumps   sync.WaitGroup
	written chan struct{} // closed when all is copied to outer; nil without pumps
	failure atomic.Pointer[error]
}

// newSocket takes conn over.
func newSocket(conn net.Conn, withTLS *tls.Config, role handshake.Role) (net.Conn, error) {
	s := &socket{Conn: conn, outer: conn}
	tcp, isTCP := conn.(*net.TCPConn) // a type that embeds one may do more in its Read and Write
	var err error
	switch {
	case withTLS != nil && role == handshake.Dialling:
		s.tls = tls.Client(conn, withTLS)
		err = s.pump(s.tls)
	case withTLS != nil:
		s.tls = tls.Server(conn, withTLS)
		err = s.pump(s.tls)
	case !isTCP:
		err = s.pump(conn)
	}
	if err == nil {
		s.raw, err = s.Conn.(syscall.Conn).SyscallConn()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("tcp: %w", err), conn.Close())
	}
	if isTCP {
		s.limitSilence(tcp, maxSilence)
	}
	return s, nil
}

// lastFrames is how long a connection is still read once it cannot be written.
const lastFrames = 10 * time.Second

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
			// The engine learns of it from the other pump, after the frames that have arrived.
			_ = s.outer.SetReadDeadline(time.Now().Add(lastFrames))
			_, _ = io.Copy(io.Discard, far)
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

// Certified implements handshake.Certifier.
func (s *socket) Certified() bool {
	return s.tls != nil && len(s.tls.ConnectionState().VerifiedChains) > 0
}

// Explain adds to the loss of the peer what has ended the copying, or the silence.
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
func (s *socket) stop() {
	if _, _ = s.Conn.Close(), s.outer.Close(); s.silence != nil {
		s.silence.Stop()
	}
}
