package tcp_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log"
	"net"
	"os"

	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/tcp"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func greet(from, to *transport.Conn) {
	ctx, got := context.Background(), make([]byte, 100)
	must(0, from.Send(ctx, 1, []byte("hello")))
	fmt.Println(string(got[:must(to.Recv(ctx, 1, got))]))
}

func Example() {
	ctx, cfg := context.Background(), tcp.Config{Secret: []byte("16 or more random bytes")}
	listener := must(tcp.Listen("127.0.0.1:0", cfg))
	defer listener.Close()

	client := must(tcp.Dial(ctx, listener.Addr().String(), cfg))
	defer client.Close()
	server := must(listener.Accept(ctx))
	defer server.Close()
	greet(client, server)
	// Output: hello
}

// Any net.Conn will do, such as a tunnel.
func ExampleClient() {
	ctx, cfg := context.Background(), tcp.Config{Insecure: true}
	here, there := net.Pipe()
	servers := make(chan *transport.Conn)
	go func() { servers <- must(tcp.Server(ctx, there, cfg)) }()

	client := must(tcp.Client(ctx, here, cfg))
	defer client.Close()
	server := <-servers
	defer server.Close()
	greet(client, server)
	// Output: hello
}

func ExampleNewListener() {
	listener := must(tcp.NewListener(must(net.Listen("tcp", "127.0.0.1:0")), tcp.Config{}))
	defer listener.Close()
	fmt.Println(listener.Addr().Network())
	// Output: tcp
}

// With clients' certificates, a listener needs no secret.
func ExampleConfig() {
	authority := x509.NewCertPool()
	authority.AppendCertsFromPEM(must(os.ReadFile("ca.pem")))
	listener := must(tcp.Listen(":7471", tcp.Config{TLS: &tls.Config{
		Certificates: []tls.Certificate{must(tls.LoadX509KeyPair("cert.pem", "key.pem"))},
		ClientCAs:    authority,
		ClientAuth:   tls.RequireAndVerifyClientCert,
	}}))
	defer listener.Close()
}
