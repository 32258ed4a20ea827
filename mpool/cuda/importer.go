package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/link"
)

const defaultMaxImports = 1024

// ImportConfig bounds the mappings that an Importer keeps open. Those in use are never closed, so they can
// take it beyond its limits until they are released.
type ImportConfig struct {
	// MaxEntries limits the number of mappings. The default is 1024.
	MaxEntries int
	// MaxBytes limits their total size. The default is the GPU's memory.
	MaxBytes int64
}

// ImportStats describes an Importer.
type ImportStats struct {
	Entries int   // open mappings
	Bytes   int64 // their size
	Held    int   // those of them in use

	Hits      uint64
	Misses    uint64 // handles that had to be opened
	Evictions uint64 // mappings closed for lack of room
	Forgotten uint64 // mappings ended by Forget
}

// An Importer maps the device memory of other processes. Opening a handle takes about a hundred microseconds,
// so it keeps mappings open, by allocation and not by address, and closes the least recently used.
// It is safe for concurrent use. The driver closes a mapping only when this process's work on the GPU has ended,
// so a call that closes one waits for that.
type Importer struct {
	device *Device
	cfg    ImportConfig
	// closeAside moves evictions to goroutines of their own, for a caller that must not wait for the GPU.
	closeAside bool
	// hasEnded, if set, names allocations not to open, since nobody would say when to close them. It is called under mu.
	hasEnded func(AllocationID) bool

	mu       sync.Mutex // never held while a mapping is closed, which calls OnFree's functions
	cached   *simplelru.LRU[importKey, *mapping]
	unclosed map[*mapping]struct{} // those, and the ones that are held or being closed
	stats    ImportStats           // Entries and Bytes include mappings that are dropped but still held
	closed   bool
	closeErr error // the first failure to close a mapping
}

// The handles of other libraries have no id, and differ in ipc.
type importKey struct {
	id  AllocationID
	gpu UUID
	ipc IPCHandle
}

func (h *Handle) key() importKey { return importKey{h.Allocation, h.GPU, h.IPC} }

func (k *importKey) matches(h *link.Handle) bool {
	return k.id == AllocationID(h.Allocation) && k.gpu == h.Device && k.ipc == h.IPC
}

// A mapping is what a handle names in this process.
type mapping struct {
	key    importKey
	memory *allocation
	owner  *Importer // nil if the memory is this process's own

	closed chan struct{} // closed when it is, or when the last hold of an own one that has ended goes

	// Guarded by owner.mu, or else by exports.mu.
	holds   int
	reused  bool // held again without a lookup, so more recent than its place in the cache says
	dropped bool // out of the cache, and closed when no longer held
}

// NewImporter returns an Importer that maps memory into d's context.
// Memory on another GPU needs peer access between the two.
func NewImporter(d *Device, cfg ImportConfig) (*Importer, error) {
	if d == nil {
		return nil, errNilDevice
	}
	if cfg.MaxEntries < 0 || cfg.MaxBytes < 0 {
		return nil, fmt.Errorf("cuda: MaxEntries is %d and MaxBytes %d; use positive limits, or 0 for the default",
			cfg.MaxEntries, cfg.MaxBytes)
	}
	cached, err := simplelru.NewLRU[importKey, *mapping](math.MaxInt, nil) // it cannot know which are held
	if err != nil {
		return nil, err
	}
	cfg = ImportConfig{cmp.Or(cfg.MaxEntries, defaultMaxImports), cmp.Or(cfg.MaxBytes, d.total)}
	return &Importer{device: d, cfg: cfg, cached: cached, unclosed: map[*mapping]struct{}{}}, nil
}

// An Import is another process's memory, mapped at least until Release.
type Import struct {
	Memory
	held atomic.Pointer[mapping]
}

// Release says that no kernel, copy or request uses the memory any more. A second Release does nothing.
func (i *Import) Release() {
	if m := i.held.Swap(nil); m != nil {
		m.release()
	}
}

// Import maps the memory that h names. A handle that this process exported gives the original memory.
// The GPU need not be visible here, if this process's can reach it. Otherwise the error matches ErrHiddenDevice or ErrNoDevice.
func (im *Importer) Import(h Handle) (*Import, error) {
	m, err := im.hold(h.key(), link.Full)
	if err != nil {
		return nil, err
	}
	p, err := m.locate(h.Offset, h.Len)
	if err != nil {
		m.release()
		return nil, err
	}
	i := &Import{Memory: Memory{owner: m.memory, ptr: p, size: h.Len}}
	i.held.Store(m)
	return i, nil
}

// locate returns the address of a handle's bytes.
func (m *mapping) locate(offset, size int) (Ptr, error) {
	p := m.memory.base + Ptr(offset)
	if offset < 0 || !m.memory.holds(p, size) {
		return 0, fmt.Errorf("%w: %d bytes at offset %d of an allocation of %d", ErrBadHandle, size, offset, m.memory.size)
	}
	return p, nil
}

// hold returns a mapping, held. With the effort Quick it gives link.ErrSlow rather than open one.
func (im *Importer) hold(key importKey, effort link.Effort) (*mapping, error) {
	m, err := im.findOrOpen(key, effort)
	if errors.Is(err, cudrv.OutOfMemory) || errors.Is(err, cudrv.AlreadyMapped) {
		// The mapping of an allocation that its exporter has freed may be in the way.
		closeAll(im.drop(&im.stats.Evictions, func(m *mapping) bool { return m.holds == 0 }))
		return im.findOrOpen(key, effort)
	}
	return m, err
}

func (im *Importer) findOrOpen(key importKey, effort link.Effort) (*mapping, error) {
	im.mu.Lock()
	if im.closed {
		im.mu.Unlock()
		return nil, ErrClosed
	}
	if key.id.Process == thisProcess {
		im.mu.Unlock()
		return holdOwn(key)
	}
	defer im.evictAndUnlock()
	m, ok := im.cached.Get(key)
	switch {
	case ok:
		im.stats.Hits++
	case effort == link.Quick:
		return nil, link.ErrSlow
	default:
		im.stats.Misses++
		var err error
		if m, err = im.open(key); err != nil {
			return nil, err
		}
	}
	m.reused = false
	m.addHold()
	return m, nil
}

func (im *Importer) open(key importKey) (*mapping, error) {
	if im.hasEnded != nil && im.hasEnded(key.id) {
		return nil, ErrFreed
	}
	ctx := im.device.ctx
	p, err := ctx.OpenIPC(cudrv.IPCHandle(key.ipc))
	if err != nil {
		if _, unseen := ordinalOf(key.gpu); unseen != nil && key.gpu != (UUID{}) {
			return nil, fmt.Errorf("cuda: opening an IPC handle: %w; the likely cause: %w", err, unseen)
		}
		return nil, fmt.Errorf("cuda: opening an IPC handle: %w; the memory must still be allocated, "+
			"by another process on this machine, and containers may have to share their namespaces", err)
	}
	info, err := cudrv.System.Pointer(p)
	if err != nil {
		return nil, wrap("asking about imported memory", errors.Join(err, ctx.CloseIPC(p)))
	}
	m := &mapping{key: key, owner: im, closed: make(chan struct{})}
	size := info.Size - int(p-info.Base)
	m.memory = &allocation{device: im.device, base: Ptr(p), size: size, kind: Imported, bufferID: info.BufferID, origin: m}
	im.cached.Add(key, m)
	im.unclosed[m] = struct{}{}
	im.stats.Entries++
	im.stats.Bytes += int64(size)
	return m, nil
}

func (m *mapping) addHold() {
	if m.holds++; m.holds == 1 {
		m.owner.stats.Held++
	}
}

func (m *mapping) holdAgain() bool {
	im := m.owner
	if im == nil {
		_, err := holdOwn(m.key)
		return err == nil
	}
	im.mu.Lock()
	defer im.mu.Unlock()
	if !m.dropped {
		m.reused = true
		m.addHold()
	}
	return !m.dropped
}

func (m *mapping) release() {
	im := m.owner
	if im == nil {
		m.releaseOwn()
		return
	}
	im.mu.Lock()
	if m.holds--; m.holds == 0 {
		im.stats.Held--
	}
	if m.holds == 0 && m.dropped {
		im.unlockAndClose(im.remove(nil, m))
		return
	}
	im.evictAndUnlock()
}

// remove takes m out of the cache. If it is idle, it is appended to those that the caller must close.
func (im *Importer) remove(idle []*mapping, m *mapping) []*mapping {
	if !m.dropped {
		m.dropped = true
		im.cached.Remove(m.key)
	}
	if m.holds > 0 {
		return idle
	}
	im.stats.Entries--
	im.stats.Bytes -= int64(m.memory.size)
	return append(idle, m)
}

func (im *Importer) evictAndUnlock() {
	var idle []*mapping
	// Two rounds, since the first may only find out which mappings have been reused.
	for turns := 2 * im.cached.Len(); turns > 0 && im.overfull(); turns-- {
		key, m, _ := im.cached.GetOldest()
		if m.holds > 0 || m.reused {
			m.reused = false
			im.cached.Get(key)
			continue
		}
		im.stats.Evictions++
		idle = im.remove(idle, m)
	}
	im.unlockAndClose(idle)
}

// overfull reports whether im is beyond a limit and has something cached.
func (im *Importer) overfull() bool {
	return im.cached.Len() > 0 && (im.stats.Entries > im.cfg.MaxEntries || im.stats.Bytes > im.cfg.MaxBytes)
}

func (im *Importer) unlockAndClose(idle []*mapping) {
	im.mu.Unlock()
	if im.closeAside && len(idle) > 0 {
		go closeAll(idle)
	} else {
		closeAll(idle)
	}
}

func closeAll(idle []*mapping) {
	for _, m := range idle {
		m.close()
	}
}

func (m *mapping) close() {
	im := m.owner
	m.memory.end().await(forgetPatience)
	err := im.device.ctx.CloseIPC(cudrv.Ptr(m.memory.base))
	im.mu.Lock()
	defer im.mu.Unlock()
	im.closeErr = cmp.Or(im.closeErr, wrap("closing an imported mapping", err))
	delete(im.unclosed, m)
	close(m.closed)
}

// drop removes the mappings that match, and adds their number to a counter that im.mu guards.
// The caller must close those that it returns.
func (im *Importer) drop(counter *uint64, match func(*mapping) bool) (idle []*mapping) {
	im.mu.Lock()
	defer im.mu.Unlock()
	for _, m := range im.cached.Values() {
		if match(m) {
			*counter++
			idle = im.remove(idle, m)
		}
	}
	return idle
}

// Forget closes the mapping of an allocation that its exporter is freeing: at once, or at its last Release.
// The zero id stands for all handles of other libraries.
func (im *Importer) Forget(id AllocationID) { closeAll(im.dropAllocation(id)) }

func (im *Importer) dropAllocation(id AllocationID) (idle []*mapping) {
	return im.drop(&im.stats.Forgotten, func(m *mapping) bool { return m.key.id == id })
}

// forget is link.Copier.Forget.
func (im *Importer) forget(id AllocationID) (closeIt func()) {
	idle := im.dropAllocation(id)
	im.mu.Lock()
	defer im.mu.Unlock()
	var open []*mapping
	for m := range im.unclosed {
		if m.key.id == id {
			open = append(open, m)
		}
	}
	if len(open) == 0 {
		return nil
	}
	return func() {
		closeAll(idle)
		for _, m := range open {
			<-m.closed
		}
	}
}

// Stats returns the current figures, also after Close.
func (im *Importer) Stats() ImportStats {
	im.mu.Lock()
	defer im.mu.Unlock()
	return im.stats
}

// Close closes the idle mappings; those in use stay valid until their Release. It returns the first error that
// the driver has given for closing a mapping. A second Close returns nil.
func (im *Importer) Close() error {
	im.mu.Lock()
	again := im.closed
	im.closed = true
	im.mu.Unlock()
	if again {
		return nil
	}
	closeAll(im.drop(new(uint64), func(*mapping) bool { return true }))
	im.mu.Lock()
	defer im.mu.Unlock()
	return im.closeErr
}
