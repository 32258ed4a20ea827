package transport

import (
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/transport/internal/engine"
)

// Buf is the memory of a request: host bytes or device memory. The zero value
// is an empty buffer.
type Buf struct{ b engine.Buf }

// DeviceMemory is GPU memory from package mpool/cuda, whose types are its only implementations.
type DeviceMemory = link.DeviceMemory

// Bytes returns a Buf for host memory of any kind.
func Bytes(b []byte) Buf { return Buf{engine.Buf{Host: b}} }

// Device returns a Buf for GPU memory.
func Device(m DeviceMemory) Buf { return Buf{engine.Buf{Device: m}} }

// Len is the buffer's size in bytes.
func (b Buf) Len() int { return b.b.Len() }
