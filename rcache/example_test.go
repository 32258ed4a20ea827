package rcache_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log"
	"maps"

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

// Under a lock, take only a hit, and leave registering until the lock is released.
func ExampleCache_TryAcquire() {
	cache, err := rcache.New(card{}, rcache.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer cache.Close()

	buf := make([]byte, 1<<20)
	for range 2 {
		h, hit := cache.TryAcquire(buf, access.ReadOnly)
		fmt.Println("hit:", hit)
		if !hit {
			if h, err = cache.Acquire(buf, access.ReadOnly); err != nil {
				log.Fatal(err)
			}
		}
		h.Release()
	}
	// Output:
	// hit: false
	// register read-only
	// hit: true
	// deregister 42
}

// A stale handle can be acquired again, unless its buffer is gone.
func ExampleHandle_Unmapped() {
	cache, err := rcache.New(card{}, rcache.Config{WholeDeclared: true})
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
	block := arena[:4096]
	h, err := cache.Acquire(block, access.ReadOnly)
	if err != nil {
		log.Fatal(err)
	}
	defer h.Release()

	undeclare()
	fmt.Println(h.Stale(), h.Unmapped(block))
	// Output:
	// register read-only
	// true true
	// deregister 42
}

// Handles that are kept for many sends are checked before each.
func ExampleHandles() {
	cache, err := rcache.New(card{}, rcache.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer cache.Close()

	buf := make([]byte, 1<<20)
	var handles rcache.Handles[uint32]
	if err := cache.AcquireAll(&handles, [][]byte{buf[:100], buf[200:300]}, access.ReadOnly, 4096); err != nil {
		log.Fatal(err)
	}
	defer handles.Release()
	fmt.Println(len(handles.All()), handles.Index(1), handles.Stale())
	// Output:
	// register read-only
	// 1 0 false
	// deregister 42
}

// Reasons and rights are words in JSON and in logs.
func ExampleReason_MarshalText() {
	uncached := map[rcache.Reason]int{rcache.ReasonFilesystem: 3, rcache.ReasonProgramBreak: 2, rcache.ReasonGoRuntime: 1}
	text, err := json.Marshal(uncached)
	if err != nil {
		log.Fatal(err)
	}
	var back map[rcache.Reason]int
	err = json.Unmarshal(text, &back)
	fmt.Println(bytes.Contains(text, []byte(rcache.ReasonFilesystem.String())), maps.Equal(back, uncached), err)
	// Output: true true <nil>
}
