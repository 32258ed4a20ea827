package bench

import (
	"bytes"
	"context"
	"fmt"

	"github.com/pinpool/pinpool/transport"
)

const dataTag, controlTag transport.Tag = 0, 1

// A flow is what one process sends, or receives, in one round.
type flow struct {
	shape
	conn       Conn
	sending    bool
	persistent bool
	parts      []part
	bufs       []transport.Buf
	requests   []transport.Request // one for each part; nil if the flow makes blocking calls
	status     transport.Status    // of the latest request
}

// prepare gives f its messages, in memory. The caller must free f, also after an error.
func (f *flow) prepare(memory part) (err error) {
	for i := range f.count {
		p := memory.slice(f.offset(i), f.size)
		f.parts, f.bufs = append(f.parts, p), append(f.bufs, p.buf())
	}
	conn, hasRequests := f.conn.(*transport.Conn)
	if hasRequests && (f.persistent || f.count > 1 || memory.bytes == nil) {
		f.requests = make([]transport.Request, f.count)
	}
	for i := 0; f.persistent && i < f.count && err == nil; i++ {
		if f.sending {
			f.requests[i], err = conn.NewSend(dataTag, f.bufs[i])
		} else {
			f.requests[i], err = conn.NewRecv(dataTag, f.bufs[i])
		}
	}
	return err
}

func (f *flow) free() {
	for _, r := range f.requests {
		r.Free()
	}
}

func (f *flow) run(ctx context.Context) error {
	if f.requests == nil {
		return f.oneByOne(ctx)
	}
	if err := f.startAll(); err != nil {
		return err
	}
	return f.waitAll(ctx)
}

func (f *flow) oneByOne(ctx context.Context) (err error) {
	for i := 0; i < f.count && err == nil; i++ {
		n := f.size
		if f.sending {
			f.compose(i)
			err = f.conn.Send(ctx, dataTag, f.parts[i].bytes)
		} else {
			n, err = f.conn.Recv(ctx, dataTag, f.parts[i].bytes)
		}
		if err == nil && (n != f.size || f.touch) {
			err = f.inspect(i, n)
		}
	}
	return err
}

func (f *flow) startAll() (err error) {
	conn := f.conn.(*transport.Conn)
	for i := 0; i < f.count && err == nil; i++ {
		switch f.compose(i); {
		case f.persistent:
			err = f.requests[i].Start()
		case f.sending:
			f.requests[i], err = conn.StartSend(dataTag, f.bufs[i])
		default:
			f.requests[i], err = conn.StartRecv(dataTag, f.bufs[i])
		}
	}
	return err
}

func (f *flow) waitAll(ctx context.Context) (err error) {
	for i := 0; i < f.count && err == nil; i++ {
		if f.status, err = f.requests[i].Wait(ctx); err == nil && (f.status.Len != f.size || f.touch) {
			err = f.inspect(i, f.status.Len)
		}
		if !f.persistent {
			f.requests[i].Free()
		}
	}
	return err
}

// ink is what a sender that touches its messages fills them with.
var ink = bytes.Repeat([]byte{0x5a}, 4096)

func paint(b []byte) {
	for len(b) > 0 {
		b = b[copy(b, ink):]
	}
}

// compose writes message i, if the flow touches what it sends.
func (f *flow) compose(i int) {
	if f.touch && f.sending {
		paint(f.parts[i].writable)
	}
}

// inspect looks at message i, which has completed with n bytes.
func (f *flow) inspect(i, n int) error {
	switch {
	case n != f.size:
		return fmt.Errorf("a message of %d bytes arrived with %d", f.size, n)
	case !f.sending && bytes.IndexByte(f.parts[i].bytes, 0) >= 0:
		return errCorrupt
	}
	return nil
}
