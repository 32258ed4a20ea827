package handshake

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/engine"
)

// Listener is transport.Listener.
type Listener struct {
	sockets net.Listener
	cfg     engine.Config
	setup   Setup

	// slots has a token for each connection that was taken from sockets and
	// not yet accepted.
	slots chan struct{}
	// Handshakes that have stalled wait on makeRoom, oldest first, and give up on a token.
	makeRoom chan struct{}
	ready    chan *engine.Conn
	// conns counts the connections and the handshakes that may become one.
	conns atomic.Int64
	books books

	ctx    context.Context // ends with Close or with sockets, and has Accept's error as its cause
	cancel context.CancelCauseFunc
	once   sync.Once
	tasks  sync.WaitGroup
}

var errCrowdedOut = errors.New("the peer stalled while others were waiting; raise Config.MaxHandshakes if it is only slow")

// Listen serves handshakes on sockets, which it takes over. cfg has passed Check.
func Listen(sockets net.Listener, cfg engine.Config, setup Setup) *Listener {
	cfg = cfg.WithDefaults()
	l := &Listener{
		sockets:  sockets,
		cfg:      cfg,
		setup:    setup,
		slots:    make(chan struct{}, cfg.MaxHandshakes),
		makeRoom: make(chan struct{}),
		ready:    make(chan *engine.Conn),
	}
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	l.tasks.Go(l.serve)
	return l
}

// Addr is transport.Listener.Addr.
func (l *Listener) Addr() net.Addr { return l.sockets.Addr() }

// Accept is transport.Listener.Accept.
func (l *Listener) Accept(ctx context.Context) (*engine.Conn, error) {
	if l.ctx.Err() != nil {
		return nil, context.Cause(l.ctx)
	}
	select {
	case c := <-l.ready:
		return c, nil
	case <-l.ctx.Done():
		return nil, context.Cause(l.ctx)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Close is transport.Listener.Close.
func (l *Listener) Close() (err error) {
	l.once.Do(func() {
		l.cancel(engine.ErrClosed)
		err = l.sockets.Close()
		l.tasks.Wait()
	})
	return err
}

// retryPause is how long the listener waits for descriptors or a slot.
const retryPause = 50 * time.Millisecond

func (l *Listener) serve() {
	for l.ctx.Err() == nil {
		socket, err := l.sockets.Accept()
		switch {
		case err != nil && !mayPass(err):
			l.cancel(fmt.Errorf("%w: the listener under it has ended: %w", engine.ErrClosed, err))
		case err != nil:
			// Most likely the process is out of descriptors, which passes.
			l.reject(fmt.Errorf("transport: accepting a connection: %w", err))
			select {
			case <-time.After(retryPause):
			case <-l.ctx.Done():
			}
		case l.takeSlot():
			l.tasks.Go(func() { l.admit(socket) })
		default:
			_ = socket.Close()
		}
	}
}

// mayPass reports whether a listener is still of use after an error. The kernel's concern one connection or one moment.
func mayPass(err error) bool {
	var passing interface{ Temporary() bool }
	return errors.As(err, new(syscall.Errno)) || errors.As(err, &passing) && passing.Temporary()
}

// takeSlot waits for room for one more handshake, and reports false after Close.
func (l *Listener) takeSlot() bool {
	for {
		if len(l.slots) == cap(l.slots) {
			l.endStalledHandshake()
		}
		select {
		case l.slots <- struct{}{}:
			return true
		case <-l.ctx.Done():
			return false
		case <-time.After(retryPause):
		}
	}
}

func (l *Listener) endStalledHandshake() {
	select {
	case l.makeRoom <- struct{}{}:
	default:
	}
}

// takePlace reports whether there is room for one more connection under MaxConns.
func (l *Listener) takePlace() bool {
	for n := l.conns.Load(); l.cfg.MaxConns == 0 || n < int64(l.cfg.MaxConns); n = l.conns.Load() {
		if l.conns.CompareAndSwap(n, n+1) {
			return true
		}
	}
	l.endStalledHandshake()
	return false
}

func (l *Listener) leavePlace() { l.conns.Add(-1) }

func (l *Listener) admit(socket net.Conn) {
	defer func() { <-l.slots }()
	ours := l.cfg.Limits()
	ours.Full = !l.takePlace()
	failed := sync.OnceFunc(func() {
		if !ours.Full {
			l.leavePlace()
		}
	})
	c, err := l.shakeHands(socket, ours, failed)
	if err != nil {
		failed()
		l.reject(err)
		return
	}
	l.books.open(c, l.leavePlace)
	select {
	case l.ready <- c:
	case <-l.ctx.Done():
		_ = c.Close()
	}
}

// shakeHands makes room for another peer once it has had a fair part of its time,
// so that peers that stall cannot keep out those that would not. If the setup fails, it
// calls failed before the socket closes, so that a peer that then comes again finds its place free.
func (l *Listener) shakeHands(socket net.Conn, ours engine.Limits, failed func()) (*engine.Conn, error) {
	ctx, abort := context.WithCancelCause(l.ctx)
	ctx, cancel := withDeadline(ctx, l.cfg)
	defer cancel()
	defer abort(nil)
	defer time.AfterFunc(l.cfg.HandshakeTimeout/8, func() {
		select {
		case <-l.makeRoom:
			abort(errCrowdedOut)
		case <-ctx.Done():
		}
	}).Stop()
	return connect(ctx, socket, Listening, l.cfg, ours, func(ctx context.Context, socket net.Conn, role Role, ours engine.Limits) (link.Link, engine.Limits, error) {
		made, theirs, err := l.setup(ctx, socket, role, ours)
		if err != nil {
			failed()
		}
		return made, theirs, err
	})
}

func (l *Listener) reject(err error) {
	if l.ctx.Err() != nil || errors.Is(err, ErrTryAnother) {
		return
	}
	if l.books.rejected.Add(1); l.cfg.OnReject != nil {
		l.cfg.OnReject(err)
	}
}
