// Package ibv binds the few calls of libibverbs that pinpool needs. It loads
// the library at run time. Errors of the library wrap a [syscall.Errno].
package ibv

import "unsafe"

// Library is the file that Load opens. Only tests change it.
var Library = "libibverbs.so.1"

// Domain is a struct ibv_pd, and through it an open device.
type Domain struct{ Pointer unsafe.Pointer }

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
}

// PortState describes a port.
type PortState struct {
	LID        uint16
	MTU        int // in bytes
	MaxMessage int
}

// QueueConfig sizes a Queue.
type QueueConfig struct {
	Port            int
	Sends, Receives int
	MaxInline       int // a wish; Queue.MaxInline has the outcome
	PeerWrites      bool
}

// Route says how a Queue reaches its peer.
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

// SendFlags modify a work request.
type SendFlags uint32

// The flags have the values of enum ibv_send_flags.
const (
	Fence     SendFlags = 1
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
	Flushed       Status = 5
	RemoteAccess  Status = 10
	RetryExceeded Status = 12
)

// Completion has the layout of struct ibv_wc.
type Completion struct {
	ID     uint64
	Status Status
	_      [2]uint32
	Len    uint32
	_      [6]uint32
}
