package shm

// A word in region.armed is a count of the times it was armed, above these bits.
const (
	wantsFrames = 1 << iota
	wantsRoom
	nextArming
)

// wake rings once for each arming of the peer that asks for the event.
func (r *ring) wake(event uint64) {
	if arming := r.peer.armed.Load(); arming&event != 0 && arming != r.rungFor {
		r.rungFor = arming
		r.doorbell()
	}
}

// Nudge implements link.Link.
func (r *ring) Nudge() {
	if r.nudged == r.written.slots {
		return
	}
	r.nudged = r.written.slots
	if cursorOf(r.peer.consumed.Load()).slots != r.written.slots && r.peer.armed.Load()&wantsFrames == 0 {
		r.doorbell()
	}
}

// Arm implements link.Link.
func (r *ring) Arm() {
	if r.published != r.read && r.in[annexed].bytes != nil {
		r.publish() // the peer keeps its annex's pages until it knows that they were read
	}
	r.arming = r.arming&^(nextArming-1) + nextArming | wantsFrames
	if r.blocked {
		r.arming |= wantsRoom
	}
	r.own.armed.Store(r.arming)
}

// Disarm implements link.Link.
func (r *ring) Disarm() {
	r.arming &^= nextArming - 1
	r.own.armed.Store(r.arming)
}
