package shm

import (
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// passLingerer queues, on to's peer, the last reference to a socket whose close would take an hour.
func passLingerer(t *testing.T, to *net.UnixConn) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	deaf, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(err)
	t.Cleanup(func() { _ = deaf.Close() })
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(err)
	must(unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: deaf.Addr().(*net.TCPAddr).Port}))
	for filler := make([]byte, 1<<20); err == nil; {
		err = unix.Sendto(fd, filler, unix.MSG_DONTWAIT, nil)
	}
	must(unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1, Linger: 3600}))
	if !sendPacket(to, []byte{packetDoorbell}, fd) {
		t.Fatal("the socket takes no packet")
	}
	must(unix.Close(fd))
}

func TestLingeringDescriptorHoldsNothingUp(t *testing.T) {
	for name, dispose := range map[string]func(*socket) error{
		"left in the queue": (*socket).Close,
		"received": func(s *socket) error {
			p, err := s.await()
			p.close()
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			ends := socketPair(t)
			passLingerer(t, ends[0])
			done := make(chan error, 1)
			go func() { done <- dispose(newSocket(ends[1], "")) }()
			select {
			case err := <-done:
				if err != nil {
					t.Error(err)
				}
			case <-time.After(time.Minute):
				t.Error("the close lingers")
			}
		})
	}
}
