package handshake

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/pinpool/pinpool/internal/link"
)

// Admission is whom a link over a network lets in. The links' Configs document its fields.
type Admission struct {
	Secret   []byte
	Insecure bool
	TLS      *tls.Config
}

const minSecret = 16

// Check reports a secret that is too short.
func (a Admission) Check() error {
	if len(a.Secret) > 0 && len(a.Secret) < minSecret {
		return fmt.Errorf("transport: Config.Secret has %d bytes; use at least %d random ones", len(a.Secret), minSecret)
	}
	return nil
}

// Without a secret, peers are told apart by their certificates if TLS verifies those, and otherwise by their user.
func (a Admission) needsNoMore() bool { return len(a.Secret) > 0 || a.Insecure }
func (a Admission) byCertificate() bool {
	return !a.needsNoMore() && a.TLS != nil && a.TLS.ClientAuth == tls.RequireAndVerifyClientCert
}
func (a Admission) byUser() bool { return !a.needsNoMore() && !a.byCertificate() }

// CheckAddress reports an address at which a listener could not tell who its peers are.
func (a Admission) CheckAddress(addr net.Addr) error {
	if tcp, ok := addr.(*net.TCPAddr); a.byUser() && (!ok || !tcp.IP.IsLoopback()) {
		return fmt.Errorf("transport: others can reach %q; set Config.Secret at both ends, "+
			"or Config.Insecure if everyone there is trusted", addr)
	}
	return nil
}

// A Certifier is a socket that knows whether TLS has verified the peer's certificate.
type Certifier interface{ Certified() bool }

// Admit follows Authenticate at a listener.
func (a Admission) Admit(socket net.Conn) error {
	if a.byCertificate() && !socket.(Certifier).Certified() {
		return fmt.Errorf("%w: it has shown no certificate; what Config.TLS.GetConfigForClient returns has to require one too", link.ErrRejected)
	}
	if err := a.CheckAddress(socket.LocalAddr()); err != nil || !a.byUser() {
		return err
	}
	return checkOwner(socket, os.Geteuid())
}

// ForServer returns c, which may be nil, with the host of an address as its ServerName if it has none.
func ForServer(c *tls.Config, address string) *tls.Config {
	if c != nil && c.ServerName == "" {
		c = c.Clone()
		c.ServerName, _, _ = net.SplitHostPort(address) // dialling refuses a bad one
	}
	return c
}

// KeepAlive notices within ten seconds that the peer's machine has gone, which closes no socket.
var KeepAlive = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: time.Second, Count: 5}

// ListenTCP listens at a host:port that passes CheckAddress.
func (a Admission) ListenTCP(address string) (net.Listener, error) {
	addr, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("transport: %w", err)
	}
	if err := a.CheckAddress(addr); err != nil {
		return nil, err
	}
	sockets, err := (&net.ListenConfig{KeepAliveConfig: KeepAlive}).Listen(context.Background(), "tcp", addr.String())
	if err != nil {
		return nil, fmt.Errorf("transport: %w", err)
	}
	return sockets, nil
}

// DialTCP connects to a host:port.
func DialTCP(ctx context.Context, address string) (net.Conn, error) {
	socket, err := (&net.Dialer{KeepAliveConfig: KeepAlive}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("transport: %w", err)
	}
	return socket, nil
}
