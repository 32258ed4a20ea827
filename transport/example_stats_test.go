package transport_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/tcp"
)

func ExampleConn_Stats() {
	client, server := connect()
	defer client.Close()
	defer server.Close()

	check(client.Send(ctx, 1, []byte("hello")))
	stats := client.Stats()
	fmt.Println(stats.Sent[transport.PathEager] == transport.Traffic{Messages: 1, Bytes: 5}, stats.Fallbacks[transport.FallbackMemory])
	check(json.NewEncoder(os.Stdout).Encode(stats.Sent))
	// Output:
	// true 0
	// {"eager":{"Messages":1,"Bytes":5}}
}

func ExampleConn_Link() {
	client, server := connect()
	defer client.Close()
	defer server.Close()

	if link := client.Link(); link.Kind == transport.LinkShm {
		fmt.Println("the peer is on this machine")
	} else {
		fmt.Println("the link is", link.Kind, "because", link.Fallback)
	}
	// Output: the peer is on this machine
}

// A listener with a budget turns away the peers that it has no room for.
func ExampleListener_Stats() {
	budget := transport.Config{MaxConns: 1, MaxTotalUnexpectedBytes: 1 << 20, MaxLargeMessages: 16}
	listener, err := tcp.Listen("127.0.0.1:0", tcp.Config{Config: budget})
	check(err)
	defer listener.Close()

	first, err := tcp.Dial(ctx, listener.Addr().String(), tcp.Config{})
	check(err)
	defer first.Close()
	server, err := listener.Accept(ctx)
	check(err)
	defer server.Close()

	_, err = tcp.Dial(ctx, listener.Addr().String(), tcp.Config{})
	fmt.Println(errors.Is(err, transport.ErrLimit), listener.Stats().Conns)
	// Output: true 1
}

// A Path is a word in JSON and in other text, so settings can name it.
func ExamplePath_UnmarshalText() {
	var cfg struct{ Forbid transport.Path }
	check(json.Unmarshal([]byte(`{"Forbid": "pipelined|staged"}`), &cfg))
	fmt.Println(cfg.Forbid == transport.PathPipelined|transport.PathStaged)
	// Output: true
}
