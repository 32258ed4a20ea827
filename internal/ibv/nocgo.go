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

type Queue struct{}

func Load() error                 { return errNoCgo }
func Open(string) (Domain, error) { return Domain{}, errNoCgo }

func (Domain) Close() error                                      { return errNoCgo }
func (Domain) Device() string                                    { return "" }
func (Domain) Limits() (DeviceLimits, error)                     { return DeviceLimits{}, errNoCgo }
func (Domain) Port(int) (PortState, error)                       { return PortState{}, errNoCgo }
func (Domain) NewQueue(QueueConfig) (*Queue, error)              { return nil, errNoCgo }
func (Domain) Register(_, _ uintptr, _ access.Flags) (MR, error) { return MR{}, errNoCgo }

func (Domain) RegisterDMABuf(_ int, _ uint64, _, _ uintptr, _ access.Flags) (MR, error) {
	return MR{}, errNoCgo
}

func (MR) Deregister() error { return errNoCgo }

func (*Queue) Number() uint32                               { return 0 }
func (*Queue) MaxInline() int                               { return 0 }
func (*Queue) Connect(Route) error                          { return errNoCgo }
func (*Queue) Send(uint64, Local, SendFlags) error          { return errNoCgo }
func (*Queue) Read(uint64, Local, Remote, SendFlags) error  { return errNoCgo }
func (*Queue) Write(uint64, Local, Remote, SendFlags) error { return errNoCgo }
func (*Queue) Receive(uint64, Local, []uint16) error        { return errNoCgo }
func (*Queue) Poll([]Completion) ([]Completion, error)      { return nil, errNoCgo }
func (*Queue) Arm(Trigger) error                            { return errNoCgo }
func (*Queue) Sleep() error                                 { return errNoCgo }
func (*Queue) Interrupt()                                   {}
func (*Queue) Halt() error                                  { return errNoCgo }
func (*Queue) Close() error                                 { return errNoCgo }

// CloseOnFork has nothing to do in a program without the C library.
func CloseOnFork(uintptr) (undo func()) { return func() {} }
