package rcache

import (
	"errors"
	"math"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/mapfile"
)

// maxAttempts ends the retries of a request while other goroutines keep
// refilling the cache. Each attempt evicts twice as much as the one before.
const maxAttempts = 64

// register gets e its key. With retry it evicts idle entries for as long as the
// registrar is short of resources.
func (c *Cache[K]) register(e *entry[K], retry bool) (err error) {
	for attempt, bytes := 1, e.size(); ; attempt, bytes = attempt+1, 2*min(bytes, math.MaxInt64/2) {
		freed := c.deregistrations.Load()
		if e.key, err = c.registrar.Register(e.region(), e.flags()); err == nil || !isExhausted(err) {
			return err
		}
		full := &LimitError{Limit: LimitRegistrar, Request: e.size(), Err: err}
		if memlock := MemlockBudget(); memlock > 0 && errors.Is(err, unix.ENOMEM) && e.memory != MemoryDevice {
			full.Limit, full.Max = LimitMemlock, memlock
		}
		if !retry || full.tooLarge() || attempt == maxAttempts || !c.free(bytes, freed) {
			c.mu.Lock()
			defer c.mu.Unlock()
			full.Bytes = c.stats.Bytes - e.size()
			return full
		}
	}
}

// free evicts about the given bytes, and reports whether anything was or has
// been deregistered since the count was freed.
func (c *Cache[K]) free(bytes int64, freed uint64) bool {
	c.mu.Lock()
	defer c.unlock()
	evicted := c.evict(c.idle(anyEntry, bytes))
	for c.leaving > 0 && c.deregistrations.Load() == freed {
		c.wait()
	}
	return evicted || c.deregistrations.Load() != freed
}

// explain adds the mapping to an error from the registrar, where one accounts for it.
func (c *Cache[K]) explain(e *entry[K], req request, err error) error {
	if isExhausted(err) {
		return err
	}
	if errno, _ := errors.AsType[unix.Errno](err); e.memory == MemoryDevice || !blamesMapping(errno) {
		return req.failed(err, nil)
	}
	for m, queryErr := range mappings(req.Range) {
		if queryErr != nil {
			return req.failed(errors.Join(err, queryErr), nil)
		}
		if refusal := m.Explain(req.flags); refusal != nil {
			c.mu.Lock()
			defer c.mu.Unlock()
			failure := req.failed(err, refusal)
			c.refusals.remember(e.anchor, e.bytes(), failure)
			return failure
		}
	}
	return req.failed(err, nil)
}

func blamesMapping(errno unix.Errno) bool {
	return errno == unix.EFAULT || errno == unix.EACCES || errno == unix.EPERM || errno == unix.EOPNOTSUPP
}

// failed returns the error for req. The refusal is from package access, or nil.
func (req request) failed(err, refusal error) *RegisterError {
	r, _ := errors.AsType[*access.RefusalError](refusal)
	return &RegisterError{Region: req.Region, Flags: req.flags, Err: err, Refusal: r}
}

// refusals remembers the last few read-only file mappings that the registrar
// answered with EFAULT, since it would again. Cache.mu guards it.
type refusals struct {
	recent [16]refusal
	next   int
}

type refusal struct {
	key     refusalKey
	err     error
	because *access.RefusalError
}

// A refusalKey is a mapping of a file, and rights. It does not hold the file: a
// new one with the same inode number has another stamp.
type refusalKey struct {
	view  fileAnchor
	file  mapfile.ID
	flags access.Flags
}

// refusalKeyOf reports false for a range that may be refused for reasons of its own.
func refusalKeyOf(a anchor, r Range, flags access.Flags) (refusalKey, bool) {
	v, ok := a.(fileAnchor)
	if !ok || v.prot&unix.PROT_WRITE != 0 || int64(uint64((r.End()-1)&^(pageSize-1))-v.origin) >= v.stamp.Size {
		return refusalKey{}, false
	}
	s := refusalKey{v, v.file.ID, flags}
	s.view.file = nil
	return s, true
}

func (rs *refusals) remember(a anchor, r Range, failure *RegisterError) {
	if s, ok := refusalKeyOf(a, r, failure.Flags); ok && errors.Is(failure.Err, unix.EFAULT) {
		rs.recent[rs.next] = refusal{s, failure.Err, failure.Refusal}
		rs.next = (rs.next + 1) % len(rs.recent)
	}
}

func (rs *refusals) recall(a anchor, req request) error {
	if s, ok := refusalKeyOf(a, req.Range, req.flags); ok {
		for _, r := range rs.recent {
			if r.key == s {
				return req.failed(r.err, r.because)
			}
		}
	}
	return nil
}

// forget drops the refusals of the mappings that overlap r.
func (rs *refusals) forget(r Range) {
	for i, old := range rs.recent {
		if old.because != nil && old.because.Mapping.Start < r.End() && r.Addr < old.because.Mapping.End {
			rs.recent[i] = refusal{}
		}
	}
}
