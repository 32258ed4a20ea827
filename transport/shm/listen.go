package shm

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// listener is the listening socket.
type listener struct {
	*net.UnixListener
	path string
	file fs.FileInfo // nil for an abstract name
}

func listen(path string, forAll bool) (net.Listener, error) {
	abstract, addr := path[0] == '@', &net.UnixAddr{Net: network, Name: path}
	if !abstract {
		defer lockDirectory(filepath.Dir(path))()
	}
	sockets, err := net.ListenUnix(network, addr)
	if errors.Is(err, unix.EADDRINUSE) && !abstract && abandoned(path) && os.Remove(path) == nil {
		sockets, err = net.ListenUnix(network, addr)
	}
	l := listener{UnixListener: sockets, path: path}
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		return nil, fmt.Errorf("shm: %w; a live listener or another file is there, so stop it or choose another path", err)
	case err != nil:
		return nil, fmt.Errorf("shm: %w; the path must be in a directory that this user can write", err)
	case abstract:
		return l, nil
	}
	mode := fs.FileMode(0o600)
	if forAll {
		mode = 0o666
	}
	if err = os.Chmod(path, mode); err == nil {
		l.file, err = os.Lstat(path)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("shm: %w", err), sockets.Close())
	}
	return l, nil
}

func (l listener) Accept() (net.Conn, error) {
	conn, err := l.AcceptUnix()
	if err != nil {
		return nil, err
	}
	return newSocket(conn, l.path), nil
}

// Close leaves a socket that has taken this one's place.
func (l listener) Close() (err error) {
	if l.file != nil {
		defer lockDirectory(filepath.Dir(l.path))()
		now, err := os.Lstat(l.path)
		l.SetUnlinkOnClose(err == nil && os.SameFile(now, l.file))
	}
	guardClose(func() { err = l.UnixListener.Close() }) // it has the queues of the sockets that nobody accepted
	return err
}

// abandoned reports whether path is a socket that nobody listens on.
func abandoned(path string) bool {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return false
	}
	conn, err := net.Dial(network, path)
	if err == nil {
		_ = conn.Close()
	}
	return errors.Is(err, unix.ECONNREFUSED)
}

// lockDirectory keeps two listeners that start together from taking each other's
// new socket for an abandoned one. Anyone can lock a directory, so it does not insist.
func lockDirectory(path string) (unlock func()) {
	dir, err := os.Open(path)
	if err != nil {
		return func() {}
	}
	for range 500 {
		if !errors.Is(unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
			break
		}
		time.Sleep(time.Millisecond)
	}
	return func() { _ = dir.Close() }
}
