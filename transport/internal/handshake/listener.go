package handshake

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/list"
)

// Listener is transport.Listener.
type Listener struct {
	sockets net.Listener
	cfg     engine.Config
	setup   Setup

	// slots has a token for each connection that was taken from sockets and
	// not yet accepted.
	slots  chan struct{}
	ready  chan *engine.Conn
	ctx    context.Context // ends with Close
	cancel context.CancelFunc
	once   sync.Once
	tasks  sync.WaitGroup

	mu       sync.Mutex
	attempts list.List[attempt] // guarded by mu; oldest first
}

// attempt is a handshake in progress.
type attempt struct {
	node  list.Node[attempt]
	began time.Time
	abort context.CancelCauseFunc
}

var errCrowdedOut = errors.New("the peer stalled while others were waiting; raise Config.MaxHandshakes if it is only slow")

// Listen serves handshakes on sockets, which it takes over. cfg has passed Check.
func Listen(sockets net.Listener, cfg engine.Config, setup Setup) *Listener {
	cfg = cfg.WithDefaults()
	l := &Listener{
		sockets: sockets,
		cfg:     cfg,
		setup:   setup,
		slots:   make(chan struct{}, cfg.MaxHandshakes),
		ready:   make(chan *engine.Conn),
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.tasks.Go(l.serve)
	return l
}

// Addr is transport.Listener.Addr.
func (l *Listener) Addr() net.Addr { return l.sockets.Addr() }

// Accept is transport.Listener.Accept.
func (l *Listener) Accept(ctx context.Context) (*engine.Conn, error) {
	if l.ctx.Err() != nil {
		return nil, engine.ErrClosed
	}
	select {
	case c := <-l.ready:
		return c, nil
	case <-l.ctx.Done():
		return nil, engine.ErrClosed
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
	if oldest := l.attempts.First(); oldest != nil && time.Since(oldest.began) > l.cfg.HandshakeTimeout/8 {
		oldest.node.Unlink()
		oldest.abort(errCrowdedOut)
	}
}

func (l *Listener) admit(socket net.Conn) {
	defer func() { <-l.slots }()
	ctx, abort := context.WithCancelCause(l.ctx)
	defer abort(nil)
	a := &attempt{began: time.Now(), abort: abort}
	a.node.Owner = a
	l.mu.Lock()
	l.attempts.Push(&a.node)
	l.mu.Unlock()

	c, err := Connect(ctx, socket, l.cfg, l.setup)

	l.mu.Lock()
	a.node.Unlink()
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
