package verbs

import (
	"bytes"
	"os/exec"
	"sync"
	"testing"

	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/transport"
)

// The TCP connections are on loopback and stay up, so only the port's event can end an idle connection.
// On a busy one the device may fail a request before it says that the port is down.
func TestLinkGoesDownAndUpUnderLoad(t *testing.T) {
	needGuest(t)
	shell(t, "ip link add flap0 type dummy; ip addr add 192.0.2.1/24 dev flap0; ip link set flap0 up; rdma link add flap0 type rxe netdev flap0")
	defer shell(t, "rdma link delete flap0; ip link delete flap0")
	t.Run("use", func(t *testing.T) {
		l := listen(t, loopback, on("flap0"))
		for range 2 {
			eventually(t, func() bool { // until the port has its address again
				idle, err := Dial(t.Context(), l.Addr().String(), on("flap0"))
				if err != nil {
					return false
				}
				defer idle.Close()
				accept(t, l)
				from, err := Dial(t.Context(), l.Addr().String(), on("flap0"))
				check(t, err)
				loadUntilDown(t, from, accept(t, l))
				_, err = idle.Recv(t.Context(), 1, nil)
				wantError(t, err, rdma.ErrPortDown, "port 1 of flap0")
				return true
			})
			shell(t, "ip link set flap0 up")
		}
	})
	out, err := exec.Command("rdma", "resource", "show", "flap0").Output()
	if check(t, err); !bytes.Contains(out, []byte(" mr 0 ctx 0")) {
		t.Errorf("the kernel still has: %s", out)
	}
}

func loadUntilDown(t *testing.T, from, to *transport.Conn) {
	defer from.Close()
	var load, started sync.WaitGroup
	ends := make(chan error, 4)
	for tag, size := range []int{100, 100_000} {
		started.Add(1)
		load.Go(func() {
			err := error(nil)
			for b := fill(make([]byte, size), tag); err == nil; {
				err = from.Send(t.Context(), transport.Tag(tag), b)
			}
			ends <- err
		})
		load.Go(func() {
			err, flowing := error(nil), sync.OnceFunc(started.Done)
			for b, want := make([]byte, size), fill(make([]byte, size), tag); err == nil; flowing() {
				if _, err = to.Recv(t.Context(), transport.Tag(tag), b); err == nil && !bytes.Equal(b, want) {
					t.Error("a message is damaged")
				}
				clear(b)
			}
			ends <- err
		})
	}
	started.Wait()
	shell(t, "ip link set flap0 down")
	load.Wait()
	for range cap(ends) {
		wantError(t, <-ends, transport.ErrPeerLost, "")
	}
}
