// Package handshake is how every link makes a connection: the hello with its
// version, capabilities and limits, the deadline, the listener that serves many
// handshakes at once, and for links over a network the proof of a secret.
package handshake

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/engine"
)

// Version covers all that two ends exchange. What a later release adds gets a
// capability instead. Only a hello's magic and version must stay for ever.
const Version = 2

// Magic begins a hello, and says which link it is for.
type Magic string

// The links.
const (
	SharedMemory Magic = "pinpool\x00"
	Verbs        Magic = "pinpoolV"
	TCP          Magic = "pinpoolT"
	Auto         Magic = "pinpoolA"
)

var packages = map[Magic]string{SharedMemory: "shm", Verbs: "verbs", TCP: "tcp", Auto: "auto"}

// Capabilities says what an end can and will do. Unknown bits are ignored.
type Capabilities uint64

// The capabilities.
const (
	Direct      Capabilities = 1 << iota // its buffers may be reached through the lane
	AcceptsPush                          // it may invite the peer to write
)

// Hello is the first thing that each end sends, without waiting for the other's.
type Hello struct {
	Magic Magic
	Terms
	// Extra is the link's own.
	Extra []byte
}

// Terms is the part of a hello that all links have.
type Terms struct {
	Capabilities Capabilities
	Limits       engine.Limits
}

// A hello is the magic, the version, the size of the rest, the Terms and Extra.
const (
	versionEnd = len(Verbs) + 4
	headSize   = versionEnd + 1
)

var wire = binary.LittleEndian

// Encode returns h as it is sent.
func (h Hello) Encode() []byte {
	terms, _ := binary.Append(nil, wire, h.Terms) // it fails only for types without a fixed size
	return slices.Concat(wire.AppendUint32([]byte(h.Magic), Version), []byte{byte(len(terms) + len(h.Extra))}, terms, h.Extra)
}

// Parse decodes the whole hello of a peer that should have the given magic.
func Parse(b []byte, magic Magic) (Hello, error) {
	h := Hello{Magic: magic}
	if err := checkVersion(b, magic); err != nil {
		return h, err
	}
	if len(b) < headSize+binary.Size(h.Terms) || len(b) != headSize+int(b[versionEnd]) {
		return h, link.Violation("a hello of %d bytes", len(b))
	}
	n, _ := binary.Decode(b[headSize:], wire, &h.Terms) // the size is checked
	h.Extra = slices.Clone(b[headSize+n:])
	return h, h.Limits.Check()
}

func checkVersion(b []byte, magic Magic) error {
	if len(b) < versionEnd || !bytes.HasPrefix(b, []byte(magic)) {
		return stranger(b, magic)
	}
	if theirs := wire.Uint32(b[len(magic):]); theirs != Version {
		return fmt.Errorf("%w: its wire format is version %d and ours is %d; build both programs with the same pinpool release",
			link.ErrVersion, theirs, Version)
	}
	return nil
}

// stranger says what has sent b in place of a hello.
func stranger(b []byte, ours Magic) error {
	const tlsHandshake = 0x16
	if len(b) > 0 && b[0] == tlsHandshake {
		return link.Violation("it speaks TLS; set Config.TLS at both ends or at neither")
	}
	if theirs := packages[Magic(b[:min(len(b), len(ours))])]; theirs != "" && theirs != packages[ours] {
		return link.Violation("it uses package %s, and this end %s; use the same at both", theirs, packages[ours])
	}
	return link.Violation("it does not speak pinpool's protocol; check the address")
}

// readMagic takes it byte by byte, since a stranger may send fewer and then wait.
func readMagic(r io.Reader, magic Magic) (b []byte, err error) {
	for err == nil && len(b) < len(magic) {
		switch b, err = readMore(r, b, 1); {
		case err != nil && len(b) == 1:
			err = fmt.Errorf("%w; it has sent nothing, so check the address, and that both ends use TLS or neither", err)
		case err == nil && !strings.HasPrefix(string(magic), string(b)):
			err = stranger(b, magic)
		}
	}
	return b, err
}

// read takes a hello from a stream.
func read(r io.Reader, magic Magic) ([]byte, error) {
	b, err := readMagic(r, magic)
	if err == nil { // another version's hello may end right after the version
		b, err = readMore(r, b, versionEnd-len(b))
	}
	if err == nil {
		err = checkVersion(b, magic)
	}
	if err == nil {
		b, err = readMore(r, b, 1)
	}
	if err != nil {
		return nil, err
	}
	return readMore(r, b, int(b[versionEnd]))
}

// readMore appends n bytes to b.
func readMore(r io.Reader, b []byte, n int) ([]byte, error) {
	more := make([]byte, n)
	_, err := io.ReadFull(r, more)
	return append(b, more...), Lost(err)
}

// Lost turns a socket's error, if any, into a connection's. It hides io.EOF,
// which means a clean end to the transport's users.
func Lost(err error) error {
	switch {
	case err == nil || link.Fatal(err):
		return err
	case errors.Is(err, io.EOF):
		return link.ErrPeerLost
	}
	return fmt.Errorf("%w: %w", link.ErrPeerLost, err)
}
