package engine

// StartsTheShortWay starts a send, and reports whether that passed by its state machine.
func (h Request) StartsTheShortWay() (bool, error) {
	h.lock()
	h.request.status = Status{} // which only the long way fills in
	h.request.conn.mu.Unlock()
	err := h.Start()
	h.lock()
	defer h.request.conn.mu.Unlock()
	return h.request.status.Len == 0, err
}
