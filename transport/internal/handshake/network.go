package handshake

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"time"
)

// Admission is whom a link over a network lets in. The links' Configs document its fields.
type Admission struct {
	Secret   []byte
	Insecure bool
}

const minSecret = 16

// Check reports a secret that is too short.
func (a Admission) Check() error {
	if len(a.Secret) > 0 && len(a.Secret) < minSecret {
		return fmt.Errorf("transport: Config.Secret has %d bytes; use at least %d random ones", len(a.Secret), minSecret)
	}
	return nil
}

func (a Admission) byUser() bool { return len(a.Secret) == 0 && !a.Insecure }

// CheckAddress reports an address at which a listener could not tell who its peers are.
func (a Admission) CheckAddress(addr net.Addr) error {
	if tcp, ok := addr.(*net.TCPAddr); a.byUser() && (!ok || !tcp.IP.IsLoopback()) {
		return fmt.Errorf("transport: others can reach %q; set Config.Secret at both ends, "+
			"or Config.Insecure if everyone there is trusted", addr)
	}
	return nil
}

// Admit follows Authenticate at a listener. Without a secret, it lets in only this process's user.
func (a Admission) Admit(socket net.Conn) error {
	if err := a.CheckAddress(socket.LocalAddr()); err != nil || !a.byUser() {
		return err
	}
	return checkOwner(socket, os.Geteuid())
}

// VerifiesClients reports whether TLS with c, which may be nil, tells a listener who its peers are.
func VerifiesClients(c *tls.Config) bool {
	return c != nil && c.ClientAuth == tls.RequireAndVerifyClientCert
}

// ForServer returns c, which may be nil, with the host of an address as its ServerName if it has none.
func ForServer(c *tls.Config, address string) *tls.Config {
	if c != nil && c.ServerName == "" {
		c = c.Clone()
		c.ServerName, _, _ = net.SplitHostPort(address) // dialling refuses a bad one
	}
	return c
}

// keepAlive notices within ten seconds that the peer's machine has gone, which closes no socket.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: time.Second, Count: 5}

// ListenTCP listens at a host:port that passes CheckAddress.
func (a Admission) ListenTCP(address string) (net.Listener, error) {
	addr, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("transport: %w", err)
	}
	if err := a.CheckAddress(addr); err != nil {
		return nil, err
	}
	sockets, err := (&net.ListenConfig{KeepAliveConfig: keepAlive}).Listen(context.Background(), "tcp", addr.String())
	if err != nil {
		return nil, fmt.Errorf("transport: %w", err)
	}
	return sockets, nil
}

// DialTCP connects to a host:port.
func DialTCP(ctx context.Context, address string) (net.Conn, error) {
	socket, err := (&net.Dialer{KeepAliveConfig: keepAlive}).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("transport: %w", err)
	}
	return socket, nil
}
