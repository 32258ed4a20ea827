package main

import (
	"context"
	"errors"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/bench"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/transport"
)

// timeWindows returns what it adds to a round trip to open some windows on a pool buffer before it, and to revoke
// them after it. The trip makes the peer take note of each, so that its work counts too.
func (s echoSpec) timeWindows(ctx context.Context, conn bench.Conn) (f figures, err error) {
	pool, err := mpool.New(mpool.Config{})
	if err != nil {
		return f, err
	}
	buffer, err := pool.Alloc(1 << 20)
	defer func() { buffer.Free(); err = errors.Join(err, pool.Close()) }()
	if err != nil {
		return f, err
	}
	b := make([]byte, s.Job.Size)
	timeWith := func(windows []transport.Window) (float64, error) {
		return timeCalls(s.roundsOf(s.Job.Count), func() (err error) {
			for i := 0; i < len(windows) && err == nil; i++ {
				windows[i], err = conn.(*transport.Conn).Expose(transport.Bytes(buffer.Bytes()), access.RemoteRead)
			}
			if err == nil {
				err = roundTrip(ctx, conn, b)
			}
			for _, w := range windows {
				w.Revoke()
			}
			return err
		})
	}
	with, err := timeWith(make([]transport.Window, s.Job.Count))
	if err != nil {
		return f, err
	}
	without, err := timeWith(nil)
	return figures{RoundNS: with - without}, err
}
