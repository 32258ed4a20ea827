package engine

import (
	"errors"
	"fmt"
	"time"

	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/internal/spare"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/transport/internal/safecopy"
)

// spans sorts the device memory of a list by allocation and order. Each span covers its parts, whose key is its index.
type spans struct {
	all  []link.Span
	keys map[spanKey]uint32 // once there are two
	last uint32
}

type spanKey struct {
	owner link.Allocation
	order link.Order
}

var (
	errMixedList = fmt.Errorf("transport: a List of both host and GPU memory; send them as two messages: %w", errors.ErrUnsupported)
	errTwoGPUs   = fmt.Errorf("transport: a List of the memory of two GPUs; send a message for each: %w", errors.ErrUnsupported)
)

// add appends m to a list.
func (t *spans) add(l *scatter.List, m link.DeviceMemory) error {
	s := m.Span()
	if s.Backend == nil {
		return errNoDeviceMemory
	}
	if s.Region.Len == 0 {
		return nil
	}
	if err := t.find(&s); err != nil {
		return err
	}
	t.cover(l.AddRanges([]rcache.Range{s.Region.Range}, t.last))
	return nil
}

// A batch is some parts of a list that are looked at together. The GPU moves a block in 20 ns, so a call for each would show.
type batch struct {
	memory [128]link.DeviceMemory
	where  [128]rcache.Range
}

var spareBatches spare.Pool[batch]

// addAlike appends parts for as long as they lie in the last span's allocation, and returns how many.
func (t *spans) addAlike(l *scatter.List, parts []Buf) (added int) {
	if len(t.all) == 0 {
		return 0
	}
	b, last := spareBatches.Take(), &t.all[t.last]
	defer spareBatches.Put(b)
	// A list may change its allocation with each part, so the batches start small.
	for size := 1; added < len(parts); size = min(4*size, len(b.memory)) {
		some := parts[added:][:min(size, len(parts)-added)]
		n := b.locate(last, some)
		t.cover(l.AddRanges(b.where[:n], t.last))
		if added += n; n < len(some) {
			break
		}
	}
	return added
}

// locate sets where the first parts lie that are like s.
func (b *batch) locate(s *link.Span, parts []Buf) (n int) {
	memory, sliced := b.memory[:len(parts)], false
	defer clear(memory)
	for i := range parts {
		memory[i] = parts[i].Device
		if slice, ok := parts[i].Device.(deviceSlice); ok {
			memory[i], sliced = slice.whole, true
		}
	}
	n = s.Backend.Alike(s, memory, b.where[:])
	for i := 0; sliced && i < n; i++ {
		if slice, ok := parts[i].Device.(deviceSlice); ok {
			if slice.offset+slice.length > int(b.where[i].Len) {
				return i
			}
			b.where[i] = rcache.Range{Addr: b.where[i].Addr + uintptr(slice.offset), Len: uintptr(slice.length)}
		}
	}
	return n
}

func (t *spans) cover(start, end uintptr) {
	hull := &t.all[t.last].Region
	start, end = min(start, hull.Addr), max(end, hull.End())
	hull.Addr, hull.Len = start, end-start
}

// shrinkTo leaves out the memory that l's pieces were cut from and do not reach, which a peer must not be given.
func (t *spans) shrinkTo(l *scatter.List) {
	wide, newKeys := t.all, make([]uint32, len(t.all)) // counted from 1
	t.all = nil
	for i := range l.Places {
		place := &l.Places[i]
		if newKeys[place.Key] == 0 {
			s := wide[place.Key]
			s.Region.Range = rcache.Range{Addr: uintptr(place.Addr)}
			t.all = append(t.all, s)
			newKeys[place.Key] = uint32(len(t.all))
		}
		place.Key = newKeys[place.Key] - 1
		t.last = place.Key
		t.cover(uintptr(place.Addr), uintptr(place.Addr)+uintptr(l.Reach(i)))
	}
}

// find makes last the key of s.
func (t *spans) find(s *link.Span) error {
	if len(t.all) == 0 {
		t.all = append(t.all, *s)
		return nil
	}
	first := &t.all[0]
	if s.Backend != first.Backend || s.Region.Device != first.Region.Device {
		return errTwoGPUs
	}
	if last := &t.all[t.last]; s.Owner == last.Owner && s.Order == last.Order {
		return nil
	}
	if t.keys == nil {
		t.keys = map[spanKey]uint32{{first.Owner, first.Order}: 0}
	}
	key, known := t.keys[spanKey{s.Owner, s.Order}]
	if !known {
		key = uint32(len(t.all))
		t.all, t.keys[spanKey{s.Owner, s.Order}] = append(t.all, *s), key
	}
	t.last = key
	return nil
}

// blame makes an error of the backend's match the one that host memory would give.
func blame(b *link.Buffer, err error) error {
	switch {
	case err == nil:
	case b.Stale():
		return fmt.Errorf("%w: %w", ErrStale, err)
	case errors.Is(err, link.ErrProtected):
		return fmt.Errorf("%w: %w", err, safecopy.ErrFault)
	}
	return err
}

// peersGPUTime is about how long a peer takes to list some thousand blocks, or to read them from a
// window on a GPU. A waiter that parked sooner would add more than the GPU needs to move them.
const peersGPUTime = 400 * time.Microsecond

// bounceOf returns the memory that a message from a binding, which may be nil, goes through, if any.
func bounceOf(b link.Binding) (bounce link.Span) {
	if bouncer, ok := b.(link.Bouncer); ok {
		bounce = bouncer.Bounce()
	}
	return bounce
}

func (r *request) bounces() bool {
	_, bounces := r.binding.(link.Bouncer)
	return bounces
}

// dropBounce keeps a request that is not active from holding memory on the GPU.
func (r *request) dropBounce() {
	if r.payload.onDevice() && r.bounces() {
		r.binding.Finish(0)
	}
}

// streamReady reports whether the device has done what r's run waits for.
func (c *Conn) streamReady(r *request) (bool, error) {
	if !r.payload.onDevice() {
		return true, nil
	}
	progress, err := r.payload.staging.Poll()
	if err != nil || progress == link.Finished {
		return err == nil, err
	}
	c.awaitDevice(progress, r.payload.staging)
	return false, nil
}

// awaitDevice follows a poll that was in vain. alarm may be nil.
func (c *Conn) awaitDevice(progress link.Progress, alarm link.Alarm) {
	if wake := c.watch.Waker(); wake == nil || alarm == nil || !alarm.WakeAtEnd(wake) {
		c.awaits = max(c.awaits, progress)
	}
}
