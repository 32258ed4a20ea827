package rcache

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache/internal/interval"
	"github.com/pinpool/pinpool/rcache/internal/watch"
)

// The address space belongs to the process, so what is known of it serves every cache.
var (
	process registry
	watcher = watch.Watcher{Listener: &process}
)

// anyCache is a cache, whatever its key.
type anyCache interface {
	// end applies a change to the entries that overlap r. It calls no registrar.
	end(r Range, why change)
	// reap deregisters the entries that changes left idle.
	reap()
}

// A change is news about a range of addresses.
type change uint8

const (
	invalidated change = iota // all entries are stale
	discarded                 // the watched entries are stale
	unmapped                  // the same, and their holders may ask what is gone
	declared                  // the entries that need checks should give way to cheaper ones
)

// A registry lists the caches and the declarations. No other lock is taken under mu.
type registry struct {
	mu sync.RWMutex
	// caches is replaced, never changed. It also keeps a dropped cache reachable:
	// the runtime ends the process if it collects a Pinner that still pins.
	caches       []anyCache
	declarations interval.Tree[*declaration]
	stuck        []*object // pinned for good, since Deregister failed
}

func (p *registry) add(c anyCache) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.caches = append(slices.Clip(p.caches), c)
}

func (p *registry) remove(c anyCache) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.caches = slices.DeleteFunc(slices.Clone(p.caches), func(m anyCache) bool { return m == c })
}

func (p *registry) allCaches() []anyCache {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.caches
}

func (p *registry) keep(o *object) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stuck = append(p.stuck, o)
}

func (p *registry) announce(r Range, why change) {
	for _, c := range p.allCaches() {
		c.end(r, why)
	}
}

// Changed implements [watch.Listener].
func (p *registry) Changed(start, end uintptr, what watch.Change) {
	why := discarded
	if what == watch.Unmapped {
		why = unmapped
	}
	p.announce(between(start, end), why)
}

// Settle implements [watch.Listener].
func (p *registry) Settle() {
	for _, c := range p.allCaches() {
		defer c.reap() // so that a registrar that ends the goroutine holds up no other cache
	}
}

// Invalidate ends the entries that overlap r, in every cache. Idle ones are
// deregistered before it returns, unless another goroutine is at it already. Held
// ones become stale, and are deregistered at their last Release. Any range is
// allowed, and declarations stay in force.
func Invalidate(r Range) {
	r.Len = min(r.Len, ^uintptr(0)-r.Addr)
	process.announce(r, invalidated)
	process.Settle()
}

// A declaration is the anchor of declared memory.
type declaration struct {
	span     interval.Node[*declaration]
	pageSize uintptr     // the smallest of its mappings
	prot     access.Prot // what all its mappings allow
	ended    atomic.Bool
}

func (d *declaration) bytes() Range { return between(d.span.Start, d.span.End) }

// intact matters to a miss that found d just before it ended.
func (d *declaration) intact(Range) bool { return !d.ended.Load() }
func (d *declaration) mapped(Range) bool { return !d.ended.Load() }
func (d *declaration) release()          {}

// Declare promises that the host memory r stays mapped as it is, with the same
// pages and protection, until undeclare is called. Every cache can then cache
// it, whatever its kind, and hits make no system call.
//
// Call undeclare before unmapping. It does what [Invalidate] does, and a second
// call does nothing. Declarations may overlap. An empty or overflowing range
// gives [ErrInvalid], and one with a hole [access.ErrUnmapped].
func Declare(r Range) (undeclare func(), err error) {
	if err := r.validate(); err != nil {
		return nil, err
	}
	d := &declaration{pageSize: ^uintptr(0), prot: access.ProtRead | access.ProtWrite}
	d.span = interval.Node[*declaration]{Start: r.Addr, End: r.End(), Value: d}
	for m, err := range mappings(r) {
		if err != nil {
			return nil, fmt.Errorf("rcache: cannot declare %v: %w", r, err)
		}
		d.pageSize = min(d.pageSize, pageSizeOf(m))
		d.prot &= m.Prot
	}
	process.announce(r, declared)
	process.Settle() // first, since a goroutine that ends here would never undeclare
	process.mu.Lock()
	process.declarations.Insert(&d.span)
	process.mu.Unlock()

	var once sync.Once // OnceFunc would turn the end of a goroutine into a panic
	return func() { once.Do(d.end) }, nil
}

func (d *declaration) end() {
	process.mu.Lock()
	process.declarations.Delete(&d.span)
	process.mu.Unlock()
	d.ended.Store(true)
	Invalidate(d.bytes())
}

// declarationAt returns the declaration that reaches furthest from addr, or nil.
func (p *registry) declarationAt(addr uintptr) (best *declaration) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	for d := range p.declarations.Overlapping(addr, addr+1) {
		if best == nil || d.span.End > best.span.End {
			best = d
		}
	}
	return best
}
