package alloc

import (
	"cmp"
	"fmt"
	"math"
)

// Defaults and bounds of a Config.
const (
	DefaultMaxBytes  = 1 << 30
	DefaultChunkSize = 4 << 20
	MinAlignment     = 64
	MaxAlignment     = 2 << 20

	// maxGrownChunk bounds the pause of the Alloc that makes a chunk, and the memory that one buffer can keep.
	maxGrownChunk = 1 << 30
)

// Config sizes an Allocator. Zero fields take their defaults.
type Config struct {
	MaxBytes  int64 // limit on the sum of all chunks
	ChunkSize int   // size of a chunk, unless a block needs more or the limit leaves less; by default they grow
	Alignment int   // of every block; a power of two

	// What the source is like.
	Granule    int // chunks are multiples of this where the limit allows; the source's page size
	FirstChunk int // the size that default chunks grow from
	MaxChunk   int // the largest chunk that is made unless a block needs more

	limitedBy error                  // what has lowered the default MaxBytes, if anything
	ample     func() int             // if set, the size beyond which a chunk would now get worse pages
	fits      func(size int64) error // if set, says why so much more cannot be had now
}

// withDefaults leaves the least size of a chunk in ChunkSize, and the size that they grow to in MaxChunk.
func (c Config) withDefaults() (Config, error) {
	switch {
	case c.Alignment < 0 || c.Alignment > MaxAlignment || c.Alignment&(c.Alignment-1) != 0:
		return c, fmt.Errorf("mpool: Alignment is %d; use a power of two up to %d", c.Alignment, MaxAlignment)
	case c.ChunkSize < 0:
		return c, fmt.Errorf("mpool: ChunkSize is %d; use a positive size, or 0 for the default", c.ChunkSize)
	case c.MaxBytes != 0 && c.MaxBytes < int64(c.grain()):
		return c, fmt.Errorf("mpool: MaxBytes is %d; use at least %d, or 0 for the default", c.MaxBytes, c.grain())
	}
	c.Alignment = max(c.Alignment, MinAlignment)
	c.Granule = max(c.Granule, c.grain())
	// Half the range of an int leaves room to round any admitted size up.
	c.MaxBytes = min(cmp.Or(c.MaxBytes, DefaultMaxBytes), math.MaxInt/2)
	largest := min(cmp.Or(c.MaxChunk, math.MaxInt), c.capacity())
	c.MaxChunk = min(cmp.Or(c.ChunkSize, maxGrownChunk), largest)
	c.ChunkSize = roundUp(min(cmp.Or(c.ChunkSize, c.FirstChunk, DefaultChunkSize), largest), c.Granule)
	return c, nil
}

// grain is the unit in which spans are cut.
func (c Config) grain() int { return max(pageSize, c.Alignment) }

// capacity is MaxBytes in whole grains, rounded up so that a block of MaxBytes fits.
func (c Config) capacity() int { return roundUp(int(c.MaxBytes), c.grain()) }
