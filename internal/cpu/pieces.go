package cpu

// Scattered pieces begin where no hardware prefetcher expects them, so copying them one
// after the other waits for each miss in turn. These copies ask for lines well ahead.

const (
	piecesAhead = 4
	// maxPrefetch is about how much of a piece it takes for the hardware to catch on.
	maxPrefetch = 512
)

// A PieceCopier copies pieces in order, each a few calls after it was given. The zero value is ready.
type PieceCopier struct {
	pending [piecesAhead]struct{ dst, src []byte }
	turn    uint
}

// Copy has src, which is not empty, copied to dst by Flush at the latest.
func (c *PieceCopier) Copy(dst, src []byte) {
	prefetchCopy(&dst[0], &src[0], min(len(src), maxPrefetch))
	p := &c.pending[c.turn%piecesAhead]
	copy(p.dst, p.src)
	p.dst, p.src = dst, src
	c.turn++
}

// Flush finishes the copies.
func (c *PieceCopier) Flush() {
	for i := range uint(piecesAhead) {
		p := &c.pending[(c.turn+i)%piecesAhead]
		copy(p.dst, p.src)
		p.src = nil
	}
}

// CopyStrided is Copy for count pieces of a length, at least one, that begin some bytes apart on each side.
func (c *PieceCopier) CopyStrided(dst []byte, dstStride int, src []byte, srcStride, count, length int) {
	dst, src = dst[:(count-1)*dstStride+length], src[:(count-1)*srcStride+length]
	if count > piecesAhead && (length == 4 || length == 8) { // the commonest elements of a grid
		c.Flush()
		copyWords(&dst[0], dstStride, &src[0], srcStride, count, length)
		return
	}
	for i := range count {
		c.Copy(dst[i*dstStride:], src[i*srcStride:][:length])
	}
}

// prefetchCopy asks for n bytes, at least one, of dst for writing and of src for reading.
//
//go:noescape
func prefetchCopy(dst, src *byte, n int)

// wordsAhead is how far copyWords asks ahead for the lines of dst. Loads overlap by themselves.
const wordsAhead = 16 //nolint:unused // the assembly uses it

// copyWords copies at least one word of 4 or 8 bytes.
//
//go:noescape
func copyWords(dst *byte, dstStride int, src *byte, srcStride, count, length int)
