// Package ibv binds the few calls of libibverbs that pinpool needs. It loads
// the library at run time. Errors of the library wrap a [syscall.Errno].
package ibv

import (
	"unsafe"

	"github.com/pinpool/pinpool/access"
)

// Library is the file that Load opens. Only tests change it.
var Library = "libibverbs.so.1"

// Domain is a struct ibv_pd, and through it an open device.
type Domain struct {
	Pointer unsafe.Pointer
	// Relaxed lets the device reorder its accesses to what is registered from now on, up to a completion.
	Relaxed bool
}

// MR is a struct ibv_mr and its keys.
type MR struct {
	Pointer    unsafe.Pointer
	LKey, RKey uint32
}

// DeviceLimits are what a device can do.
type DeviceLimits struct {
	MaxRegionBytes uint64
	// MaxReads is how many RDMA reads a queue pair can have under way, in
	// either direction.
	MaxReads int
	// MaxPieces is how many of its Local pieces a Work may use.
	MaxPieces int
	// MaxSharedReceives is 0 if there are no shared receive queues.
	MaxSharedReceives, MaxCompletions int
	// Vectors is the number of interrupts that completion queues can be spread over.
	Vectors int
}

// PortState describes a port.
type PortState struct {
	LID        uint16
	MTU        int // in bytes
	MaxMessage int
	NeedsGRH   bool // InfiniBand packets need a global header, as on a virtual function
}

// QueueConfig describes a QueuePair.
type QueueConfig struct {
	Port, PKeyIndex int
	Completions     *Completions
	Shared          *SharedReceives // or nil, for Receives of its own
	Sends, Receives int
	MaxPieces       int
	MaxInline       int // a wish; QueuePair.MaxInline has the outcome
	PeerMay         access.Flags
}

// Route says how a QueuePair reaches its peer.
type Route struct {
	Port, GIDIndex int
	// Global routes by GID, as RoCE and InfiniBand routers need.
	Global                     bool
	ServiceLevel, TrafficClass uint8
	MTU, MaxReads              int
	PSN                        uint32

	PeerGID          [16]byte
	PeerLID          uint16
	PeerQPN, PeerPSN uint32
}

// Local is registered memory of this process.
type Local struct {
	Addr     uintptr
	Len, Key uint32
}

// Remote is registered memory of the peer.
type Remote struct {
	Addr uint64
	Key  uint32
}

// Operation is an enum ibv_wr_opcode.
type Operation uint32

// The operations.
const (
	Write Operation = 0
	Send  Operation = 2
	Read  Operation = 4
)

// The most local pieces of a work request, and requests that are posted at once.
const (
	MaxPieces = 4
	MaxChain  = 32
)

// Work is a request for a send queue. It has the layout of struct pv_work.
type Work struct {
	ID     uint64
	Op     Operation
	Flags  SendFlags
	Remote Remote
	Count  int // of Local
	Local  [MaxPieces]Local
}

// SendFlags modify a work request.
type SendFlags uint32

// The flags have the values of enum ibv_send_flags.
const (
	Signalled SendFlags = 2
	Solicited SendFlags = 4
	Inline    SendFlags = 8
)

// Trigger is a kind of completion that can end a Sleep.
type Trigger uint8

// The triggers.
const (
	OnAny       Trigger = iota
	OnSolicited         // a failure, or a send that had the Solicited flag
)

// Status is the outcome of a work request.
type Status uint32

// The outcomes that callers tell apart have the values of enum ibv_wc_status.
const (
	Success       Status = 0
	LocalFault    Status = 2
	Flushed       Status = 5
	RemoteAccess  Status = 10
	RemoteFault   Status = 11
	RetryExceeded Status = 12
)

// Completion has the layout of struct ibv_wc.
type Completion struct {
	ID     uint64
	Status Status
	_      [2]uint32
	Len    uint32
	_      uint32
	QPN    uint32
	_      [4]uint32
}

// EventKind is an enum ibv_event_type.
type EventKind uint32

// The events that callers act on.
const (
	DeviceFatal EventKind = 8
	PortDown    EventKind = 10
	// Drained says that a flushed queue pair takes no more shared receives, and has completed those that it took.
	Drained EventKind = 16
)

// Event is something that has happened to a device, a port or a queue pair.
type Event struct {
	Kind    EventKind
	Subject uint32 // the number of the port or the queue pair
}
