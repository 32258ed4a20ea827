package engine

// A Batch starts requests, and keeps a connection's lock from one to the next. The zero value is ready.
type Batch struct {
	conn *Conn // that is locked
}

// Start is Request.Start.
func (b *Batch) Start(h *Request) error {
	r := h.request
	if r == nil {
		return ErrFreed
	}
	if r.conn == b.conn && r.generation == h.generation && !r.active() {
		if out := &b.conn.sender; r.sends() && out.addToBundle(r) || len(out.bundled) == 0 && r.machine.startAtOnce() {
			return nil
		}
	}
	return b.startAfresh(h)
}

// startAfresh is Start for a request that cannot follow the last one directly.
func (b *Batch) startAfresh(h *Request) error {
	switch c := h.request.conn; {
	case c != b.conn:
		b.End()
		b.conn = c
		c.mu.Lock()
	case len(c.sender.bundled) > 0:
		c.sender.sendBundle()
	default:
		return h.request.start(h.generation)
	}
	return b.Start(h)
}

// End must follow the last Start.
func (b *Batch) End() {
	if b.conn != nil {
		b.conn.sender.sendBundle()
		b.conn.leave()
		b.conn = nil
	}
}
