package main

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	testpb "google.golang.org/grpc/interop/grpc_testing"
)

// A caller exchanges messages of a size for as long as more, which counts them, says so.
type caller func(ctx context.Context, client testpb.TestServiceClient, size int32, more func() bool) error

func unary(ctx context.Context, client testpb.TestServiceClient, size int32, more func() bool) (err error) {
	request := &testpb.SimpleRequest{ResponseSize: size, Payload: &testpb.Payload{Body: make([]byte, size)}}
	for err == nil && more() {
		_, err = client.UnaryCall(ctx, request)
	}
	return err
}

func pingPong(ctx context.Context, client testpb.TestServiceClient, size int32, more func() bool) error {
	request := &testpb.StreamingOutputCallRequest{
		ResponseParameters: []*testpb.ResponseParameters{{Size: size}},
		Payload:            &testpb.Payload{Body: make([]byte, size)},
	}
	call, err := client.FullDuplexCall(ctx)
	for err == nil && more() {
		if err = call.Send(request); err == nil {
			_, err = call.Recv()
		}
	}
	return err
}

func upload(ctx context.Context, client testpb.TestServiceClient, size int32, more func() bool) error {
	request := &testpb.StreamingInputCallRequest{Payload: &testpb.Payload{Body: make([]byte, size)}}
	call, err := client.StreamingInputCall(ctx)
	for err == nil && more() {
		err = call.Send(request)
	}
	if err == nil {
		_, err = call.CloseAndRecv()
	}
	return err
}

func BenchmarkUnary(b *testing.B)    { compare(b, unary, 64, 64<<10, 1<<20) }
func BenchmarkPingPong(b *testing.B) { compare(b, pingPong, 64) }
func BenchmarkUpload(b *testing.B)   { compare(b, upload, 64, 64<<10) }

// compare takes turns over shared memory and over a Unix socket, and reports medians.
func compare(b *testing.B, call caller, sizes ...int32) {
	for _, size := range sizes {
		for _, callers := range []int{1, 32} {
			b.Run(fmt.Sprintf("size=%d/callers=%d", size, callers), func(b *testing.B) {
				shm, unix := testpb.NewTestServiceClient(connect(b, "shm")), testpb.NewTestServiceClient(connect(b, "unix"))
				var ours, theirs, ratios []float64
				for b.Loop() {
					x, y := turn(b, shm, call, size, callers), turn(b, unix, call, size, callers)
					ours, theirs, ratios = append(ours, x), append(theirs, y), append(ratios, x/y)
				}
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(median(ours), "msgs/s")
				b.ReportMetric(median(theirs), "unix-msgs/s")
				b.ReportMetric(median(ratios), "times-unix")
			})
		}
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// turn returns the messages a second of some callers that share a connection.
func turn(b *testing.B, client testpb.TestServiceClient, call caller, size int32, callers int) float64 {
	const length = 50 * time.Millisecond
	ctx, cancel := context.WithCancel(b.Context())
	defer cancel()
	var (
		messages atomic.Int64
		running  sync.WaitGroup
	)
	start := time.Now()
	more := func() bool { return time.Since(start) < length && messages.Add(1) > 0 }
	for range callers {
		running.Go(func() {
			if err := call(ctx, client, size, more); err != nil {
				b.Error(err)
			}
		})
	}
	running.Wait()
	return float64(messages.Load()) / time.Since(start).Seconds()
}
