package engine

import (
	"errors"
	"fmt"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/goheap"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/rcache"
)

// A grant is a window's memory, and what the peer may do with it.
type grant struct {
	payload payload
	rights  access.Flags
	direct  access.Flags // those that the peer has through its lane
	binding link.Binding
	effort  link.Effort // that the binding took
}

// open waits for the work that device memory is ordered after. It needs no lock.
func (g *grant) open(b *Buf) error {
	err := g.payload.open(b, g.rights.Writes())
	if err == nil && g.payload.onDevice() {
		if err = g.payload.staging.Await(); err != nil {
			g.payload.release(true)
		}
	}
	return err
}

// bind gives as many of the rights directly as c's lane will, and checks that the
// memory allows the others. It may let go of the lock.
func (g *grant) bind(c *Conn) (err error) {
	if g.payload.Len() == 0 {
		return nil
	}
	slow := c.lane != nil && g.tryLane(c.lane, link.Quick)
	if g.direct == g.rights {
		return nil
	}
	c.outside(func() {
		if slow {
			g.tryLane(c.lane, link.Full)
		}
		if g.direct != g.rights && !g.payload.onDevice() {
			err = checkProtection(&g.payload, g.rights)
		}
	})
	return err
}

// tryLane binds with all the rights, or else for reading alone. It reports whether that needs
// more effort. What the lane refuses is no error: the peer then asks for frames.
func (g *grant) tryLane(lane link.Lane, effort link.Effort) (slow bool) {
	rights := g.rights
	b, err := lane.Bind(g.payload.Buffer, rights, effort)
	if err != nil && err != link.ErrSlow && rights == windowRights { //nolint:errorlint // see link.Lane
		rights = access.RemoteRead
		b, err = lane.Bind(g.payload.Buffer, rights, effort)
	}
	if err == nil {
		g.binding, g.effort, g.direct = b, effort, rights
	}
	return err == link.ErrSlow //nolint:errorlint // see link.Lane
}

// checkProtection asks the kernel, once for each mapping in a row, whether host memory is there and allows some rights.
func checkProtection(p *payload, rights access.Flags) error {
	var one [1][]byte
	var good rcache.Range
	for _, b := range p.parts(&one) {
		r := rcache.RangeOf(b)
		if good.Contains(r) || goheap.Contains(b) {
			continue
		}
		for addr := r.Addr; addr < r.End(); addr = good.End() {
			m, err := access.Query(addr)
			switch {
			case errors.Is(err, access.ErrUnmapped):
				return fmt.Errorf("%w; Expose found nothing mapped at %#x", ErrStale, addr)
			case err != nil:
				return nil //nolint:nilerr // where the kernel will not say, each use finds out
			case m.Prot&access.ProtRead == 0 || rights.Writes() && m.Prot&access.ProtWrite == 0:
				return fmt.Errorf("%w: Expose with the rights %v, of %v; ask for less, or change its protection", ErrInvalid, rights, m)
			}
			good = rcache.Range{Addr: m.Start, Len: m.End - m.Start}
		}
	}
	return nil
}
