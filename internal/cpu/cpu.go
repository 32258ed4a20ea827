// Package cpu has the few instructions that spinning on and copying shared memory
// need and Go does not offer.
package cpu

import "golang.org/x/sys/unix"

// Pause tells the processor that this is a spin loop.
func Pause()

// PrefetchForWrite starts to bring some 64-byte lines from p on, at least one,
// into this core's cache, ready for stores.
//
//go:noescape
func PrefetchForWrite(p *byte, lines int)

// FenceDevices keeps what follows behind this core's earlier loads and atomic operations, also as devices see it.
func FenceDevices()

// Yield offers this thread's core to another thread.
func Yield() {
	// It cannot fail, and a raw call keeps the processor from being handed off.
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
}
