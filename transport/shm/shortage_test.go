package shm

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// A shortage is a lack of something at one end, during the first send from a pool's chunk.
type shortage struct {
	of       scarceResource
	atSender bool
	next     nextSend
}

type scarceResource string

const (
	fewDescriptors scarceResource = "descriptors"
	fewAddresses   scarceResource = "address space"
)

// nextSend is how the first message after a shortage is sent.
type nextSend string

const (
	onSameConnection nextSend = "same connection"
	onNewConnection  nextSend = "new connection"
	byUsedRequest    nextSend = "request that ran meanwhile"
	byIdleRequest    nextSend = "request made meanwhile"
)

var shortages = func() (all []shortage) {
	for _, of := range []scarceResource{fewDescriptors, fewAddresses} {
		for _, atSender := range []bool{true, false} {
			for _, next := range []nextSend{onSameConnection, onNewConnection, byUsedRequest, byIdleRequest} {
				all = append(all, shortage{of, atSender, next})
			}
		}
	}
	return all
}()

func (s shortage) String() string {
	end := "receiver"
	if s.atSender {
		end = "sender"
	}
	return fmt.Sprintf("%s/%s/%s", s.of, end, s.next)
}

// scarceChunk is twice the address space that a shortage leaves for the runtime.
const scarceChunk = 32 << 20

// begin lowers this process's limit, if it is the end that runs short.
func (s shortage) begin(sender bool) (pass func() error, err error) {
	if sender != s.atSender {
		return func() error { return nil }, nil
	}
	resource, low := unix.RLIMIT_NOFILE, uint64(3)
	if s.of == fewAddresses {
		stockRuntime()
		statm, err := os.ReadFile("/proc/self/statm")
		if err != nil {
			return nil, err
		}
		var pages uint64
		if _, err := fmt.Sscan(string(statm), &pages); err != nil {
			return nil, err
		}
		resource, low = unix.RLIMIT_AS, pages*uint64(os.Getpagesize())+scarceChunk/2
	}
	var limit unix.Rlimit
	if err := unix.Getrlimit(resource, &limit); err != nil {
		return nil, err
	}
	return func() error { return unix.Setrlimit(resource, &limit) }, unix.Setrlimit(resource, &unix.Rlimit{Cur: low, Max: limit.Max})
}

// stockRuntime leaves idle threads and free heap, since the runtime dies when it is refused either.
func stockRuntime() {
	threads := runtime.GOMAXPROCS(0) + 8
	var locked, done sync.WaitGroup
	locked.Add(threads)
	for range threads {
		done.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait()
		})
	}
	done.Wait()
	runtime.KeepAlive(make([]byte, 8<<20))
	runtime.GC()
}

// sendThroughShortage sends one message during shortages[Script.Seed] and one
// after it, each on cue, and says which path each took.
var sendThroughShortage = tt.NewClient("send through shortage", func(a *tt.Actor, c *transport.Conn) error {
	s := shortages[a.Seed]
	pool, err := mpool.New(mpool.Config{ChunkSize: scarceChunk})
	if err != nil {
		return err
	}
	src, err := pool.Alloc(tt.Large)
	if err != nil {
		return err
	}
	buf := transport.Bytes(tt.Fill(src.Bytes(), 1))
	var persistent transport.Request
	send := func(byRequest bool) (err error) {
		r := persistent
		if byRequest {
			err = r.Start()
		} else {
			r, err = c.StartSend(1, buf)
			defer r.Free()
		}
		if err != nil {
			return err
		}
		status, err := r.Wait(a.Ctx)
		a.Say(status.Path, status.Fallback)
		return err
	}
	byRequest := s.next == byUsedRequest || s.next == byIdleRequest

	a.AwaitCue()
	pass, err := s.begin(true)
	if err == nil && byRequest {
		persistent, err = c.NewSend(1, buf)
	}
	if err != nil {
		return err
	}
	if err := errors.Join(send(s.next == byUsedRequest), pass()); err != nil {
		return err
	}

	a.AwaitCue()
	if s.next == onNewConnection { // beside the first, which keeps what the process knows alive
		if c, err = a.Dial(); err != nil {
			return err
		}
		defer c.Close()
	}
	tt.Fill(src.Bytes(), 2)
	return send(byRequest)
})

func TestPassingShortageIsNotRemembered(t *testing.T) {
	if testenv.Rerun(t, testenv.Confinement{}) { // limits are the whole process's
		return
	}
	for i, s := range shortages {
		t.Run(s.String(), func(t *testing.T) {
			f := plain.Fixture(t)
			l := f.Listen(transport.Config{})
			sender := f.Start(sendThroughShortage, tt.Script{Address: l.Addr().String(), Seed: i})
			c, got := f.Accept(l), make([]byte, tt.Large)

			pass, err := s.begin(false)
			f.Must(err)
			sender.Cue()
			status, err := f.StartRecv(c, 1, got).Wait(f.Ctx)
			f.Must(errors.Join(pass(), err, tt.Verify(got, tt.Large, 1)))
			if sender.Hear(); !s.atSender && status.Path == transport.PathMapped {
				t.Fatal("the shortage did not keep the receiver from mapping the chunk")
			}

			sender.Cue()
			if s.next == onNewConnection {
				c = f.Accept(l)
			}
			status = f.Wait(f.StartRecv(c, 1, got))
			f.Must(tt.Verify(got, tt.Large, 2))
			if sent := sender.Hear(); status.Path != transport.PathMapped || status.Fallback != nil || sent != "mapped <nil>" {
				t.Fatalf("after the shortage the receiver has the path %v (%v), and the sender %s", status.Path, status.Fallback, sent)
			}
			sender.Succeeds()
		})
	}
}
