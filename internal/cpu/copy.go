package cpu

const (
	// cachedPiece is below the size at which the built-in copy stops using the caches.
	cachedPiece = 256 << 10
	// maxCached is the largest copy whose source and result can hope to stay in them.
	maxCached = 2 << 20
	// minUncached has a whole line, wherever it begins.
	minUncached = 128
)

// CopyLarge copies src to dst, which is at least as long and does not overlap it. src is all or
// a piece of a message of whole bytes. From 1 MiB on it is up to twice as fast as the built-in copy.
func CopyLarge(dst, src []byte, whole int) {
	if whole > maxCached && len(src) >= minUncached {
		copyUncached(dst[:len(src)], src)
		return
	}
	for len(src) > 0 {
		n := copy(dst, src[:min(len(src), cachedPiece)])
		dst, src = dst[n:], src[n:]
	}
}
