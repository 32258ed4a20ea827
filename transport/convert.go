package transport

import (
	"unsafe"

	"github.com/pinpool/pinpool/internal/scatter"
	"github.com/pinpool/pinpool/transport/internal/engine"
)

// The public types have the layouts of the engine's. Converting a slice element
// by element would allocate, and take as long as moving a small piece does.

func partsOf(parts []Buf) []engine.Buf {
	if len(parts) == 0 {
		return nil
	}
	return unsafe.Slice(&parts[0].b, len(parts))
}

func extentsOf(extents []Extent) []scatter.Extent {
	return unsafe.Slice((*scatter.Extent)(unsafe.SliceData(extents)), len(extents))
}
