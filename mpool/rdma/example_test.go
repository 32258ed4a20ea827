package rdma_test

import (
	"fmt"
	"log"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/mpool/rdma"
)

func Example() {
	device, err := rdma.Open("", rdma.Config{})
	if err != nil {
		log.Fatal(err) // says what is missing, and what to do about it
	}
	defer device.Close()

	// A pool's buffers are registered already.
	pool, err := rdma.NewPool(device, rdma.PoolConfig{})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	buffer, err := pool.Alloc(64 << 10)
	if err != nil {
		log.Fatal(err)
	}
	defer buffer.Free()
	fmt.Println("post a receive with the key", buffer.MR().LKey())

	// Any other memory goes through the cache.
	block := make([]byte, 1<<20)
	handle, err := device.Cache().Acquire(block, access.RemoteRead)
	if err != nil {
		log.Fatal(err)
	}
	defer handle.Release()
	fmt.Println("let the peer read with the key", handle.Key().RKey())
}

func ExampleList() {
	for _, device := range rdma.List() {
		for _, port := range device.Ports {
			fmt.Println(device.Name, port.Number, port.LinkLayer, port.State)
		}
	}
}

func ExamplePort_Gbps() {
	fmt.Println(rdma.Port{Rate: "400 Gb/sec (4X NDR)"}.Gbps())
	// Output: 400
}

// List the partitions that a verbs connection could use.
func ExamplePort_PKeys() {
	for _, device := range rdma.List() {
		if !device.RC {
			continue
		}
		for _, port := range device.Ports {
			for index, key := range port.PKeys() {
				fmt.Printf("%s port %d: %#x at %d\n", device.Name, port.Number, key, index)
			}
		}
	}
}

func ExampleDevice_Config() {
	device, err := rdma.Open("", rdma.Config{RelaxedOrdering: true})
	if err != nil {
		log.Fatal(err)
	}
	defer device.Close()
	fmt.Println(device.Config().RelaxedOrdering)
}
