package verbs_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/pinpool/pinpool/numa"
	"github.com/pinpool/pinpool/transport/verbs"
)

func Example() {
	ctx := context.Background()
	// Between machines, both ends need the same secret. Loopback needs none.
	cfg := verbs.Config{Secret: []byte(os.Getenv("JOB_SECRET"))}

	listener, err := verbs.Listen("127.0.0.1:0", cfg)
	if err != nil {
		log.Fatal(err)
	}
	defer listener.Close()

	go func() { // usually another process
		conn, err := verbs.Dial(ctx, listener.Addr().String(), cfg)
		if err != nil {
			log.Fatal(err)
		}
		defer conn.Close()
		if err := conn.Send(ctx, 7, make([]byte, 1<<20)); err != nil {
			log.Fatal(err)
		}
	}()

	conn, err := listener.Accept(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	n, err := conn.Recv(ctx, 7, make([]byte, 1<<20))
	fmt.Println(n, err)
}

// A listener in an InfiniBand partition, on a card near NUMA node 1, whose peers may write into its windows.
func ExampleConfig() {
	listener, err := verbs.Listen(":7471", verbs.Config{
		Secret:    []byte(os.Getenv("JOB_SECRET")),
		Near:      numa.On(1),
		PKey:      0x8012,
		RouterLID: 7, // for peers in another subnet
		AllowPush: true,
	})
	if err != nil {
		log.Fatal(err)
	}
	defer listener.Close()
}
