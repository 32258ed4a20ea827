package rcache_test

import (
	"fmt"
	"log"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/rcache"
)

// card stands for your device.
type card struct{}

func (card) Register(_ rcache.Region, flags access.Flags) (uint32, error) {
	fmt.Println("register", flags)
	return 42, nil
}

func (card) Deregister(key uint32) error {
	fmt.Println("deregister", key)
	return nil
}

func Example() {
	cache, err := rcache.New(card{}, rcache.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer cache.Close()

	buf := make([]byte, 1<<20)
	for range 3 {
		h, err := cache.Acquire(buf, access.ReadOnly)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println("send with key", h.Key())
		h.Release()
	}
	// Output:
	// register read-only
	// send with key 42
	// send with key 42
	// send with key 42
	// deregister 42
}

func ExampleDeclare() {
	cache, err := rcache.New(card{}, rcache.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer cache.Close()

	arena, err := unix.Mmap(-1, 0, 1<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON)
	if err != nil {
		log.Fatal(err)
	}
	defer unix.Munmap(arena) //nolint:errcheck // nothing is left to do about it
	undeclare, err := rcache.Declare(rcache.RangeOf(arena))
	if err != nil {
		log.Fatal(err)
	}
	defer undeclare() // before the arena is unmapped

	for range 1000 {
		h, err := cache.Acquire(arena, access.ReadWrite)
		if err != nil {
			log.Fatal(err)
		}
		h.Release()
	}
	fmt.Println(cache.Stats().Hits, "hits")
	// Output:
	// register local-write
	// 999 hits
	// deregister 42
}

// Blocks of one buffer share a registration, if they lie close enough.
func ExampleCache_AcquireAll() {
	cache, err := rcache.New(card{}, rcache.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer cache.Close()

	buf := make([]byte, 1<<20)
	blocks := [][]byte{buf[512<<10:][:4096], buf[:4096], buf[300<<10:][:4096]}
	var handles rcache.Handles[uint32]
	if err := cache.AcquireAll(&handles, blocks, access.ReadOnly, 1<<20); err != nil {
		log.Fatal(err)
	}
	defer handles.Release()
	for i := range blocks {
		fmt.Println("block", i, "has key", handles.Key(i))
	}
	// Output:
	// register read-only
	// block 0 has key 42
	// block 1 has key 42
	// block 2 has key 42
	// deregister 42
}
