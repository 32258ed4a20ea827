package transporttest

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"time"

	"github.com/pinpool/pinpool/transport"
)

var closeTests = []test{
	{"CloseDelivers", closeDelivers},
	{"CloseAfterReceiving", closeAfterReceiving},
	{"CloseWakesBothEnds", closeWakesBothEnds},
	{"UseAfterClose", useAfterClose},
	{"CloseDuringTraffic", closeDuringTraffic},
}

const burst = 200

// sendAndExit leaves a large send unfinished in front of many small ones.
var sendAndExit = NewClient("send and exit", func(a *Actor, c *transport.Conn) error {
	_, err := c.StartSend(2, transport.Bytes(Pattern(Large, 0)))
	for i := 0; i < burst && err == nil; i++ {
		err = c.Send(a.Ctx, 1, Pattern(i*5, i))
	}
	return err
})

func closeDelivers(f *Fixture) {
	child, c := f.Connect(sendAndExit, Script{})
	child.Succeeds()
	_ = c.Send(f.Ctx, 1, nil) // whether it fails yet or not, it must cost no message
	for i := range burst {
		f.Expect(c, 1, i*5, i)
	}
	for _, tag := range []transport.Tag{1, 2} {
		_, err := c.Recv(f.Ctx, tag, make([]byte, Large))
		if err != io.EOF { //nolint:errorlint // readers compare with ==
			f.Fatalf("after the last message, Recv gives %v", err)
		}
	}
	_, err := c.ProbeAny(f.Ctx)
	f.Is("ProbeAny", err, io.EOF)
	err = c.Send(f.Ctx, 1, nil)
	f.Is("Send", err, transport.ErrPeerClosed)
	f.Is("Send", err, io.EOF)
	f.Must(c.Close())
}

// closeAfterReceiving checks that a large send succeeds although its receiver closes at once.
func closeAfterReceiving(f *Fixture) {
	for round := range scaled(10) {
		a, b := f.Pair()
		send := f.StartSend(a, 1, Pattern(Large, round))
		f.Expect(b, 1, Large, round)
		f.Must(b.Close())
		f.Wait(send)
	}
}

// blockedCalls starts one of each call that can wait.
func (f *Fixture) blockedCalls(c *transport.Conn, tag transport.Tag) (send func() error, others []func() error) {
	request := f.StartRecv(c, tag+1, nil)
	return f.Go(func() error { return c.Send(f.Ctx, tag, Pattern(Large, 1)) }), []func() error{
		f.Go(func() error { return Expect(f.Ctx, c, tag+2, Small, 0) }),
		f.Go(func() error { _, err := c.Probe(f.Ctx, tag+3); return err }),
		f.Go(func() error { _, err := request.Wait(f.Ctx); return err }),
	}
}

func closeWakesBothEnds(f *Fixture) {
	a, b := f.Pair()
	ownSend, own := f.blockedCalls(a, 10)
	peerSend, peers := f.blockedCalls(b, 20)
	time.Sleep(Moment)
	f.concurrently(3, func(int) error { return a.Close() })
	for _, result := range append(own, ownSend) {
		f.Is("a call at the closed end", result(), transport.ErrClosed)
	}
	f.Is("the peer's Send", peerSend(), transport.ErrPeerClosed)
	for _, result := range peers {
		f.Is("a call at the other end", result(), io.EOF)
	}
}

func useAfterClose(f *Fixture) {
	a, b := f.Pair()
	buf := transport.Bytes(make([]byte, Large))
	send, recv := f.request(a.NewSend(1, buf)), f.request(a.NewRecv(1, buf))
	f.Must(errors.Join(b.Send(f.Ctx, 1, nil), b.Send(f.Ctx, 1, nil)))
	claimed := f.probe(a, 1)
	f.Must(a.Close())

	second := func(_ any, err error) error { return err }
	for what, err := range map[string]error{
		"Send":         a.Send(f.Ctx, 1, nil),
		"Recv":         second(a.Recv(f.Ctx, 1, nil)),
		"Probe":        second(a.Probe(f.Ctx, 1)),
		"ProbeAny":     second(a.ProbeAny(f.Ctx)),
		"NewSend":      second(a.NewSend(1, buf)),
		"NewRecv":      second(a.NewRecv(1, buf)),
		"StartSend":    second(a.StartSend(1, buf)),
		"StartRecv":    second(a.StartRecv(1, buf)),
		"a send":       send.Start(),
		"a receive":    recv.Start(),
		"Message.Recv": second(claimed.Recv(f.Ctx, nil)),
	} {
		f.Is(what, err, transport.ErrClosed)
		f.Is(what, err, fs.ErrClosed)
	}
	claimed.Discard()
	send.Free()
	recv.Free()
	f.Must(a.Close())
}

// closeDuringTraffic closes one end or both under goroutines that are copying.
func closeDuringTraffic(f *Fixture) {
	const streams = 4
	for round := range scaled(15) {
		a, b := f.Pair()
		f.concurrently(2*streams+2, func(i int) error {
			if i < 2*streams {
				return f.streamUntilClosed([]*transport.Conn{a, b}[(i/2+i)%2], i/2, i%2 == 0)
			}
			time.Sleep(time.Duration(round) * 300 * time.Microsecond)
			if i%2 == 0 || round%2 == 0 {
				return a.Close()
			}
			return b.Close()
		})
	}
}

// streamUntilClosed unmaps its buffer as soon as it has it back.
func (f *Fixture) streamUntilClosed(c *transport.Conn, stream int, sending bool) error {
	buf, err := f.Alloc([]Kind{Anonymous, Memfd}[stream/2%2], Large, 0)
	if err != nil {
		return err
	}
	defer buf.Free()
	for n := 0; err == nil; n++ {
		b := buf.Bytes[:mixedSize(n)]
		if sending {
			err = c.Send(f.Ctx, transport.Tag(stream), Fill(b, n))
		} else if _, err = c.Recv(f.Ctx, transport.Tag(stream), b); err == nil {
			err = Verify(b, len(b), n)
		}
	}
	if errors.Is(err, transport.ErrClosed) || errors.Is(err, io.EOF) || givenUp(err) {
		return nil
	}
	return fmt.Errorf("stream %d: %w", stream, err)
}
