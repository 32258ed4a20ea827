package auto_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"log"

	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/auto"
	"github.com/pinpool/pinpool/transport/shm"
	"github.com/pinpool/pinpool/transport/verbs"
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

// Inside a trusted cluster a server needs no secret, and shares memory with containers through a volume.
func ExampleConfig_cluster() {
	listener, err := auto.Listen(":7471", auto.Config{
		Insecure:  true,
		SocketDir: "/run/shared",
		Shm:       shm.Config{AllowOtherUsers: true},
		Verbs:     verbs.Config{DeviceName: "mlx5_0"},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer listener.Close()
}

// With TLS, the link is shared memory or encrypted TCP.
func ExampleConfig_encrypted() {
	conn, err := auto.Dial(context.Background(), "store.example:7471", auto.Config{Secret: []byte("16 or more random bytes"), TLS: &tls.Config{}})
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
}
