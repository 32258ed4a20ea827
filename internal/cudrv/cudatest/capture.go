package cudatest

import "github.com/pinpool/pinpool/internal/cudrv"

// A capture is a graph that some thread records in the default mode. Meanwhile a call that could wait for the GPU
// fails and ruins it, unless the caller's thread is in the relaxed mode. A cudrv.Context's calls are, which package
// cudrv tests against a libcuda with the same rule; those of a Library are not.
type capture struct {
	stream *stream
	err    error
}

func (l fakeLibrary) Capture(h cudrv.Stream) (end func() error, err error) {
	c := new(capture)
	end = func() error {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.capture = nil
		return c.err
	}
	return end, l.on(h, func(s *stream) error {
		c.stream, l.capture = s, c
		return nil
	})
}

func (f *fake) unrelaxedCall() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.capture == nil {
		return nil
	}
	f.capture.err = cudrv.CaptureInvalidated
	return cudrv.Capturing
}

// onUncaptured is on, for a call that makes no sense on a stream whose work goes into a graph.
func (f *fake) onUncaptured(h cudrv.Stream, do func(*stream) error) error {
	return f.on(h, func(s *stream) error {
		if f.capture != nil && f.capture.stream == s {
			return cudrv.Capturing
		}
		return do(s)
	})
}
