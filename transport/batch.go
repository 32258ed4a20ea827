package transport

import (
	"context"
	"errors"
	"fmt"

	"github.com/pinpool/pinpool/transport/internal/engine"
)

// StartAll starts the requests in order. For each run of them that belongs to one
// connection it takes the lock once and wakes the peer once, which makes small
// messages several times cheaper than by [Request.Start].
//
// It stops at the first request that refuses to start, and the error gives its index.
// Those before it have been started, and those after it have not.
func StartAll(requests []Request) error {
	var batch engine.Batch
	defer batch.End()
	for i := range requests {
		if err := batch.Start(&requests[i].r); err != nil {
			return requestError(i, err)
		}
	}
	return nil
}

// WaitAll waits until all the requests have completed, also if some fail. It returns
// the error of the first that has, with its index; [Request.Wait] gives each one's result.
// If ctx ends first, WaitAll returns only ctx's error, and some requests are still active.
func WaitAll(ctx context.Context, requests []Request) (failure error) {
	for i := range requests {
		if _, ok := requests[i].r.Receipt(); ok {
			continue
		}
		switch _, err := requests[i].Wait(ctx); {
		case err == nil:
		case errors.Is(err, ctx.Err()):
			return err
		case failure == nil:
			failure = requestError(i, err)
		}
	}
	return failure
}

func requestError(i int, err error) error { return fmt.Errorf("request %d: %w", i, err) }
