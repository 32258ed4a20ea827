package bench

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"github.com/pinpool/pinpool/transport"
)

const dataTag, controlTag transport.Tag = 0, 1

// A flow is what one process sends, or receives, in one round.
type flow struct {
	shape
	conn     Conn
	sending  bool
	mode     Mode
	memory   part
	parts    []part
	bufs     []transport.Buf
	requests []transport.Request // one for each part; nil if the flow makes blocking calls
	paths    pathTally
	// eager says that the first message was, and so all are. Their statuses are then dropped, as the peers
	// drop theirs: copying one takes a Go caller a twentieth of such a message's time.
	eager bool

	keepsViews bool // copies each into its part
	borrowed   bool // the latest view was

	// For blocks.
	offsets, ownersOffsets []int
	extents                []transport.Extent
	id                     [8]byte
}

// prepare gives f its messages, in memory. The caller must free f, also after an error.
func (f *flow) prepare(memory part) (err error) {
	f.memory, f.offsets = memory, f.shape.offsets(f.sending)
	for _, offset := range f.offsets {
		p := memory.slice(offset, f.size)
		f.parts, f.bufs = append(f.parts, p), append(f.bufs, p.buf())
	}
	if f.way.oneSided() {
		f.ownersOffsets, f.extents = f.shape.offsets(f.way == Read), make([]transport.Extent, f.count)
	}
	conn, hasRequests := f.conn.(*transport.Conn)
	if hasRequests && (f.mode != Plain || f.count > 1 || f.way != "" || memory.bytes == nil) {
		f.requests = make([]transport.Request, f.count)
	}
	for i := 0; f.mode != Plain && i < f.count && err == nil; i++ {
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
	switch {
	case f.view && !f.sending:
		return f.viewEach(ctx)
	case f.requests == nil:
		return f.oneByOne(ctx)
	case f.mode == Batch:
		return f.batch(ctx)
	case f.mode == Persistent && f.count == 1 && f.parts[0].bytes != nil:
		return f.startAndWait(ctx)
	case f.way == List:
		return f.moveList(ctx)
	case f.way.oneSided() && f.sending == (f.way == Read):
		return f.lend(ctx)
	case f.way.oneSided():
		return f.useWindow(ctx)
	}
	if err := f.startEach(); err != nil {
		return err
	}
	return f.waitEach(ctx)
}

// startAndWait is to a persistent request what oneByOne is to a blocking call: no more of the runner stands around it.
func (f *flow) startAndWait(ctx context.Context) error {
	f.compose(0)
	if err := f.requests[0].Start(); err != nil {
		return err
	}
	if !f.eager {
		return f.waitAndCount(ctx, 0)
	}
	_, err := f.requests[0].Wait(ctx)
	if err == nil && f.touch {
		err = f.inspect(0, f.size)
	}
	return err
}

func (f *flow) batch(ctx context.Context) error {
	for i := 0; f.touch && i < f.count; i++ {
		f.compose(i)
	}
	if err := transport.StartAll(f.requests); err != nil {
		return err
	}
	if err := transport.WaitAll(ctx, f.requests); err != nil || !f.touch {
		return err
	}
	return f.waitEach(ctx)
}

// finish looks at the last window of a batch, whose statuses WaitAll does not give.
func (f *flow) finish(ctx context.Context) error {
	if f.mode != Batch {
		return nil
	}
	return f.waitEach(ctx)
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

func (f *flow) viewEach(ctx context.Context) error {
	conn := f.conn.(*transport.Conn)
	for _, p := range f.parts {
		message, err := conn.Probe(ctx, dataTag)
		if err != nil {
			return err
		}
		view, err := message.View(ctx)
		if err != nil {
			return err
		}
		if f.borrowed = view.Borrowed(); f.keepsViews {
			copy(p.writable, view.Bytes())
		}
		intact := len(view.Bytes()) == f.size && (!f.touch || !hasZero(view.Bytes()))
		if err := view.Release(); err != nil {
			return err
		}
		if !intact {
			return errCorrupt
		}
	}
	return nil
}

func (f *flow) startEach() (err error) {
	conn := f.conn.(*transport.Conn)
	for i := 0; i < f.count && err == nil; i++ {
		switch f.compose(i); {
		case f.mode == Persistent:
			err = f.requests[i].Start()
		case f.sending:
			f.requests[i], err = conn.StartSend(dataTag, f.bufs[i])
		default:
			f.requests[i], err = conn.StartRecv(dataTag, f.bufs[i])
		}
	}
	return err
}

func (f *flow) waitEach(ctx context.Context) (err error) {
	for i := 0; i < f.count && err == nil; i++ {
		if !f.eager {
			err = f.waitAndCount(ctx, i)
		} else if _, err = f.requests[i].Wait(ctx); err == nil && f.touch {
			err = f.inspect(i, f.size)
		}
		if f.mode == Plain {
			f.requests[i].Free()
		}
	}
	return err
}

func (f *flow) waitAndCount(ctx context.Context, i int) error {
	status, err := f.requests[i].Wait(ctx)
	f.paths.add(status)
	if f.eager = status.Path == transport.PathEager; err == nil && (status.Len != f.size || f.touch) {
		err = f.inspect(i, status.Len)
	}
	return err
}

// A pathTally counts messages by path, which a connection may change from one to the next.
type pathTally []pathCount

type pathCount struct {
	messages int
	latest   transport.Status
}

func (t *pathTally) add(status transport.Status) {
	i := slices.IndexFunc(*t, func(c pathCount) bool { return c.latest.Path == status.Path })
	if i < 0 {
		i, *t = len(*t), append(*t, pathCount{})
	}
	(*t)[i] = pathCount{(*t)[i].messages + 1, status}
}

// usualStatus returns the status of the latest message on the path that most took.
func (f *flow) usualStatus() transport.Status {
	if len(f.paths) == 0 {
		return transport.Status{}
	}
	return slices.MaxFunc(f.paths, func(a, b pathCount) int { return a.messages - b.messages }).latest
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
	case !f.sending && hasZero(f.parts[i].bytes):
		return errCorrupt
	}
	return nil
}
