// Package hold counts the users of shared objects without making them write to
// a shared cache line.
//
// A user notes the object's address in a slot that belongs to its processor, in
// the manner of hazard pointers, and whoever wants to destroy an object looks
// through all the slots. Each hold has a serial number, so ending it twice does
// not end another user's.
//
// A user writes its slot and then reads whether the object is open; the owner
// closes the object and then reads the slots. At least one of them sees the
// other, and a user that finds the object closed must tell the owner. That takes
// a memory barrier on each side; see [Barrier] for how the owner pays for both.
package hold

import (
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"
)

// An Object is embedded in what is held, which must be on the Go heap. The zero
// value is closed.
type Object struct {
	state   atomic.Uint32
	counted atomic.Int32 // holds that are in no stripe
}

const (
	open    = 1 << iota // Take succeeds
	used                // taken since the last ClearUsed
	slotted             // taken at some time, so it may be in a stripe
	awaited             // the owner wants to hear when a hold ends
)

// Open lets [Table.Take] succeed.
func (o *Object) Open() { o.state.Or(open) }

// Close makes [Table.Take] fail. The holds that exist go on. It reports whether
// [Barrier] must come before the next [Table.Held].
func (o *Object) Close() (barrier bool) { return o.state.And(^uint32(open))&slotted != 0 }

// IsOpen reports whether o is open.
func (o *Object) IsOpen() bool { return o.state.Load()&open != 0 }

// Await asks those who end a hold to tell the owner, although o is open. It
// reports whether [Barrier] must come before the next [Table.Held].
func (o *Object) Await() (barrier bool) { return o.state.Or(awaited)&slotted != 0 }

// StopAwaiting undoes [Object.Await].
func (o *Object) StopAwaiting() { o.state.And(^uint32(awaited)) }

// MustTell reports whether a user whose hold has ended must tell the owner.
func (o *Object) MustTell() bool { return o.state.Load()&(open|awaited) != open }

// ClearUsed reports whether o was taken since the last call.
func (o *Object) ClearUsed() bool { return o.state.And(^uint32(used))&used != 0 }

// A slot is the record of one hold.
type slot struct {
	object word  // the address of what is held, or zero
	serial word  // moves on when a hold begins and when it ends; has spareBit in a spare
	keep   *byte // kept alive for the user
}

const spareBit = 1 << 63

func (o *Object) address() uint64 { return uint64(uintptr(unsafe.Pointer(o))) }

// A spare is a slot outside the stripes, for a hold that the object counts itself.
type spare struct {
	slot slot
	_    [40]byte // keeps other processors' spares off this cache line
}

var spares = sync.Pool{New: func() any {
	s := new(spare)
	s.slot.serial.Store(spareBit)
	return s
}}

// A Ticket is one hold.
type Ticket struct {
	slot   *slot
	serial uint64 // without spareBit
}

// Count holds o, open or not, without occupying a stripe. The hold keeps keep alive.
func (o *Object) Count(keep *byte) Ticket {
	o.counted.Add(1)
	s := &spares.Get().(*spare).slot
	s.keep = keep
	return Ticket{s, s.serial.Add(1) &^ spareBit}
}

// DropSlot ends the hold and reports true, if it is in a stripe. It is apart
// from [Ticket.DropSpare] so as to be inlined. After either, the user asks
// [Object.MustTell].
func (t Ticket) DropSlot() bool {
	if t.slot.serial.Load() != t.serial {
		return false
	}
	t.slot.keep = nil
	if storesAreOrdered { // no barrier is needed: nobody takes the slot before object is zero
		*(*uint64)(unsafe.Pointer(&t.slot.serial))++
	} else {
		t.slot.serial.Add(1)
	}
	t.slot.object.set(0)
	return true
}

// DropSpare ends the hold on o and reports true, if o counts it.
func (t Ticket) DropSpare(o *Object) bool {
	if serial := t.serial | spareBit; !t.slot.serial.CompareAndSwap(serial, serial+1) {
		return false
	}
	t.slot.keep = nil
	spares.Put((*spare)(unsafe.Pointer(t.slot)))
	o.counted.Add(-1)
	return true
}

// A stripe belongs to one processor: only a goroutine pinned to it fills its
// slots or counts. The padding keeps the next stripe off its cache lines.
type stripe struct {
	slots      [16]slot
	spareTakes atomic.Uint64
	_          [120]byte
}

// A Table records holds.
type Table struct {
	stripes    []stripe
	otherTakes atomic.Uint64 // on processors that were added after Init
}

// Init prepares t for use.
func (t *Table) Init() {
	enableBarrier()
	t.stripes = make([]stripe, max(runtime.NumCPU(), runtime.GOMAXPROCS(0)))
}

// Take holds o, and keeps keep alive, if o is open. If not, the owner may have
// seen a hold for a moment, and must be told.
func (t *Table) Take(o *Object, keep *byte) (Ticket, bool) { return t.Taker()(o, keep) }

// Taker returns [Table.Take] as a function literal. The compiler inlines one of
// this size where it is called at once, which saves a tenth of a cache hit.
func (t *Table) Taker() func(o *Object, keep *byte) (Ticket, bool) {
	return func(o *Object, keep *byte) (Ticket, bool) {
		if o.state.Load()&used == 0 {
			o.state.Or(used | slotted)
		}
		if p := procPin(); uint(p) < uint(len(t.stripes)) {
			s := &t.stripes[p]
			for i := range s.slots {
				slot := &s.slots[i]
				if slot.object.Load() != 0 {
					continue
				}
				if slot.object.set(o.address()); !o.IsOpen() {
					slot.object.set(0)
					break
				}
				slot.keep = keep
				serial := slot.serial.Load() + 1
				slot.serial.set(serial)
				procUnpin()
				return Ticket{slot, serial}, true
			}
		}
		procUnpin()
		return t.takeSpare(o, keep)
	}
}

func (t *Table) takeSpare(o *Object, keep *byte) (Ticket, bool) {
	ticket := o.Count(keep)
	if !o.IsOpen() {
		ticket.DropSpare(o)
		return Ticket{}, false
	}
	if p := procPin(); p < len(t.stripes) {
		t.stripes[p].spareTakes.Add(1)
	} else {
		t.otherTakes.Add(1)
	}
	procUnpin()
	return ticket, true
}

// Held reports whether anyone holds o. The answer false lasts only if o is closed,
// and true is followed by word from a user only if o is closed or awaited.
func (t *Table) Held(o *Object) bool {
	if o.counted.Load() != 0 {
		return true
	}
	if o.state.Load()&slotted == 0 {
		return false
	}
	for i := range t.stripes {
		for j := range t.stripes[i].slots {
			if t.stripes[i].slots[j].object.Load() == o.address() {
				return true
			}
		}
	}
	return false
}

// Takes returns how often [Table.Take] has succeeded.
func (t *Table) Takes() uint64 {
	n := t.otherTakes.Load()
	for i := range t.stripes {
		s := &t.stripes[i]
		n += s.spareTakes.Load()
		for j := range s.slots {
			n += (s.slots[j].serial.Load() + 1) / 2
		}
	}
	return n
}

// The runtime keeps these two open to other packages: go.dev/issue/67401.

//go:linkname procPin runtime.procPin
func procPin() int

//go:linkname procUnpin runtime.procUnpin
func procUnpin()
