package cpu

// copyUncached has nothing to add here: these cores notice a long run of stores themselves.
func copyUncached(dst, src []byte) { copy(dst, src) }

// CopyToShared copies src to dst, which another core has read since this one last wrote it.
func CopyToShared(dst, src []byte) { copy(dst, src) }
