// Package cudrv is the part of the CUDA driver API that pinpool uses, loaded at
// run time. It is an interface so that machines without a GPU can test the code
// above it against package cudatest.
//
// Every method is safe for concurrent use from any goroutine, and leaves the
// calling thread's current context and capture mode as they were. None disturbs
// the capture of a graph. An error does not mean that work has ended, unless it is [Sticky].
package cudrv

// Handles of the driver.
type (
	// Ptr is a CUdeviceptr.
	Ptr uintptr
	// Stream is a CUstream.
	Stream uintptr
	// Event is a CUevent.
	Event uintptr
	// IPCHandle is a CUipcMemHandle.
	IPCHandle [64]byte
)

// System is the driver in use. Only a test replaces it, before its first use.
var System = Native()

// Driver is what needs no context.
type Driver interface {
	// Devices starts the driver and lists the GPUs that this process can see, by
	// ordinal. A failure is not remembered. The other methods need one success.
	Devices() ([]DeviceInfo, error)
	// Open retains a GPU's primary context for the life of the process.
	Open(ordinal int) (Context, error)
	// Pointer says what an address is. Any address is valid.
	Pointer(p Ptr) (PointerInfo, error)
}

// DeviceInfo describes a GPU.
type DeviceInfo struct {
	Name  string
	UUID  [16]byte
	BusID string // such as "0000:3B:00.0"
}

// PointerInfo describes the allocation that an address lies in.
type PointerInfo struct {
	Kind     Kind
	Ordinal  int
	BufferID uint64 // never given to another allocation of this process
	Base     Ptr
	Size     int
}

// Kind says which allocator made some memory.
type Kind uint8

// The kinds of memory. Only Plain has an IPCHandle.
const (
	NotDevice     Kind = iota // host memory, pinned or not, or no memory at all
	Plain                     // cuMemAlloc
	Virtual                   // cuMemMap
	StreamOrdered             // cuMemAllocAsync
	Managed                   // cuMemAllocManaged
)

// Context is the primary context of one GPU. Free, Unpin and CloseIPC first wait for all of its work.
type Context interface {
	MemInfo() (free, total int64, err error)
	Alloc(size int) (Ptr, error)
	Free(p Ptr) error

	// Pin page-locks host memory for all contexts. Pinned ranges cannot overlap.
	Pin(addr uintptr, size int, readOnly bool) error
	Unpin(addr uintptr) error

	// ExportIPC names the whole allocation at base for other processes.
	ExportIPC(base Ptr) (IPCHandle, error)
	// OpenIPC maps another process's allocation. Opening it again returns the
	// same address, and needs another CloseIPC.
	OpenIPC(h IPCHandle) (Ptr, error)
	CloseIPC(p Ptr) error
	// SyncCopies makes the copies that the driver calls synchronous really so, for the allocation at p.
	SyncCopies(p Ptr) error
	// ExportDMABuf returns a descriptor for a range of whole host pages.
	ExportDMABuf(p Ptr, size int) (fd int, err error)

	// NewStream makes a stream that does not wait for the default stream.
	NewStream() (Stream, error)
	// Synchronize blocks until the work that s has now has ended.
	// Like Record, it fails with Capturing if s is being captured.
	Synchronize(s Stream) error

	NewEvent() (Event, error)
	// Record makes e stand for the work that s has now.
	Record(e Event, s Stream) error
	// Query reports whether the work that e stands for has ended.
	Query(e Event) (bool, error)
	// Await blocks until it has.
	Await(e Event) error

	// Copy, Upload and Download start a copy of at least one byte on s. The
	// caller keeps host memory alive until it has ended.
	Copy(s Stream, dst, src Ptr, size int) error
	Upload(s Stream, dst Ptr, src []byte) error
	Download(s Stream, dst []byte, src Ptr) error
}
