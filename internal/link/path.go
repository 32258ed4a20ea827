package link

import (
	"fmt"
	"strings"
)

// Path is the way a message travels. Each is one bit, so a Path can also be a set.
type Path uint16

// The paths, which package transport documents. Their values are part of the wire format.
const (
	Eager Path = 1 << iota
	Mapped
	CrossMemory
	Pipelined
	RDMARead
	DeviceIPC
	Staged
	RDMAWrite

	AllPaths Path = 1<<iota - 1
)

var pathNames = [...]string{"eager", "mapped", "cross-memory", "pipelined", "rdma-read", "device-ipc", "staged", "rdma-write"}

// Single reports whether p is exactly one known path.
func (p Path) Single() bool { return p != 0 && p&(p-1) == 0 && p&^AllPaths == 0 }

// String names the path, or the paths of a set.
func (p Path) String() string {
	if p == 0 {
		return "none"
	}
	var names []string
	for i, name := range pathNames {
		if p&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	if unknown := p &^ AllPaths; unknown != 0 {
		names = append(names, fmt.Sprintf("%#x", uint16(unknown)))
	}
	return strings.Join(names, "|")
}
