// Kvcache lends the blocks of a KV cache to readers, and takes them back safely when a
// lease runs out. It is an example of lists, windows and a queue.
//
//	kvcache own SOCKET
//	kvcache read SOCKET KEY...
//
// A reader sends the keys that it wants under a tag of its own. The owner pins their blocks,
// and answers with the id of a window over them. The reader reads that, and ends the
// lease with an empty message. If it is too slow, its read fails and it asks again.
package main

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"log"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/shm"
)

// A key names a block.
type key uint64

const (
	blockSize = 32 << 10
	maxKeys   = 1024 // of a request
)

// limits keeps every request small, so that receiving one never waits, and bounds what all readers can make the owner hold.
var limits = transport.Config{MaxMessageBytes: 8 * maxKeys, MaxConns: 512, MaxTotalUnexpectedBytes: 64 << 20}

func main() {
	log.SetFlags(0)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, args []string) error {
	switch {
	case len(args) == 2 && args[0] == "own":
		listener, err := shm.Listen(args[1], shm.Config{Config: limits})
		if err != nil {
			return err
		}
		defer listener.Close()
		return own(ctx, listener, 2048, time.Second)
	case len(args) > 2 && args[0] == "read":
		return read(ctx, args[1], args[2:])
	}
	return errors.New("usage: kvcache own SOCKET | read SOCKET KEY [KEY...]")
}

func read(ctx context.Context, socket string, words []string) error {
	keys, blocks := make([]key, len(words)), make([][]byte, len(words))
	for i, word := range words {
		n, err := strconv.ParseUint(word, 10, 64)
		if err != nil {
			return fmt.Errorf("a key is a whole number: %w", err)
		}
		keys[i], blocks[i] = key(n), make([]byte, blockSize)
	}
	conn, err := shm.Dial(ctx, socket, shm.Config{})
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if err := (&reader{conn: conn}).fetch(ctx, keys, blocks); err != nil {
		return err
	}
	for i, block := range blocks {
		fmt.Printf("%d\t%08x\n", keys[i], crc32.ChecksumIEEE(block))
	}
	return nil
}
