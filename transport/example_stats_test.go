package transport_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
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
	fmt.Println(stats.Sent[transport.PathEager] == transport.Traffic{Messages: 1, Bytes: 5}, len(stats.Received), stats.CreditWait)
	check(json.NewEncoder(os.Stdout).Encode(stats.Sent))
	// Output:
	// true 0 0s
	// {"eager":{"Messages":1,"Bytes":5}}
}

// The reasons say where to look when large messages are slow.
func ExampleFallbackReason() {
	advice := map[transport.FallbackReason]string{
		transport.FallbackNoDirectPath: "get a faster link",
		transport.FallbackPeer:         "read the peer's statistics",
		transport.FallbackShortPieces:  "send longer parts",
		transport.FallbackLimit:        "raise a limit",
		transport.FallbackMemory:       "send from a pool",
	}
	listener, err := tcp.Listen("127.0.0.1:0", tcp.Config{})
	check(err)
	defer listener.Close()
	client, err := tcp.Dial(ctx, listener.Addr().String(), tcp.Config{})
	check(err)
	defer client.Close()
	server, err := listener.Accept(ctx)
	check(err)
	defer server.Close()

	send, err := client.StartSend(1, transport.Bytes(make([]byte, 1<<20)))
	check(err)
	defer send.Free()
	_, err = server.Recv(ctx, 1, make([]byte, 1<<20))
	check(err)
	for reason, count := range listener.Stats().Total.Fallbacks {
		fmt.Println(count, reason+":", advice[reason])
	}
	// Output: 1 no-direct-path: get a faster link
}

func ExampleConn_Link() {
	client, server := connect()
	defer client.Close()
	defer server.Close()

	switch link := client.Link(); link.Kind {
	case transport.LinkShm:
		fmt.Println("the peer is on this machine")
	case transport.LinkVerbs, transport.LinkTCP:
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
	stats := listener.Stats()
	log.Println(stats.Rejected, "turned away so far")
	fmt.Println(errors.Is(err, transport.ErrLimit), stats.Conns, stats.Admitted)
	// Output: true 1 1
}

// A Path is a word in JSON and in other text, so settings can name it.
func ExamplePath() {
	var cfg struct{ Forbid transport.Path }
	check(json.Unmarshal([]byte(`{"Forbid": "rdma-write|staged"}`), &cfg))
	fmt.Println(cfg.Forbid == transport.PathRDMAWrite|transport.PathStaged)
	// Output: true
}
