package main

import (
	"context"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/interop"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/pinpool/pinpool/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func TestCommands(t *testing.T) {
	ctx, path := patiently(t), filepath.Join(t.TempDir(), "socket")
	var out strings.Builder
	if err := run(ctx, []string{"check", path}, &out); err == nil || !strings.Contains(err.Error(), "nobody listens") {
		t.Errorf("without a server, check returns %v", err)
	}

	serving, stop := context.WithCancel(ctx)
	served := make(chan error)
	go func() { served <- run(serving, []string{"serve", path}, io.Discard) }()
	conn, err := newClient(path)
	must(t, err)
	defer conn.Close()
	_, err = healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{}, grpc.WaitForReady(true))
	if err == nil {
		err = run(ctx, []string{"check", path}, &out)
	}
	if err != nil || out.String() != "SERVING\n" {
		t.Errorf("check prints %q and returns %v", out.String(), err)
	}
	stop()
	must(t, <-served)
}

// TestInterop runs those of gRPC's cases that need no cloud account or load balancer. One that fails ends the process.
func TestInterop(t *testing.T) {
	conn := connect(t, "shm")
	client := testpb.NewTestServiceClient(conn)
	for name, run := range map[string]func(context.Context, testpb.TestServiceClient, ...grpc.CallOption){
		"empty_unary":                 interop.DoEmptyUnaryCall,
		"large_unary":                 interop.DoLargeUnaryCall,
		"client_streaming":            interop.DoClientStreaming,
		"server_streaming":            interop.DoServerStreaming,
		"ping_pong":                   interop.DoPingPong,
		"empty_stream":                interop.DoEmptyStream,
		"timeout_on_sleeping_server":  interop.DoTimeoutOnSleepingServer,
		"cancel_after_begin":          interop.DoCancelAfterBegin,
		"cancel_after_first_response": interop.DoCancelAfterFirstResponse,
		"custom_metadata":             interop.DoCustomMetadata,
		"status_code_and_message":     interop.DoStatusCodeAndMessage,
		"special_status_message":      interop.DoSpecialStatusMessage,
	} {
		t.Run(name, func(t *testing.T) { run(patiently(t), client) })
	}
	t.Run("unimplemented_method", func(t *testing.T) { interop.DoUnimplementedMethod(patiently(t), conn) })
	t.Run("unimplemented_service", func(t *testing.T) {
		interop.DoUnimplementedService(patiently(t), testpb.NewUnimplementedServiceClient(conn))
	})
}

// interopServer closes its output once it listens.
var interopServer = testenv.NewChild("interop server", func(args []string) error {
	listen := listen
	if args[0] == "unix" {
		listen = func(path string) (net.Listener, error) { return net.Listen("unix", path) }
	}
	listener, err := listen(args[1])
	if err != nil {
		return err
	}
	_ = os.Stdout.Close()
	server := grpc.NewServer()
	testpb.RegisterTestServiceServer(server, interop.NewTestServer())
	return server.Serve(listener)
})

// connect starts gRPC's test server in a process of its own. The network is "shm" or "unix".
func connect(t testing.TB, network string) *grpc.ClientConn {
	path := filepath.Join(t.TempDir(), "socket")
	cmd := interopServer.Command(t, testenv.Confinement{}, network, path)
	cmd.Stderr = os.Stderr
	out, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	_, err = io.Copy(io.Discard, out)
	must(t, err)

	var conn *grpc.ClientConn
	if network == "unix" {
		conn, err = grpc.NewClient("unix://"+path, grpc.WithTransportCredentials(insecure.NewCredentials()))
	} else {
		conn, err = newClient(path)
	}
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}
