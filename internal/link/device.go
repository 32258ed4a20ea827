package link

import "github.com/pinpool/pinpool/rcache"

// This file is device memory as the transport sees it. Package mpool/cuda
// implements it, so neither imports the other, and the driver comes with the buffer.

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
	// Each start of a request waits for Event unless that is 0, or if Ordered,
	// for the work that Stream has then.
	Stream, Event uintptr
	Ordered       bool
}

// Allocation is the backend's record of the allocation that a Span lies in.
type Allocation interface {
	// Stale reports, without calling the driver, whether it is known to be freed.
	Stale() bool
}

// Backend is a device driver. Its methods are called from many goroutines at
// once, and only Owns under a connection's lock.
type Backend interface {
	// Stage prepares s for one request. It should take pinned memory only when
	// Read or Write needs it.
	Stage(s Span) (Staging, error)
	// OpenToCards comes before a network card is given r. It has the driver's own copies end
	// before they return, and refuses memory whose end would go unnoticed.
	OpenToCards(r rcache.Region) error
	// Aperture is how many bytes of a device's memory other devices can reach at once, or 0 if that is unknown.
	Aperture(d rcache.Device) int64
	// DMABuf exports the pages that cover r for a network card. The caller
	// closes fd; r begins at offset in it.
	DMABuf(r rcache.Region) (fd int, offset uint64, err error)
	// Export names s for other processes of this machine.
	Export(s Span) (Handle, error)
	// Owns reports whether this process has exported an allocation.
	Owns(id AllocationID) bool
	// OnFree has f called before an exported allocation is freed, until stop is called.
	OnFree(f func(AllocationID)) (stop func())
	// NewCopier makes a Copier for the device that s is on. It opens no
	// allocation for which freed reports true.
	NewCopier(s Span, freed func(AllocationID) bool) (Copier, error)
}

// Staging orders one request after a stream, and copies its device memory
// through pinned host memory. An error fails the request.
type Staging interface {
	// Begin marks the work that the span waits for, if any.
	Begin() error
	// Ready reports whether that work has ended. It is called in a tight loop.
	Ready() (bool, error)
	// Read returns at least one of the span's bytes from offset on, valid until
	// the next call. Within a message, offsets only rise.
	Read(offset int) ([]byte, error)
	// Write takes p, the span's next bytes from offset on.
	Write(offset int, p []byte) error
	// End closes a message, whole or not: it waits until all that was written is
	// on the device, and forgets what it read. A second End does nothing.
	End() error
	// Release frees the staging.
	Release()
}

// AllocationID tells an exported allocation from all others.
type AllocationID struct{ Process, Serial uint64 }

// Handle is a stretch of an exported allocation. Its layout, and that of an
// AllocationID, is part of the wire format.
type Handle struct {
	IPC         [64]byte
	Device      [16]byte // the same in every process
	Allocation  AllocationID
	Offset, Len int
}

// Copier copies between one device and the memory that Handles name, and keeps
// that memory open. Its methods but Forget are called by one goroutine at a time.
type Copier interface {
	// Start begins c between local and remote. If remote does not lie in its
	// allocation, the error matches ErrProtocol.
	Start(local Span, remote Handle, c Copy) (Transfer, error)
	// Forget drops an allocation that its owner is freeing. If that was open, it
	// returns a function that closes it, which waits for this process's kernels.
	Forget(id AllocationID) (closeIt func())
	// Close waits for the copies that were started, and has all memory closed.
	Close()
}
