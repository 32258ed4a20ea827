//go:build !cgo

package ibv

import (
	"errors"

	"github.com/pinpool/pinpool/access"
)

// Without cgo Load fails, so no Domain comes to be and the rest is never called.

//revive:disable:exported The cgo files document these.

const Supported = false

var errNoCgo = errors.ErrUnsupported

type (
	Monitor        struct{}
	Completions    struct{}
	SharedReceives struct{}
	QueuePair      struct{}
)

func Load() error                 { return errNoCgo }
func Open(string) (Domain, error) { return Domain{}, errNoCgo }

func (Domain) Close() error                                      { return errNoCgo }
func (Domain) Device() string                                    { return "" }
func (Domain) Limits() (DeviceLimits, error)                     { return DeviceLimits{}, errNoCgo }
func (Domain) Port(int) (PortState, error)                       { return PortState{}, errNoCgo }
func (Domain) Register(_, _ uintptr, _ access.Flags) (MR, error) { return MR{}, errNoCgo }

func (Domain) RegisterDMABuf(_ int, _ uint64, _, _ uintptr, _ access.Flags) (MR, error) {
	return MR{}, errNoCgo
}

func (MR) Deregister() error { return errNoCgo }

func (Domain) Monitor() (*Monitor, error) { return nil, errNoCgo }
func NewMonitor(string) (*Monitor, error) { return nil, errNoCgo }
func (*Monitor) Next() (Event, error)     { return Event{}, errNoCgo }
func (*Monitor) Close() error             { return errNoCgo }

func (Domain) NewCompletions(_, _ int) (*Completions, error) { return nil, errNoCgo }
func (*Completions) Poll([]Completion) ([]Completion, error) { return nil, errNoCgo }
func (*Completions) Arm(Trigger) error                       { return errNoCgo }
func (*Completions) Sleep() error                            { return errNoCgo }
func (*Completions) Close() error                            { return errNoCgo }

func (Domain) NewSharedReceives(int) (*SharedReceives, error) { return nil, errNoCgo }
func (*SharedReceives) Receive(uint64, Local, []uint16) error { return errNoCgo }
func (*SharedReceives) Close() error                          { return errNoCgo }

func (Domain) NewQueuePair(QueueConfig) (*QueuePair, error) { return nil, errNoCgo }
func (*QueuePair) Number() uint32                           { return 0 }
func (*QueuePair) MaxInline() int                           { return 0 }
func (*QueuePair) Connect(Route) error                      { return errNoCgo }
func (*QueuePair) Post([]Work) error                        { return errNoCgo }
func (*QueuePair) Receive(uint64, Local, []uint16) error    { return errNoCgo }
func (*QueuePair) Flush() error                             { return errNoCgo }
func (*QueuePair) Close() error                             { return errNoCgo }

// CloseOnFork has nothing to do in a program without the C library.
func CloseOnFork(uintptr) (undo func()) { return func() {} }
