package verbs

import (
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/refusal"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// queueLink is a link.Link and link.Lane over two reliably connected queue pairs. Its frames
// are in frames.go, its transfers in transfers.go, and its completions come through group.go.
//
// The engine's lock guards all that changes after the handshake, but for over, mail
// and refused, which watch, Sleep and Bind use without it.
type queueLink struct {
	adapter *adapter
	socket  net.Conn // silent after the handshake: it is there to be closed
	unguard func()   // ends ibv.CloseOnFork for the socket
	// forbid is what either end forbids. With RDMARead, all buffers stay unregistered.
	forbid    link.Path
	allowPush bool

	// err ends the link. Only Peek reports it, after the frames that came first.
	err error
	// over makes Sleep fail. It is stored before the mailbox is rung.
	over atomic.Pointer[error]

	mail  mailbox
	news  news
	retry *time.Timer // rings the mailbox

	in        inbox
	out       outbox
	transfers mover
	flags     flags
	refused   refusal.Memo[refused]
}

// startWatching makes the socket the sign of life of both processes.
func (l *queueLink) startWatching() {
	l.unguard = func() {}
	if raw, err := l.socket.(syscall.Conn).SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { l.unguard = ibv.CloseOnFork(fd) }) // a closed socket needs no guard
	}
	go l.watch()
}

func (l *queueLink) watch() {
	n, err := l.socket.Read(make([]byte, 1))
	if n > 0 {
		err = link.Violation("it wrote to the socket after the handshake")
	}
	if l.over.Load() == nil {
		l.endSleep(l.adapter.causeOf(handshake.Lost(err), l.mail.port))
	}
}

func (l *queueLink) endSleep(cause error) {
	l.over.CompareAndSwap(nil, &cause)
	l.mail.ring()
}

// progress takes all completions, and posts what was waiting for them.
func (l *queueLink) progress() {
	if l.err != nil {
		return
	}
	l.mail.collect(&l.news)
	for i, a := range l.news.frames {
		kept, err := false, l.err
		if err == nil {
			kept, err = l.arrived(a)
		}
		if l.news.frames[i] = nil; !kept {
			a.recycle()
		}
		l.fail(err)
	}
	// A request that has failed must not pass for complete.
	if l.fail(l.news.err); l.err != nil {
		return
	}
	l.out.retire(l.news.completed[forFrames])
	l.out.freeBuffers(l.out.retired)
	l.returnCredits()
	l.transfers.retire(l.news.completed[forTransfers])
	l.postTransfers()
}

// check ends the link if a call to the device failed.
func (l *queueLink) check(err error) { l.fail(deviceError(l.adapter.name, err)) }

// fail ends all work of the device, so that no transfer outlives its error. It takes nil for no failure.
func (l *queueLink) fail(err error) {
	if l.err != nil || err == nil {
		return
	}
	l.err = l.adapter.causeOf(err, l.mail.port)
	_ = l.transfers.Close() // Close tries again, and reports
	_ = l.out.Flush()
	l.endSleep(l.err)
}

func (l *queueLink) Kind() link.Kind { return link.Verbs }

func (l *queueLink) Peer() link.Peer {
	return link.Peer{Addr: l.socket.RemoteAddr().String(), PID: -1, UID: -1, GID: -1}
}

// Arm also takes the completions that came before it, which wake nobody. If a
// later call took them instead, the engine might not look again.
func (l *queueLink) Arm() {
	l.mail.arm(true)
	l.progress()
}

func (l *queueLink) Disarm() { l.mail.arm(false) }

func (l *queueLink) Sleep() error {
	if l.over.Load() == nil {
		<-l.mail.wake
	}
	if err := l.over.Load(); err != nil {
		return *err
	}
	return nil
}

func (l *queueLink) Stop() {
	l.fail(net.ErrClosed)
	l.unguard()
	_ = l.socket.Close()
}

// Close also frees a link whose handshake has failed.
func (l *queueLink) Close() error {
	if l.mail.group == nil {
		return l.adapter.release()
	}
	l.retry.Stop()
	if l.out.QueuePair != nil && l.mail.group.shared != nil {
		l.drain()
	}
	l.mail.receiveNoMore()
	for _, qp := range []*ibv.QueuePair{l.transfers.QueuePair, l.out.QueuePair} {
		if qp == nil {
			continue
		}
		if err := qp.Close(); err != nil {
			// The device may still use the link's memory, so nobody else may have it.
			return fmt.Errorf("verbs: closing a queue pair on %s: %w", l.adapter.name, err)
		}
	}
	l.out.freeBuffers(l.out.posted)
	l.mail.own.free()
	l.flags.memory.Free()
	return errors.Join(l.adapter.leave(&l.mail), l.adapter.release())
}

// drain gets back the shared buffers that the queue pair for frames has taken. Destroying it would drop their
// completions. An event marks the last of them, but it may go to the program's context, and not every driver sends it.
// Then a flushed request stands in, and a pause that is long for a card.
func (l *queueLink) drain() {
	const pause, patience = time.Millisecond, 100 * time.Millisecond
	out := &l.out
	out.work[0] = ibv.Work{Op: ibv.Send, Flags: ibv.Signalled}
	if out.number(&out.work[0]); l.adapter.life.Err() != nil || out.Flush() != nil || out.Post(out.work[:]) != nil {
		return
	}
	for began := time.Now(); time.Since(began) < patience; time.Sleep(10 * time.Microsecond) {
		paused := time.Since(began) > pause && !l.adapter.tellsDrained.Load()
		if l.mail.collect(&l.news); l.news.drained || paused && l.news.completed[forFrames] == uint32(out.posted) {
			return
		}
	}
}
