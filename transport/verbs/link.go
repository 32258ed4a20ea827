package verbs

import (
	"fmt"
	"net"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/refusal"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// pollBatch is how many completions one call takes from the device.
const pollBatch = 32

// queueLink is a link.Link and link.Lane over one reliably connected queue pair. Its frames
// are in frames.go, and its transfers in transfers.go.
//
// The engine's lock guards all that changes after the handshake, but for hungUp,
// armed and refused, which watch, Sleep and Bind use without it.
type queueLink struct {
	adapter *adapter
	socket  net.Conn // silent after the handshake: it is there to be closed
	unguard func()   // ends ibv.CloseOnFork for the socket
	queue   *ibv.Queue
	// forbid is what either end forbids. With RDMARead, all buffers stay unregistered.
	forbid    link.Path
	allowPush bool

	// err ends the link. Only Peek reports it, after the frames that came first.
	err error
	// hungUp is what watch saw. It is stored before the queue is interrupted.
	hungUp atomic.Pointer[error]
	// armed is false once Sleep has used up the request for a wake-up. progress
	// then renews it for nudges, which must always get through.
	armed atomic.Bool

	memory   rdma.Buffer // the slots of in and out, and reads.flags
	flags    *flagTable  // ours, which the peer reads
	flagsKey rcache.Handle[rdma.MR]

	sq          sendQueue
	in          inbox
	out         outbox
	reads       reader
	completions [pollBatch]ibv.Completion
	refused     refusal.Memo[refused]
}

// A flagTable has one bit for each ticket, set while its send is withdrawn or its window revoked.
// Both architectures are little-endian, so the peer can read it as bytes.
type flagTable [link.Tickets / 32]atomic.Uint32

const flagTableSize = link.Tickets / 8

func (t *flagTable) bytes() []byte { return (*[flagTableSize]byte)(unsafe.Pointer(t))[:] }

// local names part of l.memory in a work request.
func (l *queueLink) local(b []byte) ibv.Local {
	return ibv.Local{Addr: rcache.RangeOf(b).Addr, Len: uint32(len(b)), Key: l.memory.MR().LKey()}
}

// startWatching makes the socket the sign of life of both processes.
func (l *queueLink) startWatching() {
	l.unguard = func() {}
	if raw, err := l.socket.(syscall.Conn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { l.unguard = ibv.CloseOnFork(fd) }) // a closed socket needs no guard
	}
	go l.watch()
}

// watch waits for the socket to end. It has a goroutine of its own, since the
// netpoller gives each goroutine one descriptor to wait for.
func (l *queueLink) watch() {
	n, err := l.socket.Read(make([]byte, 1))
	if n > 0 {
		err = link.Violation("it wrote to the socket after the handshake")
	} else {
		err = handshake.Lost(err)
	}
	l.hungUp.Store(&err)
	l.queue.Interrupt()
}

// progress takes all completions, and posts what was waiting for them.
func (l *queueLink) progress() {
	if !l.armed.Load() {
		l.arm(ibv.OnSolicited)
	}
	for l.err == nil {
		done, err := l.queue.Poll(l.completions[:])
		l.check(err)
		for i := 0; i < len(done) && l.err == nil; i++ {
			l.complete(&done[i])
		}
		if len(done) < pollBatch {
			break
		}
	}
	l.returnCredits()
	l.postReads()
	l.postFlagRead()
}

func (l *queueLink) complete(c *ibv.Completion) {
	switch {
	case c.Status == ibv.RetryExceeded:
		l.fail(fmt.Errorf("%w: its RDMA device does not answer; if its process is alive, check that the two ports "+
			"reach each other, and Config.GIDIndex and Config.MTU", link.ErrPeerLost))
	case c.Status == ibv.Flushed:
		l.fail(fmt.Errorf("%w: the device ended the queue pair, after a fault or a request that it refused", link.ErrPeerLost))
	case c.Status == ibv.RemoteAccess:
		// The kernel can end a dying process's keys before its queue pair and its
		// socket, so a crash and a lie look the same.
		l.fail(fmt.Errorf("%w, or %w", link.ErrPeerLost, link.Violation("its key does not work: %v", c.Status)))
	case c.Status != ibv.Success:
		l.fail(link.Violation("the device reports: %v", c.Status))
	case c.ID >= receiveID:
		if err := l.arrived(uint16(c.ID-receiveID), int(c.Len)); err != nil {
			l.fail(err)
		}
	default:
		l.sq.retired = c.ID
	}
}

// check ends the link if a call to the device failed.
func (l *queueLink) check(err error) {
	if err != nil {
		l.fail(fmt.Errorf("%w: %s failed: %w", link.ErrPeerLost, l.adapter.name, err))
	}
}

// fail ends all work of the device, so that no transfer outlives its error.
func (l *queueLink) fail(err error) {
	if l.err == nil {
		l.err = err
		_ = l.queue.Halt() // Close tries again, and reports
		l.queue.Interrupt()
	}
}

func (l *queueLink) Peer() link.Peer {
	return link.Peer{Addr: l.socket.RemoteAddr().String(), PID: -1, UID: -1, GID: -1}
}

// Arm also takes the completions that came before it, which wake nobody. If a
// later call took them instead, the engine might not look again.
func (l *queueLink) Arm() {
	l.arm(ibv.OnAny)
	l.progress()
}

func (l *queueLink) arm(on ibv.Trigger) {
	if l.err == nil {
		l.armed.Store(true)
		l.check(l.queue.Arm(on))
	}
}

// Disarm does nothing: a request for notification cannot be taken back.
func (l *queueLink) Disarm() {}

func (l *queueLink) Sleep() error {
	if l.queue.Sleep() == nil {
		l.armed.Store(false)
		return nil
	}
	if err := l.hungUp.Load(); err != nil {
		return *err
	}
	return link.ErrPeerLost // l.err is set, and Peek gives it
}

func (l *queueLink) SetWithdrawn(t link.Ticket, withdrawn bool) {
	if word, bit := &l.flags[t/32], uint32(1)<<(t%32); withdrawn {
		word.Or(bit)
	} else {
		word.And(^bit)
	}
}

func (l *queueLink) Stop() {
	l.fail(net.ErrClosed)
	l.unguard()
	_ = l.socket.Close()
}

func (l *queueLink) Close() error {
	if l.queue != nil {
		if err := l.queue.Close(); err != nil {
			// The device may still write to l.memory, so nobody else may have it.
			return fmt.Errorf("verbs: closing a queue pair on %s: %w", l.adapter.name, err)
		}
	}
	l.flagsKey.Release()
	rcache.Invalidate(rcache.RangeOf(l.flags.bytes()))
	l.memory.Free()
	return l.adapter.release()
}
