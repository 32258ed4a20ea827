package auto

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/internal/engine"
	"github.com/pinpool/pinpool/transport/internal/handshake"
)

// An attempt is one TCP connection, on which the two ends try one link. After they have
// proved the secret, the dialler names the link and says why it has passed the faster ones; the
// listener says why it will not, if so. Then comes the link's own handshake.
type attempt struct {
	net.Conn
	kind     transport.LinkKind
	passed   error
	admitted bool // so what fails from then on concerns only this link
}

// NoBetterLink implements handshake.Explainer.
func (a *attempt) NoBetterLink() error { return a.passed }

// awaitEnd lets the listener give this attempt up, so that the next does not compete with it for Config.MaxConns.
func (a *attempt) awaitEnd() {
	_ = a.SetReadDeadline(time.Now().Add(time.Second))
	_, _ = io.Copy(io.Discard, a.Conn)
}

// maxReason fits a message of the handshake.
const maxReason = 1000

func textOf(err error) []byte {
	if err == nil {
		return nil
	}
	return []byte(err.Error()[:min(len(err.Error()), maxReason)])
}

// setup is a handshake.Setup.
func (e *end) setup(ctx context.Context, socket net.Conn, role handshake.Role, ours engine.Limits) (l link.Link, theirs engine.Limits, err error) {
	a := socket.(*attempt)
	defer func() {
		if err != nil && a.admitted && ctx.Err() == nil {
			a.awaitEnd()
		}
	}()
	s, err := handshake.Authenticate(a, role, handshake.Hello{Magic: handshake.Auto, Terms: handshake.Terms{Limits: ours}}, e.admission.Secret)
	if err == nil {
		err = e.agree(s, a, role)
	}
	if err != nil {
		return nil, theirs, a.Conn.(interface{ Explain(error) error }).Explain(err)
	}
	switch a.kind {
	case transport.LinkShm:
		l, theirs, err = e.share(ctx, s, a.RemoteAddr(), role, ours)
	case transport.LinkVerbs:
		l, theirs, err = e.verbs.Setup(ctx, a.Conn, role, ours)
	default:
		return e.tcp.Setup(ctx, a.Conn, role, ours)
	}
	if err == nil && a.kind == transport.LinkShm {
		_ = a.Close() // the link has a socket of its own
	} else if err != nil && role == handshake.Listening {
		err = fmt.Errorf("%w: %w", handshake.ErrTryAnother, err)
	}
	return l, theirs, err
}

func (e *end) agree(s *handshake.Session, a *attempt, role handshake.Role) error {
	if role == handshake.Dialling {
		if _, err := s.Exchange(slices.Concat([]byte(a.kind+" "), textOf(a.passed))); err != nil {
			return err
		}
		objection, err := s.Exchange(nil)
		if a.admitted = err == nil; len(objection) > 0 {
			return fmt.Errorf("the listener says %q", objection)
		}
		return err
	}
	if err := e.admission.Admit(a.Conn); err != nil {
		s.Refuse(err)
		return err
	}
	wish, err := s.Exchange(nil)
	if err != nil {
		return err
	}
	kind, passed, _ := strings.Cut(string(wish), " ")
	if a.kind = transport.LinkKind(kind); passed != "" {
		a.passed = fmt.Errorf("the dialler says %q", passed)
	}
	objection := e.rulesOut(a.kind)
	if !slices.Contains(kinds, a.kind) {
		objection = errors.New("it knows no such link")
	}
	if _, err = s.Exchange(textOf(objection)); err != nil || objection == nil {
		return err
	}
	if a.kind == transport.LinkTCP { // which is the last
		return errors.Join(fmt.Errorf("%w: it asks for TCP, but this listener's Config.Require is %q", link.ErrRejected, e.Require), a.passed)
	}
	return handshake.ErrTryAnother
}
