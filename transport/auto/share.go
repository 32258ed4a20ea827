package auto

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// Two processes can share memory if one reaches a Unix socket of the other's. So for each attempt the listener makes
// two: an abstract one, for its own network namespace, and a file, for whoever has that directory. Over the one that is
// reached, each end shows a token of the session, and so is the peer that has proved the secret.

const (
	unixNetwork = "unixpacket"
	namePrefix  = "pinpool-auto-"
)

// bootID only spares another machine the trial, and may be empty. Only tests change it.
var bootID = func() []byte {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return id
}

// checkSocketDir leaves the default alone, which a container may lack.
func checkSocketDir(dir string) error {
	if dir == "" {
		return nil
	}
	l, err := net.Listen(unixNetwork, filepath.Join(dir, namePrefix+rand.Text()))
	if err != nil {
		return fmt.Errorf("auto: Config.SocketDir: %w; give a directory that this user can write to, with a path of at most 67 bytes", err)
	}
	return l.Close()
}

// share makes a link of shared memory to the peer of a session.
func (e *end) share(ctx context.Context, s *handshake.Session, peer net.Addr, role handshake.Role, ours engine.Limits) (link.Link, engine.Limits, error) {
	var none engine.Limits
	boot := bootID()
	theirBoot, err := s.Exchange(boot)
	if err != nil {
		return nil, none, err
	}
	if len(boot) > 0 && len(theirBoot) > 0 && !bytes.Equal(boot, theirBoot) {
		return nil, none, errors.New("the peer is on another machine")
	}
	meet := e.offer
	if role == handshake.Dialling {
		meet = reach
	}
	conn, err := meet(ctx, s)
	if err != nil {
		return nil, none, err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	defer stop() // if it has run, the caller drops the link
	if err = showTokens(conn, s, role); err != nil {
		return nil, none, errors.Join(err, conn.Close())
	}
	socket, _ := e.shm.Wrap(handshake.Met{UnixConn: conn.(*net.UnixConn), Through: peer.String()}, role) // it cannot fail
	l, theirs, err := e.shm.Setup(ctx, socket, role, ours)
	if err != nil {
		_ = socket.Close()
	}
	return l, theirs, err
}

func (e *end) offer(ctx context.Context, s *handshake.Session) (net.Conn, error) {
	name, offered := namePrefix+rand.Text(), map[string]net.Listener{}
	var names []string
	for _, addr := range []string{"@" + name, filepath.Join(cmp.Or(e.SocketDir, "/dev/shm"), name)} {
		l, err := net.Listen(unixNetwork, addr)
		if err != nil {
			continue // the dialler says what it has tried
		}
		defer l.Close()
		defer context.AfterFunc(ctx, func() { _ = l.Close() })()
		if addr[0] != '@' {
			_ = os.Chmod(addr, 0o666) // package shm judges the user
		}
		offered[addr], names = l, append(names, addr)
	}
	if _, err := s.Exchange([]byte(strings.Join(names, "\x00"))); err != nil {
		return nil, err
	}
	reached, err := s.Exchange(nil)
	if l := offered[string(reached)]; l != nil {
		return l.Accept()
	}
	return nil, cmp.Or(err, errors.New("the peer reaches no socket of this process"))
}

func reach(ctx context.Context, s *handshake.Session) (conn net.Conn, err error) {
	names, err := s.Exchange(nil)
	if err != nil {
		return nil, err
	}
	var reached string
	for addr := range strings.SplitSeq(string(names), "\x00") {
		// A listener must not lead this process to another program's socket.
		if conn == nil && strings.HasPrefix(strings.TrimPrefix(filepath.Base(addr), "@"), namePrefix) {
			if conn, _ = new(net.Dialer).DialContext(ctx, unixNetwork, addr); conn != nil {
				reached = addr
			}
		}
	}
	switch _, err = s.Exchange([]byte(reached)); {
	case conn == nil:
		return nil, fmt.Errorf("the listener is in another network namespace, and none of its sockets %q is here; "+
			"give both a directory at one path, and make it the listener's Config.SocketDir", strings.Split(string(names), "\x00"))
	case err != nil:
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// showTokens has the dialler go first, since anybody on the machine may have reached the listener.
func showTokens(conn net.Conn, s *handshake.Session, role handshake.Role) error {
	for _, speaker := range []handshake.Role{handshake.Dialling, handshake.Listening} {
		token := s.Token(speaker)
		if speaker == role {
			if _, err := conn.Write(token); err != nil {
				return handshake.Lost(err)
			}
			continue
		}
		shown := make([]byte, len(token))
		if _, err := conn.Read(shown); err != nil {
			return handshake.Lost(err)
		}
		if !hmac.Equal(shown, token) {
			return fmt.Errorf("%w: another process is at the other end of the Unix socket", link.ErrRejected)
		}
	}
	return nil
}
