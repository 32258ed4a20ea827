package stream_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/pinpool/pinpool/transport/shm"
	"github.com/pinpool/pinpool/transport/stream"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Send a request, end it with CloseWrite, and read the answer. The goroutine stands for a second process.
func ExampleNew() {
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "socket")

	listener, err := shm.Listen(path, shm.Config{})
	check(err)
	defer listener.Close()
	go func() {
		c, err := listener.Accept(context.Background())
		check(err)
		conn := stream.New(c)
		defer conn.Close()
		n, err := io.Copy(io.Discard, conn)
		check(err)
		fmt.Fprintf(conn, "got %d bytes", n)
	}()

	c, err := shm.Dial(context.Background(), path, shm.Config{})
	check(err)
	conn := stream.New(c)
	defer conn.Close()
	check(conn.SetDeadline(time.Now().Add(time.Minute)))
	_, err = conn.Write(make([]byte, 100_000))
	check(err)
	check(conn.(interface{ CloseWrite() error }).CloseWrite())
	answer, err := io.ReadAll(conn)
	check(err)
	fmt.Printf("%s\n", answer)
	// Output: got 100000 bytes
}

// Serve HTTP over shared memory.
func ExampleNewListener() {
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "socket")

	listener, err := shm.Listen(path, shm.Config{})
	check(err)
	server := http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "hello from ", r.URL.Path)
	})}
	defer server.Close()
	go func() { _ = server.Serve(stream.NewListener(listener)) }()

	client := http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			c, err := shm.Dial(ctx, path, shm.Config{})
			if err != nil {
				return nil, err
			}
			return stream.New(c), nil
		},
	}}
	response, err := client.Get("http://app/greeting")
	check(err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	check(err)
	fmt.Printf("%s\n", body)
	// Output: hello from /greeting
}
