package access_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
)

// A program can ask about its own buffer before it hands it to a device.
func Example() {
	buf, err := unix.Mmap(-1, 0, 1<<20, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
	if err != nil {
		log.Fatal(err)
	}
	m, err := access.Query(uintptr(unsafe.Pointer(&buf[0])))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(m.Prot, m.Backing())
	fmt.Println("to send:", m.Check(access.ReadOnly))
	if refusal, ok := errors.AsType[*access.RefusalError](m.Check(access.ReadWrite)); ok {
		fmt.Println("to receive:", refusal.Reason)
	}
	// Output:
	// r-- shared memory
	// to send: <nil>
	// to receive: its protection forbids writing
}

// Flags are words in JSON and in logs.
func ExampleFlags_MarshalText() {
	text, err := json.Marshal(access.RemoteRead)
	if err != nil {
		log.Fatal(err)
	}
	var back access.Flags
	err = json.Unmarshal(text, &back)
	fmt.Println(string(text), back == access.RemoteRead, err)
	// Output: "remote-read" true <nil>
}
