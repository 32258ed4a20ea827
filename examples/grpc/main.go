// Grpc runs gRPC over shared memory. It serves gRPC's health service, and asks it.
//
//	grpc serve SOCKET
//	grpc check SOCKET
//
// Only listen and dial know of pinpool. For another link, replace package shm in them.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"syscall"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/pinpool/pinpool/transport/shm"
	"github.com/pinpool/pinpool/transport/stream"
)

func listen(path string) (net.Listener, error) {
	l, err := shm.Listen(path, shm.Config{})
	if err != nil {
		return nil, err
	}
	return stream.NewListener(l), nil
}

func dial(ctx context.Context, path string) (net.Conn, error) {
	c, err := shm.Dial(ctx, path, shm.Config{})
	if err != nil {
		return nil, err
	}
	return stream.New(c), nil
}

// newClient has gRPC pass the path to dial as it is. Package shm admits only this user, so there is no TLS.
func newClient(path string) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+path,
		grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
}

// serve returns when ctx has ended and the calls under way have finished.
func serve(ctx context.Context, path string) error {
	listener, err := listen(path)
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer())
	defer context.AfterFunc(ctx, server.GracefulStop)()
	return server.Serve(listener)
}

func check(ctx context.Context, path string, out io.Writer) error {
	conn, err := newClient(path)
	if err != nil {
		return err
	}
	defer conn.Close()
	reply, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{})
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(out, reply.GetStatus())
	return err
}

func run(ctx context.Context, args []string, out io.Writer) error {
	switch {
	case len(args) == 2 && args[0] == "serve":
		return serve(ctx, args[1])
	case len(args) == 2 && args[0] == "check":
		return check(ctx, args[1], out)
	}
	return errors.New("usage: grpc serve SOCKET | grpc check SOCKET")
}

func main() {
	log.SetFlags(0)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, os.Args[1:], os.Stdout); err != nil {
		log.Fatal(err)
	}
}
