package cudatest

import (
	"bytes"
	"encoding/binary"
	"os"
	"slices"
	"time"

	"github.com/pinpool/pinpool/internal/cudrv"
)

// A stream runs its work only when someone waits for it.
type stream struct {
	work           []work // what has not run yet
	started, ended int
	otherContext   bool
}

// work is a copy, a delay, a wait for an event, or the end of a kernel.
type work struct {
	dst, src operand
	until    time.Time
	follows  event

	table, wantTable []byte
}

type operand struct {
	bytes []byte
	block *block // nil for host memory
}

// An event stands for the first count pieces of a stream's work.
type event struct {
	stream *stream
	count  int
	asked  bool
}

// run does the first count pieces of work, unless a delay is in the way: then it returns the time left.
func (s *stream) run(count int) (left time.Duration) {
	done := 0
	for ; s.ended < count; s.ended, done = s.ended+1, done+1 {
		w := s.work[done]
		if left = time.Until(w.until); w.follows.stream != nil {
			left = w.follows.stream.run(w.follows.count)
		}
		if left > 0 {
			break
		}
		if !bytes.Equal(w.table, w.wantTable) {
			misuse("a table was changed under its kernel")
		}
		for _, b := range []*block{w.dst.block, w.src.block} {
			if b != nil && b.bytes == nil {
				misuse("the memory at %#x was unmapped under a copy", b.Base)
			}
		}
		copy(w.dst.bytes, w.src.bytes)
	}
	s.work = s.work[:copy(s.work, s.work[done:])]
	return max(left, 0)
}

// await lets go of the lock while it sleeps.
func (f *fake) await(s *stream, count int) {
	for left := s.run(count); left > 0; left = s.run(count) {
		f.mu.Unlock()
		time.Sleep(left)
		f.mu.Lock()
	}
}

// awaitAll is what the real driver does before it unmaps or unpins anything.
func (f *fake) awaitAll() {
	for _, s := range f.streams {
		f.await(s, s.started)
	}
}

func (f *fake) NewStream() (cudrv.Stream, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.streams = append(f.streams, new(stream))
	return cudrv.Stream(len(f.streams) - 1), nil
}

func (f *fake) NewEvent() (cudrv.Event, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.events = append(f.events, event{stream: f.streams[0]})
	return cudrv.Event(len(f.events)), nil
}

func (f *fake) NewWakingEvent() (cudrv.Event, error) { return f.NewEvent() }

// on calls do with the lock held.
func (f *fake) on(h cudrv.Stream, do func(*stream) error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if int(h) >= len(f.streams) {
		return cudrv.InvalidHandle
	}
	return do(f.streams[h])
}

func (f *fake) Synchronize(h cudrv.Stream) error {
	return f.onUncaptured(h, func(s *stream) error {
		f.await(s, s.started)
		return nil
	})
}

func (f *fake) Record(e cudrv.Event, h cudrv.Stream) error {
	return f.onUncaptured(h, func(s *stream) error {
		if s.otherContext {
			return cudrv.InvalidHandle
		}
		f.events[e-1] = event{stream: s, count: s.started}
		return nil
	})
}

func (f *fake) Idle(h cudrv.Stream) (idle bool, err error) {
	err = f.onUncaptured(h, func(s *stream) error {
		idle = s.run(s.started) == 0
		return nil
	})
	return idle, err
}

func (f *fake) Follow(h cudrv.Stream, e cudrv.Event) error {
	return f.on(h, func(s *stream) error {
		s.add(work{follows: f.events[e-1]})
		return nil
	})
}

// Query always says no at first, unless the work has run already.
func (f *fake) Query(h cudrv.Event) (bool, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	e := &f.events[h-1]
	if e.asked {
		e.stream.run(e.count)
	}
	e.asked = true
	return e.stream.ended >= e.count, nil
}

func (f *fake) Await(h cudrv.Event) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	e := f.events[h-1]
	f.await(e.stream, e.count)
	return nil
}

func (s *stream) add(w work) {
	s.work = append(s.work, w)
	s.started++
}

// operand is a range's bytes in its first block, and has no block if there is none. Only Virtual memory goes on in the next.
func (f *fake) operand(p cudrv.Ptr, size int) operand {
	b := f.find(p)
	if b == nil || size <= 0 || p+cudrv.Ptr(size) > b.end() && b.Kind != cudrv.Virtual {
		return operand{}
	}
	rest := b.bytes[p-b.Base:]
	return operand{rest[:min(size, len(rest))], b}
}

// A side of a copy is host memory, or else at an address.
type side struct {
	host []byte
	p    cudrv.Ptr
}

func (f *fake) from(s side, offset, size int) operand {
	if s.host != nil {
		return operand{bytes: s.host[offset:]}
	}
	return f.operand(s.p+cudrv.Ptr(offset), size-offset)
}

// addCopy adds the work of a copy, or reports that it is invalid.
func (f *fake) addCopy(s *stream, dst, src side, size int) bool {
	before := len(s.work)
	for offset := 0; offset < size; {
		w := work{dst: f.from(dst, offset, size), src: f.from(src, offset, size)}
		n := min(len(w.dst.bytes), len(w.src.bytes))
		if n == 0 || w.dst.block != nil && w.dst.block.readOnly || w.src.block != nil && w.src.block.unreadable {
			s.work = s.work[:before]
			return false
		}
		s.work, offset = append(s.work, w), offset+n
	}
	s.started += len(s.work) - before
	return size > 0
}

func (f *fake) Copy(h cudrv.Stream, dst, src cudrv.Ptr, size int) error {
	return f.on(h, func(s *stream) error {
		if !f.addCopy(s, side{p: dst}, side{p: src}, size) {
			return cudrv.InvalidValue
		}
		return nil
	})
}

func (c *context) LoadKernel() (cudrv.Kernel, error) {
	if os.Getenv("CUDA_DISABLE_PTX_JIT") == "1" {
		return 0, cudrv.CompilerDisabled
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.awaitAll()
	return cudrv.Kernel(c.ID()), nil
}

func (c *context) CopyPieces(k cudrv.Kernel, h cudrv.Stream, table cudrv.Ptr, rows int) error {
	return c.on(h, func(s *stream) error {
		text := c.operand(table, rows*cudrv.RowSize).bytes
		if k != cudrv.Kernel(c.ID()) || text == nil {
			misuse("the kernel %d was given a table of %d rows at %#x", k, rows, table)
		}
		for _, row := range slices.Backward(slices.Collect(slices.Chunk(text, cudrv.RowSize))) { // a GPU keeps no order
			word := binary.LittleEndian.Uint64
			dst, src, size := cudrv.Ptr(word(row)), cudrv.Ptr(word(row[8:])), int(word(row[16:]))
			if !c.kernelReaches(dst) || !c.kernelReaches(src) || !c.addCopy(s, side{p: dst}, side{p: src}, size) {
				misuse("a kernel faults on %d bytes from %#x to %#x", size, src, dst)
			}
		}
		s.add(work{table: text, wantTable: bytes.Clone(text)})
		return nil
	})
}

func (c *context) kernelReaches(p cudrv.Ptr) bool {
	b := c.find(p)
	return b != nil && (b.Kind == cudrv.NotDevice || b.Ordinal == c.ordinal && b.Context != otherContext)
}

func (f *fake) Upload(h cudrv.Stream, dst cudrv.Ptr, src []byte) error {
	return f.copyHost(h, dst, src, false)
}

func (f *fake) Download(h cudrv.Stream, dst []byte, src cudrv.Ptr) error {
	return f.copyHost(h, src, dst, true)
}

func (f *fake) copyHost(h cudrv.Stream, p cudrv.Ptr, host []byte, download bool) error {
	return f.on(h, func(s *stream) error {
		pinned, err := f.pinned(host, download)
		dst, src := side{p: p}, side{host: host}
		if download {
			dst, src = src, dst
		}
		if err != nil || !f.addCopy(s, dst, src, len(host)) {
			return cudrv.InvalidValue
		}
		if !pinned {
			f.await(s, s.started)
		}
		return nil
	})
}
