package cpu

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

const lineSize = 64

// copyUncached writes past the caches, which spares reading dst first.
func copyUncached(dst, src []byte) {
	head := copy(dst, src[:-uintptr(unsafe.Pointer(&dst[0]))%lineSize])
	lines := (len(src) - head) / lineSize
	streamLines(&dst[head], &src[head], lines)
	done := head + lines*lineSize
	copy(dst[done:], src[done:])
}

// streamLines copies at least one line to an aligned dst.
//
//go:noescape
func streamLines(dst, src *byte, lines int)

// linesAhead is how many lines of dst are on their way while CopyToShared writes one.
const linesAhead = 16

// CopyToShared copies src to dst, which is at least as long, and which another core has read
// since this one last wrote it. The built-in copy waits for each such line in turn.
func CopyToShared(dst, src []byte) {
	if lines := len(src) / lineSize; lines >= 2*linesAhead && cpu.X86.HasAVX2 {
		claimLines(&dst[:len(src)][0], &src[0], lines)
		dst, src = dst[lines*lineSize:], src[lines*lineSize:]
	}
	copy(dst, src)
}

// claimLines copies at least linesAhead lines.
//
//go:noescape
func claimLines(dst, src *byte, lines int)
