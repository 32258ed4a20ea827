package cudatest

import (
	"bytes"
	"time"

	"github.com/pinpool/pinpool/internal/cudrv"
)

// A stream runs its work only when someone waits for it.
type stream struct {
	work           []work // what has not run yet
	started, ended int
}

// work is a copy, or a delay.
type work struct {
	dst, src operand
	until    time.Time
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
		if left = time.Until(w.until); left > 0 {
			break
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
		f.events[e-1] = event{stream: s, count: s.started}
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

// operand has no block if the range is not within one.
func (f *fake) operand(p cudrv.Ptr, size int) operand {
	b := f.find(p)
	if b == nil || size <= 0 || p+cudrv.Ptr(size) > b.end() {
		return operand{}
	}
	return operand{b.bytes[p-b.Base:][:size], b}
}

func (f *fake) Copy(h cudrv.Stream, dst, src cudrv.Ptr, size int) error {
	return f.on(h, func(s *stream) error {
		w := work{dst: f.operand(dst, size), src: f.operand(src, size)}
		if w.dst.block == nil || w.src.block == nil {
			return cudrv.InvalidValue
		}
		s.add(w)
		return nil
	})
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
		w := work{dst: f.operand(p, len(host)), src: operand{bytes: host}}
		if err != nil || w.dst.block == nil {
			return cudrv.InvalidValue
		}
		if download {
			w.dst, w.src = w.src, w.dst
		}
		if s.add(w); !pinned {
			f.await(s, s.started)
		}
		return nil
	})
}

type fakeLibrary struct{ *fake }

func (l fakeLibrary) Alloc(kind cudrv.Kind, size int) (cudrv.Ptr, error) {
	if err := l.unrelaxedCall(); err != nil {
		return 0, err
	}
	return (&context{fake: l.fake}).alloc(kind, size)
}

func (l fakeLibrary) Free(_ cudrv.Kind, p cudrv.Ptr, _ int) error {
	if err := l.unrelaxedCall(); err != nil {
		return err
	}
	return (&context{fake: l.fake}).Free(p)
}

func (l fakeLibrary) Delay(h cudrv.Stream, d time.Duration) error {
	return l.on(h, func(s *stream) error {
		s.add(work{until: time.Now().Add(d)})
		return nil
	})
}

func (l fakeLibrary) Fill(h cudrv.Stream, p cudrv.Ptr, size int, value byte) error {
	return l.on(h, func(s *stream) error {
		dst := l.operand(p, size)
		if dst.block == nil {
			return cudrv.InvalidValue
		}
		s.add(work{dst: dst, src: operand{bytes: bytes.Repeat([]byte{value}, size)}})
		return nil
	})
}
