package wait

import "context"

// A service gives one context to all its connections, and parking locks that context's
// channel twice. On many cores the waiters then queue for that lock. So a connection that
// keeps meeting one context derives its own from it.
type ownContext struct {
	candidate <-chan struct{}
	meetings  int

	parent, done <-chan struct{}
	cancel       context.CancelFunc
}

// meetingsToDerive is more than a request's context sees, since deriving allocates.
const meetingsToDerive = 32

// doneOf returns a channel that is closed when ctx has ended, or earlier.
func (o *ownContext) doneOf(ctx context.Context) <-chan struct{} {
	done := ctx.Done()
	switch {
	case done == nil:
		return nil
	case done == o.parent:
		return o.done
	case done != o.candidate:
		o.candidate, o.meetings = done, 0
	}
	if o.meetings++; o.meetings < meetingsToDerive {
		return done
	}
	o.release()
	ctx, o.cancel = context.WithCancel(ctx)
	o.parent, o.done = done, ctx.Done()
	return o.done
}

func (o *ownContext) release() {
	if o.cancel != nil {
		o.cancel()
	}
	*o = ownContext{}
}
