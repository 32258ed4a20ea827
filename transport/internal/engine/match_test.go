package engine_test

import (
	"testing"

	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

// A server that uses each tag once must not grow.
func TestTagsAreForgotten(t *testing.T) {
	const tags = 50_000
	r := newRig(t, transport.Config{})
	before := tt.LiveHeap()
	for tag := range transport.Tag(tags) {
		switch tag % 3 {
		case 0:
			r.StartRecv(r.conn, tag, nil).Free()
		case 1:
			r.link.feed(tt.Frame(tt.FrameEager, 0, uint64(tag)))
			r.Expect(r.conn, tag, 0, 0)
		default:
			r.link.feed(tt.Frame(tt.FrameEager, 0, uint64(tag)))
			m, err := r.conn.ProbeAny(r.Ctx)
			r.Must(err)
			m.Discard()
		}
	}
	if grown := tt.LiveHeap() - before; grown > 4*tags {
		t.Errorf("%d tags have left %d bytes behind", tags, grown)
	}
}
