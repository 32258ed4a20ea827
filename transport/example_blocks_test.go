package transport_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/transport"
)

// The two ends may cut a message differently.
func ExampleList() {
	client, server := connect()
	defer client.Close()
	defer server.Close()

	header, body := []byte("v1:"), []byte("payload")
	send, err := client.StartSend(1, transport.List([]transport.Buf{transport.Bytes(header), transport.Bytes(body)}))
	check(err)
	defer send.Free()

	got := make([]byte, 100)
	n, err := server.Recv(ctx, 1, got)
	check(err)
	fmt.Println(string(got[:n]))
	// Output: v1:payload
}

// Send the middle column of a grid.
func ExampleStrided() {
	client, server := connect()
	defer client.Close()
	defer server.Close()

	grid := transport.Bytes([]byte("abc" + "def" + "ghi"))
	send, err := client.StartSend(1, transport.Strided(grid.Slice(1, 8), 3, 1, 3))
	check(err)
	defer send.Free()

	column := make([]byte, 3)
	_, err = server.Recv(ctx, 1, column)
	check(err)
	fmt.Println(string(column))
	// Output: beh
}

func ExampleBuf_Slice() {
	list := transport.List([]transport.Buf{transport.Bytes(make([]byte, 60)), transport.Bytes(make([]byte, 40))})
	fmt.Println(list.Slice(50, 30).Len())
	// Output: 30
}

// The reader chooses what it reads, until the owner takes the memory back.
func ExampleConn_Expose() {
	owner, reader := connect()
	defer owner.Close()
	defer reader.Close()

	window, err := owner.Expose(transport.Bytes([]byte("zero one two")), access.RemoteRead)
	check(err)
	id := window.ID() // usually sent in a message

	got := make([]byte, 7)
	read, err := reader.StartRead(id, []transport.Extent{{Offset: 9, Len: 3}, {Offset: 4, Len: 4}}, transport.Bytes(got))
	check(err)
	defer read.Free()
	_, err = read.Wait(ctx)
	check(err)
	fmt.Println(string(got))

	window.Revoke()
	check(read.Start())
	_, err = read.Wait(ctx)
	fmt.Println(errors.Is(err, transport.ErrRevoked))
	// Output:
	// two one
	// true
}

// What is wrong with a read is its result, and the connection lives on.
func ExampleConn_StartRead() {
	owner, reader := connect()
	defer owner.Close()
	defer reader.Close()

	window, err := owner.Expose(transport.Bytes([]byte("short")), access.RemoteRead)
	check(err)
	defer window.Revoke()

	for _, offset := range []int{100, 1} {
		read, err := reader.StartRead(window.ID(), []transport.Extent{{Offset: offset, Len: 4}}, transport.Bytes(make([]byte, 4)))
		check(err)
		_, err = read.Wait(ctx)
		read.Free()
		fmt.Println(offset, errors.Is(err, transport.ErrInvalid))
	}
	// Output:
	// 100 true
	// 1 false
}

func ExampleConn_StartWrite() {
	owner, writer := connect()
	defer owner.Close()
	defer writer.Close()

	memory := []byte("........")
	window, err := owner.Expose(transport.Bytes(memory), access.RemoteWrite)
	check(err)

	write, err := writer.StartWrite(window.ID(), []transport.Extent{{Offset: 2, Len: 4}}, transport.Bytes([]byte("data")))
	check(err)
	defer write.Free()
	_, err = write.Wait(ctx)
	check(err)

	window.Revoke()
	fmt.Println(string(memory))
	// Output: ..data..
}

// Read a message in the sender's pool, with no copy.
func ExampleMessage_View() {
	client, server := connect()
	pool, err := mpool.New(mpool.Config{})
	check(err)
	defer pool.Close()
	buf, err := pool.Alloc(1 << 20)
	check(err)
	defer buf.Free()
	defer client.Close()
	defer server.Close()

	copy(buf.Bytes(), "hello")
	send, err := client.StartSend(1, transport.Bytes(buf.Bytes()))
	check(err)
	defer send.Free()

	message, err := server.Probe(ctx, 1)
	check(err)
	view, err := message.View(ctx)
	check(err)
	greeting := string(view.Bytes()[:5])
	check(view.Release()) // only now is greeting known to be right
	fmt.Println(greeting, view.Borrowed())
	// Output: hello true
}

// One goroutine serves any number of connections.
func ExampleQueue() {
	queue := transport.NewQueue()
	defer queue.Close()
	client, server := connect()
	defer server.Close()
	check(queue.Watch(server, 7))

	check(client.Send(ctx, 1, []byte("hello")))
	check(client.Close())

	for events := make([]transport.Event, 16); ; {
		n, err := queue.Wait(ctx, events)
		check(err)
		for _, e := range events[:n] {
			switch e.Kind {
			case transport.EventArrived:
				b := make([]byte, e.Message.Len())
				_, err := e.Message.Recv(ctx, b)
				check(err)
				fmt.Println(e.Key, "says", string(b))
			case transport.EventEnded:
				fmt.Println(e.Key, "has ended")
				return
			}
		}
	}
	// Output:
	// 7 says hello
	// 7 has ended
}

// A queue reports the end of each request under a key of your choice.
func ExampleQueue_Add() {
	queue := transport.NewQueue()
	defer queue.Close()
	client, server := connect()
	defer client.Close()
	defer server.Close()

	recv, err := server.StartRecv(1, transport.Bytes(make([]byte, 100)))
	check(err)
	check(queue.Add(recv, 42))
	check(client.Send(ctx, 1, []byte("hello")))

	events := make([]transport.Event, 1)
	_, err = queue.Wait(ctx, events)
	check(err)
	e := events[0]
	defer e.Request.Free()
	fmt.Println(e.Key, e.Kind == transport.EventCompleted, e.Status.Len, e.Err)
	// Output: 42 true 5 <nil>
}

// After a timeout, a late reply holds up neither side.
func ExampleConn_Abandon() {
	client, server := connect()
	defer client.Close()
	defer server.Close()

	const call transport.Tag = 41
	briefly, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	if _, err := client.Recv(briefly, call, make([]byte, 1<<20)); err != nil {
		client.Abandon(call)
	}
	fmt.Println(server.Send(ctx, call, make([]byte, 1<<20)))
	// Output: <nil>
}

func ExampleConn_Done() {
	client, server := connect()
	defer server.Close()
	check(client.Close())

	<-server.Done()
	fmt.Println(errors.Is(server.Err(), transport.ErrPeerClosed))
	// Output: true
}

func ExampleStartAll() {
	client, server := connect()
	defer client.Close()
	defer server.Close()

	got := make([]byte, 3)
	var all []transport.Request
	for i := range got {
		send, err := client.NewSend(1, transport.Bytes([]byte{'a' + byte(i)}))
		check(err)
		defer send.Free()
		recv, err := server.NewRecv(1, transport.Bytes(got[i:i+1]))
		check(err)
		defer recv.Free()
		all = append(all, send, recv)
	}
	check(transport.StartAll(all))
	check(transport.WaitAll(ctx, all))
	fmt.Println(string(got))
	// Output: abc
}
