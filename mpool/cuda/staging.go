package cuda

import (
	"cmp"
	"slices"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/internal/spare"
)

// staging implements link.Staging. This file has what comes before a message, and stages.go its way through the host.
type staging struct {
	device       *Device
	buffer       link.Buffer
	places       []scatter.Place
	areas        []area
	otherContext bool          // some of it is not of the primary one
	mappings     []*allocation // that its virtual memory lies in

	gates  []gate // one for each order
	passed int    // of them, by this message

	// queue has the copy to a bounce buffer, and later those of the stages.
	queue    queue
	job      job
	bouncing bool
	err      error // of Poll, which stays until End

	stages
	// Room for the ends that are a single piece.
	own, other [1]scatter.Place
}

var stagings spare.Pool[staging]

// Stage implements link.Backend. The engine calls it once for every request, so this is where memory of another
// library is checked against the driver. Virtual memory is checked at each start instead, since its owner may
// replace it and keep the address.
func (backend) Stage(b link.Buffer, writes bool) (link.Staging, error) {
	s := stagings.Take()
	s.device, s.buffer = ownerOf(&b.Device).device, b
	s.own[0].Addr, s.places = uint64(b.Device.Region.Addr), s.own[:]
	if b.List != nil {
		s.places = b.List.Places
	}
	if err := s.survey(writes); err != nil {
		s.Release()
		return nil, err
	}
	return s, nil
}

func (s *staging) survey(writes bool) error {
	for _, span := range s.buffer.EachSpan {
		a := ownerOf(span)
		if err := a.verify(); err != nil {
			return err
		}
		s.areas, s.otherContext = append(s.areas, anywhere), s.otherContext || a.otherContext
		if span.Order != (link.Order{}) && !slices.ContainsFunc(s.gates, func(g gate) bool { return g.Order == span.Order }) {
			s.gates = append(s.gates, gate{device: s.device, Order: span.Order})
		}
	}
	s.mappings, s.passed = appendMappings(s.mappings, &s.buffer), len(s.gates)
	if err := checkAccess(s.mappings, writes); err != nil {
		return cmp.Or(s.verifyMappings(), err) // the driver was asked by address
	}
	return nil
}

// verify is for a window, which can outlive its memory.
func (s *staging) verify() error {
	all := allocationLists.Take()
	defer allocationLists.Put(all)
	*all = append((*all)[:0], s.mappings...)
	for _, span := range s.buffer.EachSpan {
		if a := ownerOf(span); a.kind != Virtual {
			*all = append(*all, a)
		}
	}
	defer clear(*all)
	return verifyAll(*all)
}

func (s *staging) verifyMappings() error {
	err := verifyAll(s.mappings)
	if err != nil {
		for _, span := range s.buffer.EachSpan {
			ownerOf(span).endWithItsMappings()
		}
	}
	return err
}

func (s *staging) Begin(bounce link.Span) error {
	if err := s.verifyMappings(); err != nil {
		return err
	}
	for i := range s.gates {
		if err := s.gates[i].begin(); err != nil {
			s.openGates()
			return err
		}
	}
	s.passed = 0
	if bounce.Backend != nil {
		s.bouncing, s.queue.device, s.queue.stream = true, s.device, s.device.bounces.stream
		s.plan(false, 0, cudrv.Ptr(bounce.Region.Addr), s.buffer.Len())
	}
	return nil
}

func (s *staging) openGates() {
	for i := range s.gates {
		s.gates[i].end()
	}
	s.passed = len(s.gates)
}

// plan makes the job that copies between size bytes of the message, from offset on, and as many at p.
func (s *staging) plan(intoBuffer bool, offset int, p cudrv.Ptr, size int) {
	s.other[0].Addr = uint64(p)
	s.job.reset()
	own, other := &s.job.from, &s.job.to
	if intoBuffer {
		own, other = other, own
	}
	own.set(s.buffer.Shape().Cursor(s.extents, offset), s.places, s.areas)
	other.set((*scatter.Shape)(nil).Cursor(nil, 0), s.other[:], s.areas)
	s.job.left, s.job.kernel = size, s.device.kernelFor(s.otherContext)
}

// passGates reports whether they are all open, or one has failed.
func (s *staging) passGates() bool {
	for ; s.err == nil && s.passed < len(s.gates); s.passed++ {
		var open bool
		if open, s.err = s.gates[s.passed].poll(); !open && s.err == nil {
			return false
		}
	}
	return true
}

// startCopy reports whether it has just started some of the copy to the bounce buffer.
func (s *staging) startCopy() bool {
	if !s.bouncing || s.err != nil || s.job.left == 0 || s.job.err != nil {
		return false
	}
	progress, _ := s.queue.step(&s.job) // which does not finish a job that has more to start
	return progress == link.Working
}

func (s *staging) Hasten() {
	if s.passGates() {
		s.startCopy()
	}
}

// Poll leaves the end of a copy to a later call: by then, one look at the stream may serve many sends.
func (s *staging) Poll() (progress link.Progress, _ error) {
	switch {
	case !s.passGates():
		return link.Unsignalled, nil
	case s.err != nil || !s.bouncing:
		return link.Finished, s.err
	case s.startCopy():
		return link.Imminent, nil
	}
	progress, s.err = s.queue.step(&s.job)
	if s.bouncing = progress != link.Finished; progress == link.Working {
		progress = link.Imminent
	}
	return progress, s.err
}

func (s *staging) WakeAtEnd(wake func()) bool {
	if s.passed < len(s.gates) {
		return s.gates[s.passed].wakeAtEnd(wake)
	}
	return s.queue.wakeAtEnd(wake)
}

func (s *staging) Await() error {
	if err := s.verifyMappings(); err != nil {
		return err
	}
	for i := range s.gates {
		if err := s.device.await(s.gates[i].Order); err != nil {
			return err
		}
	}
	return nil
}

func (s *staging) End() error {
	s.openGates()
	s.bouncing, s.err = false, nil
	if s.queue.device == nil && s.extents == nil { // it has never copied
		return nil
	}
	return cmp.Or(s.endStages(), s.queue.drain())
}

func (s *staging) Release() {
	_ = s.End() // a message that is cut off has no result to report
	clear(s.mappings)
	if s.queue.device != nil {
		s.job.reset()
		s.queue = queue{tables: s.queue.tables}
	}
	s.buffer, s.places, s.otherContext = link.Buffer{}, nil, false
	s.areas, s.mappings, s.gates = s.areas[:0], s.mappings[:0], s.gates[:0]
	stagings.Put(s)
}
