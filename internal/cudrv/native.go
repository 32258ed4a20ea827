package cudrv

// #cgo LDFLAGS: -ldl
// #include "calls.h"
import "C"

import (
	_ "embed"
	"fmt"
	"sync"
	"unsafe"
)

// Native returns the machine's own driver, which is loaded at its first use.
func Native() Driver { return native{} }

type native struct{}

var library struct {
	sync.Mutex
	devices []DeviceInfo // not nil once the driver has started
}

func check(status C.CUresult) error {
	if status == 0 {
		return nil
	}
	return Code(status)
}

func (native) Devices() ([]DeviceInfo, error) {
	library.Lock()
	defer library.Unlock()
	if library.devices != nil {
		return library.devices, nil
	}
	var buffer [512]C.char
	if C.pp_load(&buffer[0], C.size_t(len(buffer))) != nil {
		return nil, fmt.Errorf("%w: %s; install driver 515 or later, or start the container with GPU access",
			ErrNoLibrary, C.GoString(&buffer[0]))
	}
	var count C.int
	if err := check(C.pp_init(&count)); err != nil {
		C.pp_unload() // libcuda would give the same answer for as long as it stays loaded
		return nil, err
	}
	devices := make([]DeviceInfo, count)
	for i := range devices {
		var d C.pp_device
		if err := check(C.pp_describe(C.int(i), &d)); err != nil {
			return nil, err
		}
		devices[i] = DeviceInfo{
			Name:  C.GoString(&d.name[0]),
			UUID:  *(*[16]byte)(unsafe.Pointer(&d.uuid)),
			BusID: C.GoString(&d.bus[0]),

			PinsReadOnly: d.pins_read_only != 0,
		}
	}
	library.devices = devices
	return devices, nil
}

func (native) Open(ordinal int) (Context, error) {
	var c C.uintptr_t
	if err := check(C.pp_retain(C.int(ordinal), &c)); err != nil {
		return nil, err
	}
	return &context{c}, nil
}

func (native) Pointer(p Ptr) (PointerInfo, error) {
	r := C.pp_query_pointer(C.CUdeviceptr(p))
	info := PointerInfo{Ordinal: int(r.ordinal), BufferID: uint64(r.id), Base: Ptr(r.base), Size: int(r.size), Context: ContextID(r.context)}
	switch {
	case r.status != 0:
		return PointerInfo{}, Code(r.status)
	case r.managed != 0:
		info.Kind = Managed
	case r._type != C.PP_CU_MEMORYTYPE_DEVICE:
		return PointerInfo{}, nil
	case r.pool != 0:
		info.Kind = StreamOrdered
	case r.ipc != 0:
		info.Kind = Plain
	default:
		info.Kind, info.ReservedBase, info.ReservedSize = Virtual, info.Base, info.Size
		// A variable of a module and the memory of a graph come here too. Their range is a part of a mapping.
		if r.mapping_size != 0 && r.mapping_size < r.size {
			info.Base, info.Size = Ptr(r.mapping_base), int(r.mapping_size)
		}
		info.HasFile = r.handle_types&C.PP_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR != 0
	}
	return info, nil
}

func (native) BufferIDs(at []Ptr, ids []uint64) error {
	return check(C.pp_buffer_ids((*C.uintptr_t)(unsafe.Pointer(&at[0])), (*C.uint64_t)(&ids[:len(at)][0]), C.size_t(len(at))))
}

type context struct{ c C.uintptr_t }

func (c *context) ID() ContextID { return ContextID(c.c) }

func (c *context) MemInfo() (free, total int64, err error) {
	var f, t C.size_t
	err = check(C.pp_mem_info(c.c, &f, &t))
	return int64(f), int64(t), err
}

func (c *context) Alloc(size int) (Ptr, error) {
	var p C.CUdeviceptr
	err := check(C.pp_alloc(c.c, &p, C.size_t(size)))
	return Ptr(p), err
}

func (c *context) Free(p Ptr) error { return check(C.pp_free(c.c, C.CUdeviceptr(p))) }

func (c *context) Pin(addr uintptr, size int, readOnly bool) error {
	flags := C.unsigned(C.PP_CU_MEMHOSTREGISTER_PORTABLE | C.PP_CU_MEMHOSTREGISTER_DEVICEMAP)
	if readOnly {
		flags |= C.PP_CU_MEMHOSTREGISTER_READ_ONLY
	}
	return check(C.pp_pin(c.c, C.uintptr_t(addr), C.size_t(size), flags))
}

func (c *context) Unpin(addr uintptr) error { return check(C.pp_unpin(c.c, C.uintptr_t(addr))) }

func (c *context) Locate(addr uintptr) (Ptr, error) {
	r := C.pp_locate(c.c, C.uintptr_t(addr))
	return Ptr(r.p), check(r.status)
}

func (c *context) Reserve(size int) (Ptr, error) {
	var p C.CUdeviceptr
	err := check(C.pp_reserve(c.c, &p, C.size_t(size)))
	return Ptr(p), err
}

func (c *context) Unreserve(p Ptr, size int) error {
	return check(C.pp_unreserve(c.c, C.CUdeviceptr(p), C.size_t(size)))
}

func (c *context) MapNew(p Ptr, size int) error {
	return check(C.pp_map_new(c.c, C.CUdeviceptr(p), C.size_t(size)))
}

func (c *context) ExportFile(p Ptr) (int, error) {
	fd := C.int(-1)
	err := check(C.pp_export_file(c.c, &fd, C.CUdeviceptr(p)))
	return int(fd), err
}

func (c *context) MapFile(p Ptr, size int, fd uintptr, writable bool) error {
	flags := C.unsigned(C.PP_CU_MEM_ACCESS_FLAGS_PROT_READ)
	if writable {
		flags = C.PP_CU_MEM_ACCESS_FLAGS_PROT_READWRITE
	}
	return check(C.pp_map_file(c.c, C.CUdeviceptr(p), C.size_t(size), C.uintptr_t(fd), flags))
}

func (c *context) Access(p Ptr) (Access, error) {
	var flags C.ulonglong
	err := check(C.pp_access(c.c, &flags, C.CUdeviceptr(p)))
	return Access(flags), err
}

func (c *context) Unmap(p Ptr, size int) error {
	return check(C.pp_unmap(c.c, C.CUdeviceptr(p), C.size_t(size)))
}

func (c *context) ExportIPC(base Ptr) (IPCHandle, error) {
	var h IPCHandle
	err := check(C.pp_export(c.c, (*C.CUipcMemHandle)(unsafe.Pointer(&h)), C.CUdeviceptr(base)))
	return h, err
}

func (c *context) OpenIPC(h IPCHandle) (Ptr, error) {
	var p C.CUdeviceptr
	err := check(C.pp_open(c.c, &p, (*C.CUipcMemHandle)(unsafe.Pointer(&h))))
	return Ptr(p), err
}

func (c *context) CloseIPC(p Ptr) error { return check(C.pp_close(c.c, C.CUdeviceptr(p))) }

func (c *context) SyncCopies(p Ptr) error { return check(C.pp_sync_copies(c.c, C.CUdeviceptr(p))) }

func (c *context) ExportDMABuf(p Ptr, size int) (int, error) {
	fd := C.int(-1)
	err := check(C.pp_dma_buf(c.c, &fd, C.CUdeviceptr(p), C.size_t(size)))
	return int(fd), err
}

func (c *context) NewStream() (Stream, error) {
	var s C.uintptr_t
	err := check(C.pp_new_stream(c.c, &s))
	return Stream(s), err
}

func (c *context) Synchronize(s Stream) error { return check(C.pp_synchronize(c.c, C.uintptr_t(s))) }

func (c *context) Idle(s Stream) (bool, error) { return hasEnded(C.pp_idle(c.c, C.uintptr_t(s))) }

func (c *context) Follow(s Stream, e Event) error {
	return check(C.pp_follow(c.c, C.uintptr_t(s), C.uintptr_t(e)))
}

func (c *context) NewEvent() (Event, error) { return c.newEvent(0) }

func (c *context) NewWakingEvent() (Event, error) { return c.newEvent(C.PP_CU_EVENT_BLOCKING_SYNC) }

func (c *context) newEvent(flags C.unsigned) (Event, error) {
	var e C.uintptr_t
	err := check(C.pp_new_event(c.c, &e, flags))
	return Event(e), err
}

func (c *context) Record(e Event, s Stream) error {
	return check(C.pp_record(c.c, C.uintptr_t(e), C.uintptr_t(s)))
}

func (c *context) Query(e Event) (bool, error) { return hasEnded(C.pp_query(c.c, C.uintptr_t(e))) }

func hasEnded(status C.CUresult) (bool, error) {
	if status == C.PP_CUDA_ERROR_NOT_READY {
		return false, nil
	}
	return status == 0, check(status)
}

func (c *context) Await(e Event) error { return check(C.pp_await(c.c, C.uintptr_t(e))) }

func (c *context) Copy(s Stream, dst, src Ptr, size int) error {
	return check(C.pp_copy(c.c, C.uintptr_t(s), C.CUdeviceptr(dst), C.CUdeviceptr(src), C.size_t(size)))
}

func (c *context) Upload(s Stream, dst Ptr, src []byte) error {
	return check(C.pp_upload(c.c, C.uintptr_t(s), C.CUdeviceptr(dst), unsafe.Pointer(&src[0]), C.size_t(len(src))))
}

func (c *context) Download(s Stream, dst []byte, src Ptr) error {
	return check(C.pp_download(c.c, C.uintptr_t(s), unsafe.Pointer(&dst[0]), C.CUdeviceptr(src), C.size_t(len(dst))))
}

//go:embed pieces.ptx
var kernelText string

func (c *context) LoadKernel() (Kernel, error) {
	var k C.uintptr_t
	text := []byte(kernelText + "\x00")
	err := check(C.pp_load_kernel(c.c, &k, unsafe.Pointer(&text[0])))
	return Kernel(k), err
}

func (c *context) CopyPieces(k Kernel, s Stream, table Ptr, rows int) error {
	return check(C.pp_copy_pieces(c.c, C.uintptr_t(k), C.uintptr_t(s), C.CUdeviceptr(table), C.unsigned(rows)))
}
