//go:build cgo

package ibv

/*
#cgo LDFLAGS: -ldl
#cgo noescape pv_register
#cgo nocallback pv_register
#include <stdlib.h>
#include "calls.h"
*/
import "C"

import (
	"errors"
	"os"
	"sync"
	"syscall"
	"unsafe"

	"github.com/pinpool/pinpool/access"
)

// Supported reports whether this build can load the library.
const Supported = true

var library struct {
	sync.Mutex
	loaded bool
}

// Load loads the library, which every other function needs. A failure is not
// remembered.
func Load() error {
	library.Lock()
	defer library.Unlock()
	if library.loaded {
		return nil
	}
	file := C.CString(Library)
	defer C.free(unsafe.Pointer(file))
	var why [512]C.char
	if !C.pv_load(file, &why[0], C.size_t(len(why))) {
		return errors.New(C.GoString(&why[0]))
	}
	library.loaded = true
	return nil
}

// check turns the result of a call into an error. Some providers negate errno.
func check(call string, result C.int) error {
	if result == 0 {
		return nil
	}
	return os.NewSyscallError(call, syscall.Errno(max(result, -result)))
}

// Open opens a device and makes a protection domain. The error is ENODEV if the
// library has no provider for it.
func Open(device string) (Domain, error) {
	name := C.CString(device)
	defer C.free(unsafe.Pointer(name))
	var pd *C.struct_pv_pd
	err := check("ibv_open_device", C.pv_open(name, &pd))
	return Domain{Pointer: unsafe.Pointer(pd)}, err
}

func (d Domain) pd() *C.struct_pv_pd { return (*C.struct_pv_pd)(d.Pointer) }

// Close undoes Open. It fails while anything made in the domain is left.
func (d Domain) Close() error { return check("ibv_dealloc_pd", C.pv_close(d.pd())) }

// Device is the name of the domain's device.
func (d Domain) Device() string { return C.GoString(C.pv_name(d.pd())) }

// Limits asks the device what it can do.
func (d Domain) Limits() (DeviceLimits, error) {
	var attr C.struct_pv_device_attr
	err := check("ibv_query_device", C.pv_query_device(d.pd(), &attr))
	if attr.max_srq == 0 {
		attr.max_srq_wr = 0
	}
	if attr.max_sge_rd == 0 { // some drivers do not say
		attr.max_sge_rd = 1
	}
	return DeviceLimits{
		MaxPieces:         int(min(attr.max_sge, attr.max_sge_rd, MaxPieces)),
		MaxCompletions:    int(attr.max_cqe),
		MaxSharedReceives: int(attr.max_srq_wr),
		Vectors:           max(int(d.pd().context.num_comp_vectors), 1),
		MaxRegionBytes:    uint64(attr.max_mr_size),
		MaxReads:          int(min(attr.max_qp_rd_atom, attr.max_qp_init_rd_atom)),
	}, err
}

// Port asks the device about one of its ports.
func (d Domain) Port(number int) (PortState, error) {
	var attr C.struct_pv_port_attr
	err := check("ibv_query_port", C.pv_query_port(d.pd(), C.uint8_t(number), &attr))
	return PortState{
		LID:        uint16(attr.lid),
		MTU:        256 << (attr.active_mtu - C.PV_MTU_256),
		MaxMessage: int(attr.max_msg_sz),
		NeedsGRH:   attr.flags&C.PV_QPF_GRH_REQUIRED != 0,
	}, err
}

// Register pins host memory, or that of a GPU whose driver is a peer of the kernel's RDMA core.
// Work requests name it by its own addresses.
func (d Domain) Register(addr, length uintptr, flags access.Flags) (MR, error) {
	var mr *C.struct_pv_mr
	result := C.pv_register(d.pd(), C.uintptr_t(addr), C.size_t(length), d.accessBits(flags), &mr)
	return newMR(mr), check("ibv_reg_mr", result)
}

// RegisterDMABuf registers part of a dma-buf, which work requests name by
// addresses from addr on.
func (d Domain) RegisterDMABuf(fd int, offset uint64, addr, length uintptr, flags access.Flags) (MR, error) {
	var mr *C.struct_pv_mr
	result := C.pv_register_dmabuf(d.pd(), C.int(fd), C.uint64_t(offset),
		C.uintptr_t(addr), C.size_t(length), d.accessBits(flags), &mr)
	return newMR(mr), check("ibv_reg_dmabuf_mr", result)
}

func newMR(mr *C.struct_pv_mr) MR {
	if mr == nil {
		return MR{}
	}
	return MR{unsafe.Pointer(mr), uint32(mr.lkey), uint32(mr.rkey)}
}

// Deregister ends the registration.
func (m MR) Deregister() error {
	return check("ibv_dereg_mr", C.pv_deregister((*C.struct_pv_mr)(m.Pointer)))
}

func (d Domain) accessBits(flags access.Flags) C.int {
	if d.Relaxed {
		return rightsBits(flags) | C.PV_ACCESS_RELAXED_ORDERING
	}
	return rightsBits(flags)
}

func rightsBits(flags access.Flags) (bits C.int) {
	if flags&access.LocalWrite != 0 {
		bits |= C.PV_ACCESS_LOCAL_WRITE
	}
	if flags&access.RemoteRead != 0 {
		bits |= C.PV_ACCESS_REMOTE_READ
	}
	if flags&access.RemoteWrite != 0 {
		bits |= C.PV_ACCESS_REMOTE_WRITE
	}
	if flags&access.RemoteAtomic != 0 {
		bits |= C.PV_ACCESS_REMOTE_ATOMIC
	}
	return bits
}
