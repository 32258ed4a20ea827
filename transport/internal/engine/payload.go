package engine

import (
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// Buf is transport.Buf: Host, unless there is Device.
type Buf struct {
	Host   []byte
	Device link.DeviceMemory
}

// Len is the size of b in bytes.
func (b Buf) Len() int {
	if b.Device != nil {
		return int(b.Device.Span().Region.Len)
	}
	return len(b.Host)
}

// A payload is a request's memory, with a cursor for moving it as frames. It is
// all that the engine knows of the difference between host and device memory.
type payload struct {
	link.Buffer
	staging link.Staging // for device memory
	offset  int
}

// open makes an empty p stand for device memory. It calls the driver, and so needs no lock.
func (p *payload) open(device link.DeviceMemory) error {
	span := device.Span()
	if span.Backend == nil {
		return errNoDeviceMemory
	}
	if span.Region.Len == 0 {
		return nil
	}
	staging, err := span.Backend.Stage(span)
	if err == nil {
		p.Device, p.staging = span, staging
	}
	return err
}

// close makes p empty.
func (p *payload) close() {
	if p.Host = nil; p.staging != nil {
		p.closeDevice()
	}
}

func (p *payload) closeDevice() {
	p.staging.Release()
	*p = payload{}
}

func (p *payload) len() int {
	if p.staging != nil {
		return int(p.Device.Region.Len)
	}
	return len(p.Host)
}

// plain reports whether p is one stretch of host memory, which a link copies by itself.
func (p *payload) plain() bool { return p.staging == nil }

// framedPath is what it is called when p travels as data frames.
func (p *payload) framedPath() link.Path {
	if p.plain() {
		return link.Pipelined
	}
	return link.Staged
}

// begin starts a message.
func (p *payload) begin() error {
	switch {
	case p.plain():
		return nil
	case p.Device.Owner != nil && p.Device.Owner.Stale():
		return ErrStale
	}
	return p.staging.Begin()
}

// ready reports whether the work that came before begin has ended.
func (p *payload) ready() (bool, error) {
	if p.plain() {
		return true, nil
	}
	return p.staging.Ready()
}

// peek returns some of the bytes at the cursor, at most limit. Reading them may fault.
func (p *payload) peek(limit int) (b []byte, err error) {
	if p.plain() {
		b = p.Host[p.offset:]
	} else {
		b, err = p.staging.Read(p.offset)
	}
	return b[:min(len(b), limit)], err
}

// write puts b, which fits, at the cursor and moves past it. whole is the length of its message.
func (p *payload) write(b []byte, whole int) error {
	at := p.offset
	if p.offset += len(b); p.plain() {
		return safecopy.CopyLarge(p.Host[at:], b, whole)
	}
	return p.staging.Write(at, b)
}

// end closes a message, whole or not, and rewinds the cursor.
func (p *payload) end() error {
	if p.offset = 0; p.plain() {
		return nil
	}
	return p.staging.End()
}
