package main

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/shm"
)

const slots = 16

// start runs an owner, and returns a function that connects a reader to it.
func start(t *testing.T, term time.Duration) (connect func() *reader) {
	listener, err := shm.Listen(filepath.Join(t.TempDir(), "kv"), shm.Config{Config: limits})
	if err != nil {
		t.Fatal(err)
	}
	ended := make(chan error)
	go func() { ended <- own(t.Context(), listener, slots, term) }()
	t.Cleanup(func() {
		if err := errors.Join(<-ended, listener.Close()); err != nil {
			t.Errorf("the owner ends with: %v", err)
		}
	})
	return func() *reader {
		conn, err := shm.Dial(t.Context(), listener.Addr().String(), shm.Config{})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		return &reader{conn: conn}
	}
}

func keysFrom(first key, count int) (keys []key, blocks [][]byte) {
	for i := range key(count) {
		keys, blocks = append(keys, first+i), append(blocks, make([]byte, blockSize))
	}
	return keys, blocks
}

func fetchAndCheck(t *testing.T, r *reader, first key, count int) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	keys, blocks := keysFrom(first, count)
	if err := r.fetch(ctx, keys, blocks); err != nil {
		t.Error(err)
	}
	want := make([]byte, blockSize)
	for i, k := range keys {
		if compute(k, want); !bytes.Equal(blocks[i], want) {
			t.Errorf("block %d has other bytes", k)
		}
	}
}

func TestReadersCompeteForFewSlots(t *testing.T) {
	connect := start(t, 5*time.Millisecond)
	var readers sync.WaitGroup
	for range 6 {
		r := connect()
		readers.Go(func() {
			for range 30 {
				fetchAndCheck(t, r, rand.N[key](100), 1+rand.N(slots/2))
			}
		})
	}
	readers.Wait()
}

func TestALateReaderGetsNoReusedBlock(t *testing.T) {
	connect := start(t, 50*time.Millisecond)
	late := connect()
	keys, blocks := keysFrom(0, slots)
	window, err := late.lease(t.Context(), 1, keys)
	if err != nil {
		t.Fatal(err)
	}
	fetchAndCheck(t, connect(), 100, slots) // which needs every slot, and so waits for the lease's end
	if err := late.read(t.Context(), window, blocks); !errors.Is(err, transport.ErrRevoked) {
		t.Errorf("the late read ends with %v", err)
	}
}
