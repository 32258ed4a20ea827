package transporttest

import (
	"context"
	"io"

	"github.com/pinpool/pinpool/transport"
)

var probeTests = []test{
	{"ProbeClaims", func(f *Fixture) { f.smallAndLarge(probeClaims) }},
	{"ProbeAny", probeAny},
	{"ProbeAsPoll", probeAsPoll},
	{"Discard", func(f *Fixture) { f.smallAndLarge(discard) }},
	{"ProbedThenWithdrawn", probedThenWithdrawn},
}

func (f *Fixture) probe(c *transport.Conn, tag transport.Tag) transport.Message {
	f.Helper()
	m, err := c.Probe(f.Ctx, tag)
	f.Must(err)
	return m
}

func probeClaims(f *Fixture, size int) {
	a, b := f.Pair()
	for seed := range 4 {
		f.StartSend(a, 7, Pattern(size, seed))
	}
	first, second := f.probe(b, 7), f.probe(b, 7)
	if first.Tag() != 7 || first.Len() != size {
		f.Fatalf("probed %d bytes with tag %d", first.Len(), first.Tag())
	}
	f.Expect(b, 7, size, 2)

	got := make([]byte, size)
	_, err := first.Recv(f.Ctx, got[1:])
	f.Is("Recv into a short buffer", err, io.ErrShortBuffer)
	n, err := first.Recv(f.Ctx, got)
	f.Must(err)
	f.Must(Verify(got[:n], size, 0))
	_, err = first.Recv(f.Ctx, got)
	f.Is("a second Recv", err, transport.ErrFreed)
	first.Discard()

	r := f.request(second.StartRecv(transport.Bytes(got)))
	f.Must(Verify(got[:f.Wait(r).Len], size, 1))
	f.Must(r.Start())
	f.Must(Verify(got[:f.Wait(r).Len], size, 3))
}

func probeAny(f *Fixture) {
	a, b := f.Pair()
	named := f.StartRecv(b, 5, nil)
	var oldest transport.Message
	probed := f.Go(func() (err error) {
		oldest, err = b.ProbeAny(f.Ctx)
		return err
	})
	f.StaysActive(named)
	tags := []transport.Tag{5, 9, 3, 9, 1}
	for i, tag := range tags {
		f.StartSend(a, tag, Pattern(i*Large/4, i))
	}
	f.Wait(named)
	f.Must(probed())
	for i := 1; i < len(tags); i++ {
		if i > 1 {
			var err error
			oldest, err = b.ProbeAny(f.Ctx)
			f.Must(err)
		}
		if oldest.Tag() != tags[i] || oldest.Len() != i*Large/4 {
			f.Fatalf("message %d has tag %d and %d bytes", i, oldest.Tag(), oldest.Len())
		}
	}
}

func probeAsPoll(f *Fixture) {
	a, b := f.Pair()
	ended := Ended()
	_, err := b.Probe(ended, 1)
	f.Is("Probe", err, context.Canceled)
	_, err = b.ProbeAny(ended)
	f.Is("ProbeAny", err, context.Canceled)
	f.Must(a.Send(f.Ctx, 1, nil))
	f.Eventually(func() error {
		_, err := b.Probe(ended, 1)
		return err
	})
}

func discard(f *Fixture, size int) {
	a, b := f.Pair()
	send := f.StartSend(a, 1, Pattern(size, 1))
	m := f.probe(b, 1)
	if size == Large {
		f.StaysActive(send)
	}
	m.Discard()
	m.Discard()
	f.Wait(send)
	_, err := m.Recv(f.Ctx, make([]byte, size))
	f.Is("Recv after Discard", err, transport.ErrFreed)
	f.StartSend(a, 1, Pattern(size, 2))
	f.Expect(b, 1, size, 2)
}

func probedThenWithdrawn(f *Fixture) {
	a, b := f.Pair()
	send := f.StartSend(a, 1, Pattern(Large, 1))
	m := f.probe(b, 1)
	send.Cancel()
	f.Works(a, b) // the next large message takes the place of the withdrawn one
	_, err := m.Recv(f.Ctx, make([]byte, Large))
	f.Is("Recv", err, transport.ErrWithdrawn)
	f.Works(a, b)
}
