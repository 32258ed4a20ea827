package handshake

import (
	"context"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/pinpool/pinpool/transport/internal/engine"
)

// A machine that drops packets never refuses a dial.
func TestTimeoutCoversTheDial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		unanswered := func(ctx context.Context) (net.Conn, error) {
			deadline, _ := ctx.Deadline()
			time.Sleep(time.Until(deadline))
			return nil, os.ErrDeadlineExceeded
		}
		began := time.Now()
		_, err := Dial(t.Context(), unanswered, engine.Config{HandshakeTimeout: time.Minute}, nil)
		if wantError(t, err, context.DeadlineExceeded, "HandshakeTimeout"); time.Since(began) != time.Minute {
			t.Errorf("it took %v", time.Since(began))
		}
	})
}
