package handshake

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/pinpool/pinpool/internal/link"
)

// Over a stream socket, a handshake is:
//
//	both      hello, whose Extra is a random challenge
//	dialler   proof
//	listener  proof, only if the dialler's was right
//	both      the link's own messages
//
// After the hellos each message is its number, a length, a body, and a MAC of these
// and both hellos under the secret, which may be empty. So a proof is just a
// message without a body. In place of any message a side can send a refusal.
const (
	challengeSize = 32
	maxMessage    = 1024

	refusal byte = 254 // its body is the reason
	denial  byte = 255 // the proof was wrong; it has no MAC, which would help to guess the secret
)

var errSecret = fmt.Errorf("%w: the two ends do not have the same Config.Secret", link.ErrRejected)

// Session is one side of a handshake in which both have proved the secret.
type Session struct {
	// Theirs is the peer's hello.
	Theirs Hello

	socket         io.ReadWriter
	role           Role
	secret         []byte
	hellos         [2][]byte // by role
	sent, received byte      // counts of messages
}

// Authenticate returns once each side knows that the other has the secret.
func Authenticate(socket io.ReadWriter, r Role, ours Hello, secret []byte) (*Session, error) {
	s := &Session{socket: socket, role: r, secret: secret}
	if err := s.greet(ours); err != nil {
		return nil, err
	}
	if r == Dialling {
		_, err := s.Exchange(nil)
		return s, err
	}
	if _, err := s.receive(); err != nil {
		if errors.Is(err, errSecret) {
			_, _ = socket.Write([]byte{denial, 0, 0}) // a courtesy
		}
		return nil, err
	}
	return s, s.send(s.sent, nil)
}

func (s *Session) greet(ours Hello) (err error) {
	ours.Extra = make([]byte, challengeSize)
	_, _ = rand.Read(ours.Extra) // it cannot fail
	s.hellos[s.role] = ours.Encode()
	if _, err := s.socket.Write(s.hellos[s.role]); err != nil {
		return Lost(err)
	}
	if s.hellos[1-s.role], err = read(s.socket, ours.Magic); err != nil {
		return err
	}
	s.Theirs, err = Parse(s.hellos[1-s.role], ours.Magic)
	return err
}

func (s *Session) mac(sender Role, message []byte) []byte {
	h := hmac.New(sha256.New, s.secret)
	h.Write(slices.Concat(s.hellos[Dialling], s.hellos[Listening], []byte{byte(sender)}, message))
	// HMAC pads its key with zeros, so a secret of only zeros would be none.
	h.Write(wire.AppendUint64(nil, uint64(len(s.secret))))
	return h.Sum(nil)
}

// Token is one by which a side can show, over another socket, that it has made this handshake in that role.
func (s *Session) Token(of Role) []byte { return s.mac(of, []byte{denial}) }

// Exchange sends a message, and returns the peer's.
func (s *Session) Exchange(body []byte) ([]byte, error) {
	// If the peer has refused and gone, its reason is the better error.
	sendErr := s.send(s.sent, body)
	body, err := s.receive()
	if err != nil {
		return nil, err
	}
	return body, sendErr
}

// Refuse tells the peer why this side gives up, if it still listens.
func (s *Session) Refuse(why error) {
	text := why.Error()
	_ = s.send(refusal, []byte(text[:min(len(text), maxMessage)]))
}

func (s *Session) send(number byte, body []byte) error {
	s.sent++
	message := append(wire.AppendUint16([]byte{number}, uint16(len(body))), body...)
	_, err := s.socket.Write(append(message, s.mac(s.role, message)...))
	return Lost(err)
}

func (s *Session) receive() ([]byte, error) {
	const head = 3
	b, err := readMore(s.socket, nil, head)
	number, size := b[0], int(wire.Uint16(b[1:]))
	switch {
	case err != nil:
		return nil, err
	case number == denial:
		return nil, errSecret
	case size > maxMessage:
		return nil, link.Violation("a handshake message of %d bytes", size)
	}
	b, err = readMore(s.socket, b, size+sha256.Size)
	message, mac := b[:head+size], b[head+size:]
	switch {
	case err != nil:
		return nil, err
	case !hmac.Equal(mac, s.mac(1-s.role, message)):
		return nil, errSecret
	case number == refusal:
		return nil, fmt.Errorf("%w: it cannot set up its end, and says %q", link.ErrRejected, message[head:])
	case number != s.received:
		return nil, link.Violation("handshake message %d in place of %d", number, s.received)
	}
	s.received++
	return message[head:], nil
}
