package bench

import (
	"bytes"

	"golang.org/x/sys/cpu"
)

// hasZero reads all of b as fast as the memchr of the peers' programs does. bytes.IndexByte takes
// up to twice as long, which would be charged to the transport.
func hasZero(b []byte) bool {
	const block = 128
	if whole := len(b) &^ (block - 1); whole > 0 && cpu.X86.HasAVX2 {
		if blocksHaveZero(&b[0], whole) {
			return true
		}
		b = b[whole:]
	}
	return bytes.IndexByte(b, 0) >= 0
}

//go:noescape
func blocksHaveZero(p *byte, n int) bool
