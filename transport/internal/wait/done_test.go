package wait

import (
	"context"
	"testing"
)

func TestOwnContextEndsWithItsParent(t *testing.T) {
	var own ownContext
	ctx, cancel := context.WithCancel(t.Context())
	for range meetingsToDerive - 1 {
		if own.doneOf(ctx) != ctx.Done() {
			t.Fatal("a context is derived early")
		}
	}
	done := own.doneOf(ctx)
	if done == ctx.Done() || own.doneOf(t.Context()) != t.Context().Done() || own.doneOf(ctx) != done {
		t.Fatal("the derived context does not stand for its parent alone")
	}
	select {
	case <-done:
		t.Fatal("it ends before its parent")
	default:
	}
	cancel()
	<-done
}
