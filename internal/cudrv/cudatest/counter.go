package cudatest

import (
	"maps"
	"math"
	"sync"

	"github.com/pinpool/pinpool/internal/cudrv"
)

// A Counter is a driver that counts the calls to another, by the names of the methods.
type Counter struct {
	driver cudrv.Driver

	mu    sync.Mutex
	calls map[string]int
	fault map[string]fault
}

// A fault is the error that a method's next calls get.
type fault struct {
	err   error
	calls int
}

// Take returns the counts since the last Take.
func (c *Counter) Take() map[string]int {
	c.mu.Lock()
	defer c.mu.Unlock()
	calls := maps.Clone(c.calls)
	clear(c.calls)
	return calls
}

// Fail makes a method return err without reaching the driver, until restore is called.
func (c *Counter) Fail(method string, err error) (restore func()) {
	c.FailNext(method, math.MaxInt, err)
	return func() { c.FailNext(method, 0, nil) }
}

// FailNext is like Fail, for an error that passes after some calls.
func (c *Counter) FailNext(method string, calls int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.fault == nil {
		c.fault = make(map[string]fault)
	}
	c.fault[method] = fault{err, calls}
}

func (c *Counter) do(method string, call func() error) error {
	c.mu.Lock()
	if c.calls == nil {
		c.calls = make(map[string]int)
	}
	c.calls[method]++
	f := c.fault[method]
	if f.calls > 0 {
		c.fault[method] = fault{f.err, f.calls - 1}
	}
	c.mu.Unlock()
	if f.calls > 0 {
		return f.err
	}
	return call()
}

func get[T any](c *Counter, method string, call func() (T, error)) (value T, err error) {
	err = c.do(method, func() error {
		value, err = call()
		return err
	})
	return value, err
}

// Devices implements cudrv.Driver.
func (c *Counter) Devices() ([]cudrv.DeviceInfo, error) { return get(c, "Devices", c.driver.Devices) }

// Pointer implements cudrv.Driver.
func (c *Counter) Pointer(p cudrv.Ptr) (cudrv.PointerInfo, error) {
	return get(c, "Pointer", func() (cudrv.PointerInfo, error) { return c.driver.Pointer(p) })
}

// BufferIDs implements cudrv.Driver.
func (c *Counter) BufferIDs(at []cudrv.Ptr, ids []uint64) error {
	return c.do("BufferIDs", func() error { return c.driver.BufferIDs(at, ids) })
}

// Open implements cudrv.Driver.
func (c *Counter) Open(ordinal int) (cudrv.Context, error) {
	return get(c, "Open", func() (cudrv.Context, error) {
		ctx, err := c.driver.Open(ordinal)
		return &counted{c, ctx}, err
	})
}

type counted struct {
	*Counter
	ctx cudrv.Context
}

func (c *counted) ID() cudrv.ContextID { return c.ctx.ID() }

func (c *counted) MemInfo() (free, total int64, err error) {
	err = c.do("MemInfo", func() error {
		free, total, err = c.ctx.MemInfo()
		return err
	})
	return free, total, err
}

func (c *counted) Alloc(size int) (cudrv.Ptr, error) {
	return get(c.Counter, "Alloc", func() (cudrv.Ptr, error) { return c.ctx.Alloc(size) })
}

func (c *counted) Free(p cudrv.Ptr) error {
	return c.do("Free", func() error { return c.ctx.Free(p) })
}

// Pin counts as PinReadOnly where it is.
func (c *counted) Pin(addr uintptr, size int, readOnly bool) error {
	method := "Pin"
	if readOnly {
		method = "PinReadOnly"
	}
	return c.do(method, func() error { return c.ctx.Pin(addr, size, readOnly) })
}

func (c *counted) Unpin(addr uintptr) error {
	return c.do("Unpin", func() error { return c.ctx.Unpin(addr) })
}

func (c *counted) ExportIPC(base cudrv.Ptr) (cudrv.IPCHandle, error) {
	return get(c.Counter, "ExportIPC", func() (cudrv.IPCHandle, error) { return c.ctx.ExportIPC(base) })
}

func (c *counted) OpenIPC(h cudrv.IPCHandle) (cudrv.Ptr, error) {
	return get(c.Counter, "OpenIPC", func() (cudrv.Ptr, error) { return c.ctx.OpenIPC(h) })
}

func (c *counted) CloseIPC(p cudrv.Ptr) error {
	return c.do("CloseIPC", func() error { return c.ctx.CloseIPC(p) })
}

func (c *counted) SyncCopies(p cudrv.Ptr) error {
	_, err := get(c.Counter, "SyncCopies", func() (struct{}, error) { return struct{}{}, c.ctx.SyncCopies(p) })
	return err
}

func (c *counted) ExportDMABuf(p cudrv.Ptr, size int) (int, error) {
	return get(c.Counter, "ExportDMABuf", func() (int, error) { return c.ctx.ExportDMABuf(p, size) })
}

func (c *counted) NewStream() (cudrv.Stream, error) {
	return get(c.Counter, "NewStream", c.ctx.NewStream)
}

func (c *counted) Synchronize(s cudrv.Stream) error {
	return c.do("Synchronize", func() error { return c.ctx.Synchronize(s) })
}

func (c *counted) NewEvent() (cudrv.Event, error) {
	return get(c.Counter, "NewEvent", c.ctx.NewEvent)
}

func (c *counted) NewWakingEvent() (cudrv.Event, error) {
	return get(c.Counter, "NewWakingEvent", c.ctx.NewWakingEvent)
}

func (c *counted) Record(e cudrv.Event, s cudrv.Stream) error {
	return c.do("Record", func() error { return c.ctx.Record(e, s) })
}

func (c *counted) Query(e cudrv.Event) (bool, error) {
	return get(c.Counter, "Query", func() (bool, error) { return c.ctx.Query(e) })
}

func (c *counted) Await(e cudrv.Event) error {
	return c.do("Await", func() error { return c.ctx.Await(e) })
}

func (c *counted) Copy(s cudrv.Stream, dst, src cudrv.Ptr, size int) error {
	return c.do("Copy", func() error { return c.ctx.Copy(s, dst, src, size) })
}

func (c *counted) Upload(s cudrv.Stream, dst cudrv.Ptr, src []byte) error {
	return c.do("Upload", func() error { return c.ctx.Upload(s, dst, src) })
}

func (c *counted) Download(s cudrv.Stream, dst []byte, src cudrv.Ptr) error {
	return c.do("Download", func() error { return c.ctx.Download(s, dst, src) })
}

func (c *counted) Locate(addr uintptr) (cudrv.Ptr, error) {
	return get(c.Counter, "Locate", func() (cudrv.Ptr, error) { return c.ctx.Locate(addr) })
}

func (c *counted) Reserve(size int) (cudrv.Ptr, error) {
	return get(c.Counter, "Reserve", func() (cudrv.Ptr, error) { return c.ctx.Reserve(size) })
}

func (c *counted) Unreserve(p cudrv.Ptr, size int) error {
	return c.do("Unreserve", func() error { return c.ctx.Unreserve(p, size) })
}

func (c *counted) MapNew(p cudrv.Ptr, size int) error {
	return c.do("MapNew", func() error { return c.ctx.MapNew(p, size) })
}

func (c *counted) ExportFile(p cudrv.Ptr) (int, error) {
	return get(c.Counter, "ExportFile", func() (int, error) { return c.ctx.ExportFile(p) })
}

func (c *counted) Access(p cudrv.Ptr) (cudrv.Access, error) {
	return get(c.Counter, "Access", func() (cudrv.Access, error) { return c.ctx.Access(p) })
}

func (c *counted) Unmap(p cudrv.Ptr, size int) error {
	return c.do("Unmap", func() error { return c.ctx.Unmap(p, size) })
}

func (c *counted) Idle(s cudrv.Stream) (bool, error) {
	return get(c.Counter, "Idle", func() (bool, error) { return c.ctx.Idle(s) })
}

func (c *counted) Follow(s cudrv.Stream, e cudrv.Event) error {
	return c.do("Follow", func() error { return c.ctx.Follow(s, e) })
}

func (c *counted) CopyPieces(k cudrv.Kernel, s cudrv.Stream, table cudrv.Ptr, rows int) error {
	return c.do("CopyPieces", func() error { return c.ctx.CopyPieces(k, s, table, rows) })
}

// MapFile counts as MapFileWritable where it is.
func (c *counted) MapFile(p cudrv.Ptr, size int, fd uintptr, writable bool) error {
	method := "MapFile"
	if writable {
		method = "MapFileWritable"
	}
	return c.do(method, func() error { return c.ctx.MapFile(p, size, fd, writable) })
}

func (c *counted) LoadKernel() (cudrv.Kernel, error) {
	return get(c.Counter, "LoadKernel", c.ctx.LoadKernel)
}
