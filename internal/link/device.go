package link

import (
	"errors"

	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/rcache"
)

// This file and sharing.go are device memory as the transport sees it. Package mpool/cuda
// implements them, so neither imports the other, and the driver comes with the buffer.

// DeviceMemory is transport.DeviceMemory.
type DeviceMemory interface {
	// Span describes the memory without calling the driver. The zero Span
	// stands for memory that is invalid, such as a freed buffer.
	Span() Span
}

// Span is a stretch of device memory.
type Span struct {
	// Backend is comparable, and the same for all memory of one driver.
	Backend Backend
	Region  rcache.Region
	// Owner is whatever else the backend knows about the allocation.
	Owner Allocation
	Order
}

// An Order is what each start of a request waits for: Event unless that
// is 0, or if OnStream, the work that Stream has then.
type Order struct {
	Stream, Event uintptr
	OnStream      bool
}

// Allocation is the backend's record of the allocation that a Span lies in.
type Allocation interface {
	// Stale reports, without calling the driver, whether it is known to be freed.
	Stale() bool
}

// ErrProtected says that a device lacks a right to its own memory.
var ErrProtected = errors.New("the GPU's access to the memory is restricted")

// Backend is a device driver. Its methods are called from many goroutines at
// once, and only Owns and NewCopier under a connection's lock.
type Backend interface {
	// Stage prepares b for one request or window, which writes it or not. It may fail with
	// ErrProtected. It should take pinned memory only when Read or Write needs it.
	Stage(b Buffer, writes bool) (Staging, error)
	// Alike sets where each of all lies, for as long as they are valid and have the Owner and Order of s, and
	// returns how many it has set. It is the short way for blocks, several times faster than their Span methods.
	Alike(s *Span, all []DeviceMemory, where []rcache.Range) int
	// OpenToCards comes before a network card is given r. It has the driver's own copies end
	// before they return, and refuses memory whose end would go unnoticed.
	OpenToCards(r rcache.Region) error
	// Aperture is how many bytes of a device's memory other devices can reach at once, or 0 if that is unknown.
	Aperture(d rcache.Device) int64
	// DMABuf exports the pages that cover r for a network card. The caller
	// closes fd; r begins at offset in it.
	DMABuf(r rcache.Region) (fd int, offset uint64, err error)
	Sharer
}

// An Alarm is a wait for a device, which the device can end.
type Alarm interface {
	// WakeAtEnd follows a poll that was in vain, when the engine is about to stop polling. It has wake
	// called, on another goroutine, when a poll is worthwhile again. If it cannot, the engine sets a timer.
	WakeAtEnd(wake func()) bool
}

// Staging orders one request after its streams, and copies its device memory
// through pinned host memory. An error fails the request.
type Staging interface {
	Alarm
	// Begin marks the work that the buffer waits for, if any. Unless bounce is
	// the zero Span, the buffer is copied there when that work has ended.
	Begin(bounce Span) error
	// Poll gives Finished when all that has ended, and else Unsignalled or Imminent. It is
	// called in a tight loop, and repeats an error until End.
	Poll() (Progress, error)
	// Hasten starts the copy if it can start, and does not look for its end.
	Hasten()
	// Await is Begin and Poll for a caller that may block.
	Await() error

	// Select makes the message, until End, some extents of the buffer and not all of it.
	Select(extents []scatter.Extent)
	// Read returns at least one of the message's bytes from offset on, valid until
	// the next call. Within a message, offsets only rise.
	Read(offset int) ([]byte, error)
	// Write takes p, the message's next bytes from offset on.
	Write(offset int, p []byte) error
	// End closes a message, whole or not: it waits until no copy uses the
	// buffer, and forgets what it read. A second End does nothing.
	End() error
	// Release frees the staging.
	Release()
}
