package link

import (
	"os"
	"slices"
	"sync"
	"time"

	"github.com/pinpool/pinpool/internal/hostchunk"
	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/rcache"
)

// Sharer is the part of a Backend that serves other processes of this machine.
type Sharer interface {
	// Export names s for them.
	Export(s Span) (Handle, error)
	// Mappings appends those that b's bytes lie in, where its Handles are Virtual. An error is about the last.
	Mappings(into []Mapping, b *Buffer) ([]Mapping, error)
	// NewBounce returns memory on a device that can be exported.
	NewBounce(d rcache.Device, size int) (Bounce, error)
	// Owns reports whether this process has exported an allocation.
	Owns(id AllocationID) bool
	// OnFree has f called when an exported allocation or Mapping ends, until stop is called. For a
	// Mapping that is not Stale, the call only asks to let go of it if it is idle. f must not block.
	OnFree(f func(AllocationID) Claim) (stop func())
	// NewCopier makes a Copier between a device and a peer.
	NewCopier(d rcache.Device, peer Exporter) (Copier, error)
}

// AllocationID tells an exported allocation or Mapping from all others.
type AllocationID struct{ Process, Serial uint64 }

// Handle is a stretch of exported memory. Its layout, and that of an
// AllocationID, is part of the wire format.
type Handle struct {
	IPC         [64]byte
	Device      [16]byte // the same in every process
	Allocation  AllocationID
	Offset, Len int
	Addr        uint64 // of the stretch, in its owner's process
	Flags       HandleFlags
	// Files is how many the owner had passed to this peer when those of the stretch were among them.
	Files uint64
}

// HandleFlags say what kind of memory a Handle names.
type HandleFlags uint64

// The flags.
const (
	Virtual HandleFlags = 1 << iota // it is reached through Files, by Addr; there is no IPC, Allocation or Offset
	Bounced                         // it is a copy of the message
)

// A Mapping is one piece of virtual device memory, which a descriptor gives to another process.
type Mapping interface {
	Allocation
	ID() AllocationID
	// Export returns a File that the caller closes.
	Export() (*File, error)
}

// A File is a Mapping with its descriptor.
type File struct {
	FileInfo
	*os.File
}

// FileInfo says where a Mapping lies in its owner's process. Its layout is part of the wire format.
type FileInfo struct {
	ID                 AllocationID
	Range, Reservation rcache.Range
	Writable           uint64 // 1 if the peer may write it
}

// A Bounce is a buffer on a device.
type Bounce interface {
	DeviceMemory
	Free()
}

// A Claim is a peer's hold on memory that has ended. The zero value is none.
type Claim struct {
	Ended <-chan struct{}
	// Since is when the peer began to owe an answer, about this memory or other.
	Since time.Time
}

// Exporter is a peer as its Copier sees it. Any goroutine may call it.
type Exporter interface {
	// Freed reports whether the peer has said that an allocation has ended.
	Freed(id AllocationID) bool
	// Files returns those that the peer has passed and not taken back, by address, and their FilesVersion.
	Files() ([]*File, uint64)
	// FilesVersion rises with each change to them.
	FilesVersion() uint64
}

// Copier has one device copy between this process's memory and a peer's, and keeps
// that memory open. Its methods but Forget are called by one goroutine at a time.
type Copier interface {
	// Start begins c, and returns its Loan when it has ended or failed. The Transfer is an Alarm. slow
	// says why it will take longer than usual. If a Handle lies, an error matches ErrProtocol.
	Start(c *DeviceCopy) (t Transfer, slow, err error)
	// Forget drops memory that its owner is freeing. If that was open, it returns
	// a function that returns when it is closed, which can wait for this process's kernels.
	Forget(id AllocationID) (closeIt func())
	// Close waits for the copies that were started, and has all memory closed.
	Close()
}

// A DeviceCopy is Len bytes to be moved by a device.
type DeviceCopy struct {
	To, From Reach
	Len      int
	Loan     // of the DeviceCopy itself, and of its chunks
}

// A Reach is one end of a DeviceCopy.
type Reach struct {
	Cursor scatter.Cursor
	Places []scatter.Place // by the cursor's part. A peer's have not been checked
	Areas  []Area          // by a place's key
	Pieces int             // about how many the cursor will pass
}

// An Area is the memory that some places lie in. It has an Owner, a Chunk or a Handle, or else stands for no memory.
type Area struct {
	Owner     Allocation // of this process's device memory
	Chunk     *hostchunk.Chunk
	ChunkAddr uint64 // what a place would call the chunk's first byte
	Handle    *Handle
}

// A GPU is a device that the program has opened.
type GPU struct {
	Backend Backend
	Device  rcache.Device
	UUID    [16]byte
}

// openGPUs serves host buffers, which bring no driver with them. The transport opens no GPU
// by itself, since a context takes hundreds of MiB of its memory.
var openGPUs struct {
	sync.Mutex
	all []GPU
}

// AddGPU says that the program has opened g.
func AddGPU(g GPU) {
	openGPUs.Lock()
	defer openGPUs.Unlock()
	openGPUs.all = append(openGPUs.all, g)
}

// NearestGPU returns the open GPU with a UUID, or else the first, if there is any.
func NearestGPU(uuid [16]byte) (GPU, bool) {
	openGPUs.Lock()
	defer openGPUs.Unlock()
	if len(openGPUs.all) == 0 {
		return GPU{}, false
	}
	return openGPUs.all[max(slices.IndexFunc(openGPUs.all, func(g GPU) bool { return g.UUID == uuid }), 0)], true
}
