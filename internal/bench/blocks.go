package bench

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/transport"
)

// A Way is how the blocks of a round are moved.
type Way string

// The ways. Lists, extents and windows are made anew in each round.
const (
	Contiguous Way = "contiguous" // one message of as many bytes, for comparison
	Messages   Way = "messages"   // a message for each block
	List       Way = "list"       // one message, from a list and into a list
	Read       Way = "read"       // the receiver reads the blocks from a window of all the sender's memory
	Write      Way = "write"      // the sender writes them into one of all the receiver's
)

// Ways are the choices.
var Ways = []Way{Contiguous, Messages, List, Read, Write}

func (w Way) oneSided() bool { return w == Read || w == Write }

// Blocks makes a Case one of the blocks benchmark, whose Size is that of a block. Each side has
// twice as many slots as there are blocks, and uses a random half of them, in random order.
type Blocks struct {
	Way   Way `json:"way,omitempty"`
	Count int `json:"blocks,omitempty"`
	// Stride, if not zero, has the blocks begin that far apart instead, and makes lists and windows transport.Strided.
	Stride Size `json:"stride,omitempty"`
}

// maxBlocks is the most parts that a list can have.
const maxBlocks = 1 << 20

func (c Case) validateBlocks() error {
	switch {
	case c.Count < 1 || c.Count > maxBlocks:
		return fmt.Errorf("cannot move %d blocks; choose from 1 to %d", c.Count, maxBlocks)
	case c.Size == 0:
		return errors.New("cannot move blocks of 0 B; give them at least a byte")
	case c.Stride != 0 && c.Stride < c.Size:
		return fmt.Errorf("blocks of %v would overlap at a stride of %v; make it at least their size", c.Size, c.Stride)
	case max(c.Size, c.Stride) > maxSize/Size(c.Count):
		return fmt.Errorf("%d blocks, %v apart, take more than %v; choose a smaller size", c.Count, max(c.Size, c.Stride), maxSize)
	case c.Mode != Plain || c.Touch:
		return errors.New("blocks are moved by plain requests, and are not touched")
	}
	return OneOf("way", c.Way, Ways)
}

func (c Case) blocksShape() shape {
	if c.Way == Contiguous {
		return shape{way: c.Way, apart: true, count: 1, size: c.Count * int(c.Size)}
	}
	return shape{way: c.Way, apart: true, count: c.Count, size: int(c.Size), stride: int(c.Stride)}
}

// measureBlocks also sees that nothing is written between the receiver's blocks.
func (s *session) measureBlocks(ctx context.Context, e *endpoint, sh shape) (m measurement, err error) {
	// This gives every slot its pages, as in a program that has run for a while.
	clear(e.out.writable)
	paint(e.in.writable)
	if s.plan.Verify {
		err = e.verify(ctx, sh)
	}
	if err == nil {
		m, err = s.measure(ctx, e, sh)
	}
	if err != nil || s.leader || e.in.bytes == nil {
		return m, err
	}
	for _, offset := range sh.offsets(false) {
		paint(e.in.writable[offset:][:sh.size])
	}
	if stray := len(e.in.bytes) - bytes.Count(e.in.bytes, ink[:1]); stray > 0 {
		err = fmt.Errorf("%w: %d were written between the blocks", errCorrupt, stray)
	}
	return m, err
}

// list makes a Buf of the blocks, as a program would that has just been told where they are.
func (f *flow) list() transport.Buf {
	switch {
	case f.stride != 0:
		return transport.Strided(f.memory.buf(), f.count, f.size, f.stride)
	case f.memory.bytes != nil:
		for i, offset := range f.offsets {
			f.bufs[i] = transport.Bytes(f.memory.bytes[offset:][:f.size])
		}
	}
	return transport.List(f.bufs)
}

func (f *flow) moveList(ctx context.Context) error {
	start := f.conn.(*transport.Conn).StartRecv
	if f.sending {
		start = f.conn.(*transport.Conn).StartSend
	}
	request, err := start(dataTag, f.list())
	if err != nil {
		return err
	}
	return f.awaitBlocks(ctx, request)
}

func (f *flow) awaitBlocks(ctx context.Context, request transport.Request) error {
	defer request.Free()
	status, err := request.Wait(ctx)
	if f.paths.add(status); err == nil && status.Len != f.count*f.size {
		return fmt.Errorf("blocks of %d bytes in all arrived with %d", f.count*f.size, status.Len)
	}
	return err
}

// lend is the owner's half of a read or a write: it names a new window, and revokes it when the peer has done.
func (f *flow) lend(ctx context.Context) error {
	memory, rights := f.memory.buf(), access.RemoteRead
	if f.stride != 0 {
		memory = f.list()
	}
	if f.way == Write {
		rights = access.RemoteWrite
	}
	window, err := f.conn.(*transport.Conn).Expose(memory, rights)
	if err != nil {
		return err
	}
	defer window.Revoke()
	if err := f.conn.Send(ctx, dataTag, binary.LittleEndian.AppendUint64(f.id[:0], uint64(window.ID()))); err != nil {
		return err
	}
	_, err = f.conn.Recv(ctx, dataTag, nil)
	return err
}

// useWindow is the other half.
func (f *flow) useWindow(ctx context.Context) error {
	if _, err := f.conn.Recv(ctx, dataTag, f.id[:]); err != nil {
		return err
	}
	var extents []transport.Extent // a strided window has only the blocks
	if f.stride == 0 {
		extents = f.extents
		for i, offset := range f.ownersOffsets {
			extents[i] = transport.Extent{Offset: offset, Len: f.size}
		}
	}
	start := f.conn.(*transport.Conn).StartRead
	if f.way == Write {
		start = f.conn.(*transport.Conn).StartWrite
	}
	request, err := start(transport.WindowID(binary.LittleEndian.Uint64(f.id[:])), extents, f.list())
	if err == nil {
		err = f.awaitBlocks(ctx, request)
	}
	if err != nil {
		return err
	}
	return f.conn.Send(ctx, dataTag, nil)
}
