package cuda

import (
	"cmp"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/spare"
)

// stageSize is how much one copy between device and pinned memory moves.
const stageSize = 512 << 10

// staging implements link.Staging.
//
// A message goes through two stages of pinned memory in turn: the engine works on the front one while the GPU
// copies the back one. They and the stream are borrowed for one message, so that idle requests hold none.
type staging struct {
	memory Memory

	waiting bool // for the work that memory is ordered after
	poller

	stream      cudrv.Stream
	bounce      HostBuffer
	front, back stage
	copying     bool // the stream may be using back
	unwritten   bool // front holds bytes that have yet to go to the device
}

// A stage holds the message's bytes from offset on.
type stage struct {
	offset int
	bytes  []byte
}

func (s *stage) end() int { return s.offset + len(s.bytes) }

func (s *stage) has(offset int) bool { return s.offset <= offset && offset < s.end() }

var stagings spare.Pool[staging]

// Stage implements link.Backend. The engine calls it once for every request, so this is where memory of another
// library is checked against the driver.
func (backend) Stage(span link.Span) (link.Staging, error) {
	m := memoryOf(&span)
	if err := m.verify(); err != nil {
		return nil, err
	}
	event := cudrv.Event(m.after.event)
	if m.after.onStream {
		var err error
		if event, err = m.owner.device.takeEvent(); err != nil {
			return nil, err
		}
	}
	s := stagings.Take()
	s.memory, s.event = m, event
	return s, nil
}

func (s *staging) device() *Device { return s.memory.owner.device }

func (s *staging) Begin() error {
	if s.waiting = s.event != 0; !s.waiting {
		return nil
	}
	s.restart()
	if !s.memory.after.onStream {
		return nil
	}
	return wrap("recording an event on the caller's stream", s.device().ctx.Record(s.event, cudrv.Stream(s.memory.after.stream)))
}

func (s *staging) Ready() (done bool, err error) {
	if !s.waiting || !s.due() {
		return !s.waiting, nil
	}
	if s.memory.after.onStream {
		done, err = s.device().hasEnded(s.event)
	} else {
		done, err = s.device().ctx.Query(s.event) // the caller's event may be bad for good
	}
	s.waiting = !done || err != nil
	return !s.waiting, wrap("waiting for the caller's stream or event", err)
}

// borrow gets the stream and the stages, if this message has none yet.
func (s *staging) borrow() error {
	if s.front.bytes != nil {
		return nil
	}
	d := s.device()
	pool, err := d.bouncePool()
	if err != nil {
		return err
	}
	size := min(s.memory.size, stageSize)
	if s.bounce, err = pool.Alloc(2 * size); err != nil {
		return wrap("getting pinned memory for a staged copy", err)
	}
	if s.stream, err = d.takeStream(); err != nil {
		s.bounce.Free()
		return err
	}
	b := s.bounce.Bytes()
	s.front, s.back = stage{bytes: b[:0:size]}, stage{bytes: b[size:size]}
	return nil
}

// swap waits for the GPU to finish with the back stage, and brings it to the front.
func (s *staging) swap() error {
	s.front, s.back = s.back, s.front
	return s.settle()
}

func (s *staging) settle() error {
	if !s.copying {
		return nil
	}
	s.copying = false
	return wrap("waiting for a staged copy", s.device().drain(s.stream))
}

func (s *staging) Read(offset int) ([]byte, error) {
	if !s.front.has(offset) {
		if err := s.advance(offset); err != nil {
			return nil, err
		}
	}
	return s.front.bytes[offset-s.front.offset:], nil
}

// advance brings the bytes at offset to the front, and starts on those that follow.
func (s *staging) advance(offset int) error {
	if err := s.borrow(); err != nil {
		return err
	}
	if !s.back.has(offset) {
		if err := s.download(offset); err != nil {
			return err
		}
	}
	if err := s.swap(); err != nil || s.front.end() == s.memory.size {
		return err
	}
	return s.download(s.front.end())
}

func (s *staging) download(offset int) error {
	s.back = stage{offset, s.back.bytes[:min(cap(s.back.bytes), s.memory.size-offset)]}
	s.copying = true
	return wrap("starting a staged copy", s.device().ctx.Download(s.stream, s.back.bytes, cudrv.Ptr(s.memory.ptr)+cudrv.Ptr(offset)))
}

func (s *staging) Write(offset int, p []byte) error {
	for len(p) > 0 {
		if err := s.borrow(); err != nil {
			return err
		}
		if !s.unwritten {
			s.front, s.unwritten = stage{offset, s.front.bytes[:0]}, true
		}
		n := min(len(p), cap(s.front.bytes)-len(s.front.bytes))
		s.front.bytes = append(s.front.bytes, p[:n]...)
		offset, p = offset+n, p[n:]
		if len(s.front.bytes) == cap(s.front.bytes) {
			if err := s.upload(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *staging) upload() error {
	s.unwritten = false
	if err := s.swap(); err != nil {
		return err
	}
	s.copying = true
	return wrap("starting a staged copy", s.device().ctx.Upload(s.stream, cudrv.Ptr(s.memory.ptr)+cudrv.Ptr(s.back.offset), s.back.bytes))
}

func (s *staging) End() (err error) {
	if s.front.bytes == nil {
		return nil
	}
	if s.unwritten {
		err = s.upload()
	}
	err = cmp.Or(err, s.settle())
	s.bounce.Free()
	s.device().streams.Put(s.stream)
	s.front, s.back = stage{}, stage{}
	return err
}

func (s *staging) Release() {
	_ = s.End() // a message that is cut off has no result to report
	if s.memory.after.onStream {
		s.device().events.Put(s.event)
	}
	*s = staging{}
	stagings.Put(s)
}
