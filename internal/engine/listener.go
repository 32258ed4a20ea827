package engine

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/pinpool/pinpool/internal/errkind"
	"github.com/pinpool/pinpool/internal/link"
)

// Handshake makes a link over a fresh socket. The socket's deadline passes when
// ctx ends. On success the link owns the socket; on failure the engine closes it.
type Handshake func(ctx context.Context, socket net.Conn) (link.Link, error)

// Dial makes a connection over a socket that the caller has connected, and
// takes the socket over. cfg has passed Check.
func Dial(ctx context.Context, socket net.Conn, cfg Config, handshake Handshake) (*Conn, error) {
	cfg = cfg.withDefaults()
	ctx, cancel := context.WithTimeoutCause(ctx, cfg.HandshakeTimeout, errkind.New(
		fmt.Sprintf("the peer did not finish it within %v; if it is only slow, raise Config.HandshakeTimeout", cfg.HandshakeTimeout),
		context.DeadlineExceeded,
	))
	defer cancel()
	c, err := connect(ctx, socket, cfg, handshake)
	if err != nil && ctx.Err() != nil {
		return nil, fmt.Errorf("transport: handshake: %w", context.Cause(ctx))
	}
	return c, err
}

func connect(ctx context.Context, socket net.Conn, cfg Config, handshake Handshake) (*Conn, error) {
	stop := context.AfterFunc(ctx, func() { _ = socket.SetDeadline(time.Unix(1, 0)) })
	l, err := handshake(ctx, socket)
	inTime := stop()
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	if !inTime {
		l.Stop()
		return nil, errors.Join(ctx.Err(), l.Close())
	}
	return open(ctx, l, cfg)
}

// Listener is transport.Listener.
type Listener struct {
	sockets   net.Listener
	cfg       Config
	handshake Handshake

	// slots has a token for each connection that was taken from sockets and
	// not yet accepted.
	slots  chan struct{}
	ready  chan *Conn
	ctx    context.Context // ends with Close
	cancel context.CancelFunc
	once   sync.Once
	tasks  sync.WaitGroup

	mu       sync.Mutex
	attempts list[attempt] // guarded by mu; oldest first
}

// attempt is a handshake in progress.
type attempt struct {
	node  node[attempt]
	began time.Time
	abort context.CancelCauseFunc
}

var errCrowdedOut = errors.New("the peer stalled while others were waiting; raise Config.MaxHandshakes if it is only slow")

// Listen serves handshakes on sockets, which it takes over. cfg has passed Check.
func Listen(sockets net.Listener, cfg Config, handshake Handshake) *Listener {
	cfg = cfg.withDefaults()
	l := &Listener{
		sockets:   sockets,
		cfg:       cfg,
		handshake: handshake,
		slots:     make(chan struct{}, cfg.MaxHandshakes),
		ready:     make(chan *Conn),
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.tasks.Go(l.serve)
	return l
}

// Addr is transport.Listener.Addr.
func (l *Listener) Addr() net.Addr { return l.sockets.Addr() }

// Accept is transport.Listener.Accept.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	if l.ctx.Err() != nil {
		return nil, ErrClosed
	}
	select {
	case c := <-l.ready:
		return c, nil
	case <-l.ctx.Done():
		return nil, ErrClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Close is transport.Listener.Close.
func (l *Listener) Close() (err error) {
	l.once.Do(func() {
		l.cancel()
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

// takeSlot waits for room for one more handshake, and reports false after Close.
func (l *Listener) takeSlot() bool {
	for {
		select {
		case l.slots <- struct{}{}:
			return true
		default:
			l.abortStalled()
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

// abortStalled ends the oldest handshake if it has had a fair part of its time,
// so that peers that stall cannot keep out those that would not.
func (l *Listener) abortStalled() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if oldest := l.attempts.first(); oldest != nil && time.Since(oldest.began) > l.cfg.HandshakeTimeout/8 {
		oldest.node.unlink()
		oldest.abort(errCrowdedOut)
	}
}

func (l *Listener) admit(socket net.Conn) {
	defer func() { <-l.slots }()
	ctx, abort := context.WithCancelCause(l.ctx)
	defer abort(nil)
	a := &attempt{began: time.Now(), abort: abort}
	a.node.owner = a
	l.mu.Lock()
	l.attempts.push(&a.node)
	l.mu.Unlock()

	c, err := Dial(ctx, socket, l.cfg, l.handshake)

	l.mu.Lock()
	a.node.unlink()
	l.mu.Unlock()
	if err != nil {
		l.reject(err)
		return
	}
	select {
	case l.ready <- c:
	case <-l.ctx.Done():
		_ = c.Close()
	}
}

func (l *Listener) reject(err error) {
	if l.cfg.OnReject != nil && l.ctx.Err() == nil {
		l.cfg.OnReject(err)
	}
}
