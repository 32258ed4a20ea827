package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/pinpool/pinpool/transport"
)

// A reader may be used by many goroutines.
type reader struct {
	conn    *transport.Conn
	lastTag atomic.Uint64
}

var errFull = errors.New("the owner has no room for the blocks")

// fetch fills a block for each key, and tries until ctx ends.
func (r *reader) fetch(ctx context.Context, keys []key, blocks [][]byte) error {
	for {
		tag := transport.Tag(r.lastTag.Add(1))
		window, err := r.lease(ctx, tag, keys)
		if err == nil {
			err = errors.Join(r.read(ctx, window, blocks), r.conn.Send(ctx, tag, nil))
		}
		if !errors.Is(err, transport.ErrRevoked) && !errors.Is(err, errFull) {
			return err
		}
		select {
		case <-time.After(time.Millisecond):
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
}

func (r *reader) lease(ctx context.Context, tag transport.Tag, keys []key) (transport.WindowID, error) {
	request, err := binary.Append(nil, binary.LittleEndian, keys)
	if err == nil {
		err = r.conn.Send(ctx, tag, request)
	}
	if err != nil {
		return 0, err
	}
	var reply [8]byte
	if _, err := r.conn.Recv(ctx, tag, reply[:]); err != nil {
		r.conn.Abandon(tag) // a late reply would otherwise be kept for ever
		return 0, err
	}
	if window := transport.WindowID(binary.LittleEndian.Uint64(reply[:])); window != 0 {
		return window, nil
	}
	return 0, errFull
}

func (r *reader) read(ctx context.Context, window transport.WindowID, blocks [][]byte) error {
	parts := make([]transport.Buf, len(blocks))
	for i, block := range blocks {
		parts[i] = transport.Bytes(block)
	}
	read, err := r.conn.StartRead(window, nil, transport.List(parts))
	if err != nil {
		return err
	}
	defer read.Free() // which also cancels it, if ctx has ended
	_, err = read.Wait(ctx)
	return err
}
