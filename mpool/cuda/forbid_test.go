package cuda_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/mpool/cuda"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/shm"
)

// A message from the host to a GPU is staged, so that is the path that Forbid judges, at both ends.
func TestForbidFromHostToDevice(t *testing.T) {
	host := must(mpool.New(mpool.Config{}))
	pooled := must(host.Alloc(mib))
	defer func() { pooled.Free(); check(t, host.Close()) }()
	copy(pooled.Bytes(), pattern(300, mib))

	for source, src := range map[string][]byte{"pool": pooled.Bytes(), "heap": pattern(300, mib)} {
		for name, c := range map[string]struct {
			sender, receiver transport.Path
			want             error
		}{
			"sender forbids pipelined":   {sender: transport.PathPipelined},
			"receiver forbids pipelined": {receiver: transport.PathPipelined},
			"sender forbids staged":      {sender: staged, want: transport.ErrForbidden},
			"receiver forbids staged":    {receiver: staged, want: transport.ErrForbidden},
		} {
			t.Run(source+"/"+name, func(t *testing.T) {
				if source == "heap" {
					needCrossMemory(t)
				}
				dst := fill(alloc(t, newPool(t, cuda.PoolConfig{}), mib).Memory, 7)
				from, to := forbiddingPair(t, c.sender, c.receiver)
				recv, send := must(to.StartRecv(dataTag, transport.Device(dst))), must(from.StartSend(dataTag, transport.Bytes(src)))
				for end, r := range map[string]transport.Request{"send": send, "receive": recv} {
					if status, err := r.Wait(patience(t)); !errors.Is(err, c.want) || status.Path != staged {
						t.Errorf("the %s has the path %v and the error %v, want %v and %v", end, status.Path, err, staged, c.want)
					}
					r.Free()
				}
				if c.want == nil && !t.Failed() {
					check(t, holds(dst, 300))
				}
			})
		}
	}
}

func forbiddingPair(t *testing.T, bySender, byReceiver transport.Path) (from, to *transport.Conn) {
	address := fmt.Sprintf("@pinpool-cuda-test-%d", rand.Uint64())
	listener := must(shm.Listen(address, shm.Config{Config: transport.Config{Forbid: byReceiver}}))
	defer listener.Close()
	from = must(shm.Dial(t.Context(), address, shm.Config{Config: transport.Config{Forbid: bySender}}))
	to = must(listener.Accept(t.Context()))
	t.Cleanup(func() { _, _ = from.Close(), to.Close() })
	return from, to
}

// needCrossMemory skips unless the heap has a direct path to other host memory.
func needCrossMemory(t *testing.T) {
	from, to := forbiddingPair(t, transport.PathPipelined, 0)
	defer must(to.StartRecv(dataTag, transport.Bytes(make([]byte, mib)))).Free()
	testenv.Need(t, testenv.CrossMemory, from.Send(patience(t), dataTag, make([]byte, mib)))
}
