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
	if r.conn != b.conn {
		b.End()
		b.conn = r.conn
		b.conn.mu.Lock()
	}
	out, idle := &b.conn.sender, r.generation == h.generation && !r.active()
	if idle && r.sends() && out.addToBundle(r) {
		return nil
	}
	if len(out.bundled) > 0 {
		out.sendBundle()
		return b.Start(h)
	}
	if idle && r.machine.startAtOnce() {
		return nil
	}
	return r.start(h.generation)
}

// End must follow the last Start.
func (b *Batch) End() {
	if b.conn != nil {
		b.conn.sender.sendBundle()
		b.conn.leave()
		b.conn = nil
	}
}
