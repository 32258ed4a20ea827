package cudatest

import (
	"bytes"
	"cmp"
	"time"

	"github.com/pinpool/pinpool/internal/cudrv"
)

// fakeLibrary implements Library.
type fakeLibrary struct{ *context }

func wholePages(size int) int { return (size + PageSize - 1) &^ (PageSize - 1) }

func (l fakeLibrary) Alloc(kind cudrv.Kind, size int) (cudrv.Ptr, error) {
	if err := l.unrelaxedCall(); err != nil {
		return 0, err
	}
	if kind != cudrv.Virtual {
		return l.alloc(kind, size)
	}
	return l.AllocVirtual(wholePages(size)/PageSize, PageSize)
}

func (l fakeLibrary) AllocVirtual(mappings, each int) (cudrv.Ptr, error) {
	p, err := l.Reserve(mappings * each)
	for i := 0; err == nil && i < mappings; i++ {
		err = l.MapNew(p+cudrv.Ptr(i*each), each)
	}
	return p, err
}

func (l fakeLibrary) Free(kind cudrv.Kind, p cudrv.Ptr, size int) error {
	if err := l.unrelaxedCall(); err != nil {
		return err
	}
	if kind != cudrv.Virtual {
		return l.context.Free(p)
	}
	return cmp.Or(l.Unmap(p, wholePages(size)), l.Unreserve(p, wholePages(size)))
}

func (l fakeLibrary) UnmapPage(p cudrv.Ptr) error { return l.Unmap(p, PageSize) }

func (l fakeLibrary) MapPage(p cudrv.Ptr, hasFile bool) error {
	return l.mapNew(span{p, PageSize}, hasFile)
}

func (l fakeLibrary) ProtectPage(p cudrv.Ptr, a cudrv.Access) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	b := l.find(p)
	b.readOnly, b.unreadable = a < cudrv.ReadWrite, a < cudrv.ReadOnly
	return nil
}

func (l fakeLibrary) InOtherContext(size int) (p cudrv.Ptr, s cudrv.Stream, destroy func() error, err error) {
	if p, err = l.alloc(cudrv.Plain, size); err != nil {
		return 0, 0, nil, err
	}
	s, _ = l.NewStream()
	return p, s, func() error { return l.context.Free(p) }, l.on(s, func(s *stream) error {
		s.otherContext, l.find(p).Context = true, otherContext
		return nil
	})
}

func (l fakeLibrary) Delay(h cudrv.Stream, d time.Duration) error {
	return l.on(h, func(s *stream) error {
		s.add(work{until: time.Now().Add(d)})
		return nil
	})
}

func (l fakeLibrary) Fill(h cudrv.Stream, p cudrv.Ptr, size int, value byte) error {
	return l.on(h, func(s *stream) error {
		if !l.addCopy(s, side{p: p}, side{host: bytes.Repeat([]byte{value}, size)}, size) {
			return cudrv.InvalidValue
		}
		return nil
	})
}
