package auto_test

import (
	"context"
	"fmt"
	"log"

	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/auto"
)

// The same program runs on a laptop, in containers and on a cluster.
func Example() {
	cfg := auto.Config{Secret: []byte("16 or more random bytes")}
	listener, err := auto.Listen("127.0.0.1:0", cfg)
	if err != nil {
		log.Fatal(err)
	}
	defer listener.Close()

	conn, err := auto.Dial(context.Background(), listener.Addr().String(), cfg)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	fmt.Println(conn.Link().Kind, conn.Link().Fallback)
	// Output: shm <nil>
}

// An end can insist on one link, and its peer learns why it got no faster one.
func ExampleConfig() {
	listener, err := auto.Listen("127.0.0.1:0", auto.Config{Require: transport.LinkTCP})
	if err != nil {
		log.Fatal(err)
	}
	defer listener.Close()

	conn, err := auto.Dial(context.Background(), listener.Addr().String(), auto.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	fmt.Println(conn.Link().Kind, conn.Link().Fallback != nil)
	// Output: tcp true
}
