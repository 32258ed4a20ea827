package transporttest

import (
	"errors"

	"github.com/pinpool/pinpool/transport"
)

var viewTests = []test{
	{"ViewEachKind", func(f *Fixture) { f.smallAndLarge(viewEachKind) }},
	{"ViewOfAList", viewOfAList},
	{"ViewIsUsedUp", viewIsUsedUp},
	{"ViewWithdrawn", viewWithdrawn},
	{"ViewOutlivesClose", viewOutlivesClose},
}

func (f *Fixture) view(c *transport.Conn, tag transport.Tag) transport.View {
	f.Helper()
	v, err := f.probe(c, tag).View(f.Ctx)
	f.Must(err)
	return v
}

// lends reports whether a large message from a pool is borrowed.
func (f *Fixture) lends() bool { return f.Transport.Path(Pool) == transport.PathMapped }

func viewEachKind(f *Fixture, size int) {
	a, b := f.Pair()
	for seed, kind := range []Kind{Heap, Pool, Shm, Memfd} {
		send := f.StartSend(a, 1, f.Buffer(kind, size, seed).Bytes)
		v := f.view(b, 1)
		if f.Must(Verify(v.Bytes(), size, seed)); v.Borrowed() != (kind == Pool && size == Large && f.lends()) {
			f.Errorf("%s: Borrowed is %v", kind, v.Borrowed())
		}
		if v.Borrowed() {
			f.StaysActive(send)
			f.Works(a, b)
		}
		f.Must(v.Release())
		if status := f.Wait(send); v.Borrowed() && status.Path != transport.PathMapped {
			f.Errorf("a borrowed message has the status %+v", status)
		}
	}
}

func viewOfAList(f *Fixture) {
	a, b := f.Pair()
	f.request(a.StartSend(1, Blocks(f.blank(Pool, Large), Large, 4096).Fill(1).Buf))
	v := f.view(b, 1)
	f.Must(errors.Join(Verify(v.Bytes(), Large, 1), v.Release()))
}

func viewIsUsedUp(f *Fixture) {
	a, b := f.Pair()
	for _, size := range []int{0, Large} {
		f.StartSend(a, 1, f.Buffer(Pool, Large, 1).Bytes[:size])
		m := f.probe(b, 1)
		_, err := m.View(Ended())
		f.Is("View with an ended context", err, Ended().Err())
		v, err := m.View(f.Ctx)
		f.Must(err)
		_, err = m.View(f.Ctx)
		f.Is("a second View", err, transport.ErrFreed)
		_, err = m.Recv(f.Ctx, make([]byte, Large))
		f.Is("Recv after View", err, transport.ErrFreed)
		m.Discard()
		f.Must(errors.Join(Verify(v.Bytes(), size, 1), v.Release()))
		if f.Is("a second Release", v.Release(), transport.ErrFreed); v.Bytes() != nil {
			f.Error("a released view still has bytes")
		}
	}
	f.Is("Release of a zero value", transport.View{}.Release(), transport.ErrFreed)
	f.Works(a, b)
}

func viewWithdrawn(f *Fixture) {
	a, b := f.Pair()
	src := f.Buffer(Pool, Large, 1).Bytes
	send := f.StartSend(a, 1, src)
	m := f.probe(b, 1)
	send.Cancel()
	_, err := m.View(f.Ctx)
	f.Is("a View that comes too late", err, transport.ErrWithdrawn)

	f.Must(send.Start())
	v := f.view(b, 1)
	send.Cancel()
	if Fill(src, 2); v.Borrowed() {
		f.Must(Verify(v.Bytes(), Large, 2))
		f.Is("Release", v.Release(), transport.ErrWithdrawn)
	} else {
		f.Must(errors.Join(Verify(v.Bytes(), Large, 1), v.Release()))
	}
	f.Works(a, b)
}

func viewOutlivesClose(f *Fixture) {
	f.LeavesNothing(func(f *Fixture) {
		a, b := f.Pair()
		f.StartSend(a, 1, f.Buffer(Pool, Large, 1).Bytes)
		v := f.view(b, 1)
		f.Must(errors.Join(b.Close(), a.Close(), Verify(v.Bytes(), Large, 1)))
		if err := v.Release(); err != nil || v.Borrowed() {
			f.Is("Release", err, transport.ErrClosed)
		}
	})
}

var sendPoolBuffer = NewClient("send a pool buffer", func(a *Actor, c *transport.Conn) error {
	b, err := a.Alloc(Pool, Large, 1)
	if err == nil {
		err = c.Send(a.Ctx, 1, b.Bytes)
	}
	a.AwaitCue()
	return err
})

func viewOutlivesSender(f *Fixture) {
	child, c := f.Connect(sendPoolBuffer, Script{})
	v := f.view(c, 1)
	child.Kill()
	f.ends(c, transport.ErrPeerLost)
	f.Must(Verify(v.Bytes(), Large, 1))
	if err := v.Release(); err != nil || v.Borrowed() {
		f.Is("Release", err, transport.ErrPeerLost)
	}
}
