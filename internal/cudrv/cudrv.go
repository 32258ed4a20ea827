// Package cudrv is the part of the CUDA driver API that pinpool uses, loaded at
// run time. It is an interface so that machines without a GPU can test the code
// above it against package cudatest.
//
// Every method is safe for concurrent use from any goroutine, and leaves the
// calling thread's current context and capture mode as they were. None disturbs
// the capture of a graph. An error does not mean that work has ended, unless it is [Sticky].
package cudrv

import "encoding/binary"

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
	// Kernel is the CUfunction of pieces.ptx.
	Kernel uintptr
	// ContextID is a CUcontext.
	ContextID uintptr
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
	// BufferIDs sets ids, which is as long as at, to what Pointer would say of each address. Neither is empty.
	BufferIDs(at []Ptr, ids []uint64) error
}

// DeviceInfo describes a GPU.
type DeviceInfo struct {
	Name  string
	UUID  [16]byte
	BusID string // such as "0000:3B:00.0"

	PinsReadOnly bool
}

// PointerInfo describes the allocation that an address lies in, which for Virtual memory is one mapping.
type PointerInfo struct {
	Kind     Kind
	Ordinal  int
	BufferID uint64 // never given to another allocation of this process
	Base     Ptr
	Size     int
	Context  ContextID // 0 for memory that belongs to none

	// Of Virtual memory: the reserved addresses that it lies in, and whether ExportFile takes it.
	ReservedBase Ptr
	ReservedSize int
	HasFile      bool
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

// Access is a CUmemAccess_flags. A larger one includes the smaller.
type Access uint32

// What a GPU may do with Virtual memory.
const (
	NoAccess  Access = 0
	ReadOnly  Access = 1
	ReadWrite Access = 3
)

// Context is the primary context of one GPU. Free, Unpin, CloseIPC and LoadKernel first
// wait for all of its work, and meanwhile other threads cannot start any.
type Context interface {
	ID() ContextID
	MemInfo() (free, total int64, err error)
	Alloc(size int) (Ptr, error)
	Free(p Ptr) error

	// Pin page-locks host memory for all contexts. Pinned ranges cannot overlap.
	Pin(addr uintptr, size int, readOnly bool) error
	Unpin(addr uintptr) error
	// Locate returns where this GPU finds pinned memory.
	Locate(addr uintptr) (Ptr, error)

	// Reserve sets addresses aside for Virtual memory, until Unreserve.
	Reserve(size int) (Ptr, error)
	Unreserve(p Ptr, size int) error
	// MapNew maps new memory that has a file at reserved addresses.
	MapNew(p Ptr, size int) error
	// ExportFile returns a descriptor for the mapping that p lies in. It keeps the memory on the GPU.
	ExportFile(p Ptr) (fd int, err error)
	// MapFile maps such a descriptor, of any process, at reserved addresses.
	MapFile(p Ptr, size int, fd uintptr, writable bool) error
	// Access says what this GPU may do with the mapping that p lies in. It gives InvalidValue unless cuMemMap has made that.
	Access(p Ptr) (Access, error)
	// Unmap does not wait for the work that uses the mapping.
	Unmap(p Ptr, size int) error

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
	// Idle reports whether it has. For the default stream, 0, that includes the streams that wait for it.
	Idle(s Stream) (bool, error)
	// Follow makes the later work of s wait for what e stands for now.
	Follow(s Stream, e Event) error

	NewEvent() (Event, error)
	// NewWakingEvent makes one for which Await sleeps instead of spinning. Each record
	// costs an interrupt, and makes a short copy about 2 µs slower.
	NewWakingEvent() (Event, error)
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

	LoadKernel() (Kernel, error)
	// CopyPieces starts the kernel on a table of at least one row. The driver checks
	// nothing: an address that the GPU cannot reach kills the context.
	CopyPieces(k Kernel, s Stream, table Ptr, rows int) error
}

// RowSize is the size of a row in a table for CopyPieces.
const RowSize = 24

// PutRow describes one piece.
func PutRow(row *[RowSize]byte, dst, src Ptr, size int) {
	binary.LittleEndian.PutUint64(row[0:], uint64(dst))
	binary.LittleEndian.PutUint64(row[8:], uint64(src))
	binary.LittleEndian.PutUint64(row[16:], uint64(size))
}
