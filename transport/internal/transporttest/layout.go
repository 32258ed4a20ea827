package transporttest

import (
	"bytes"
	"fmt"
	"math/rand/v2"

	"github.com/pinpool/pinpool/transport"
)

// A Layout is a Buf, and a plain account of where its bytes lie.
type Layout struct {
	transport.Buf
	Pieces [][]byte
}

// Fill writes the pattern for seed into the pieces.
func (l Layout) Fill(seed int) Layout {
	rest := Pattern(l.Len(), seed)
	for _, piece := range l.Pieces {
		rest = rest[copy(piece, rest):]
	}
	return l
}

// Verify says how the pieces differ from Pattern(size, seed), if they do.
func (l Layout) Verify(size, seed int) error {
	return Verify(bytes.Join(l.Pieces, nil)[:size], size, seed)
}

// A cut lays size bytes out in memory, which has roomFor that many.
type cut func(memory []byte, size int) Layout

func roomFor(size int) int { return 4*size + 8192 }

var cuts = map[string]cut{
	"contiguous": func(memory []byte, size int) Layout { return joined(memory[3:][:size]) },
	"blocks":     func(memory []byte, size int) Layout { return Blocks(memory, size, 4096) },
	"crumbs":     func(memory []byte, size int) Layout { return Blocks(memory, size, 13) },
	"rows":       func(memory []byte, size int) Layout { return strided(memory, size, 1000) },
	"column":     func(memory []byte, size int) Layout { return strided(memory, size, 8) },
	"slices of a list": func(memory []byte, size int) Layout {
		const margin = 7
		whole, half := Blocks(memory, size+2*margin, 700), size/2
		return Layout{
			transport.List([]transport.Buf{whole.Slice(margin+half, size-half), {}, whole.Slice(margin, half)}),
			append(whole.extent(margin+half, size-half), whole.extent(margin, half)...),
		}
	},
}

func joined(pieces ...[]byte) Layout {
	parts := make([]transport.Buf, len(pieces))
	for i, piece := range pieces {
		parts[i] = transport.Bytes(piece)
	}
	return Layout{transport.List(parts), pieces}
}

// Blocks lays size bytes out in blocks that are shuffled, and have gaps between them.
func Blocks(memory []byte, size, block int) Layout {
	count := (size + block - 1) / block
	pieces := make([][]byte, count)
	for i, place := range rand.New(rand.NewPCG(uint64(size), uint64(block))).Perm(count) {
		pieces[i] = memory[place*2*block:][:min(block, size-i*block)]
	}
	return joined(pieces...)
}

// strided ends with a shorter piece, if length does not divide size.
func strided(memory []byte, size, length int) Layout {
	count, stride := size/length, 3*length
	var l Layout
	for i := range count + 1 {
		l.Pieces = append(l.Pieces, memory[i*stride:][:min(length, size-i*length)])
	}
	l.Buf = transport.List([]transport.Buf{transport.Strided(transport.Bytes(memory), count, length, stride), transport.Bytes(l.Pieces[count])})
	return l
}

// extent returns the pieces that hold some of l's bytes.
func (l Layout) extent(offset, length int) (pieces [][]byte) {
	for _, piece := range l.Pieces {
		if from, to := max(offset, 0), min(offset+length, len(piece)); from < to {
			pieces = append(pieces, piece[from:to])
		}
		offset -= len(piece)
	}
	return pieces
}

// Extents returns the bytes that some extents of l name.
func (l Layout) Extents(extents []transport.Extent) (named Layout) {
	for _, e := range extents {
		named.Pieces = append(named.Pieces, l.extent(e.Offset, e.Len)...)
	}
	return joined(named.Pieces...)
}

// onlyPiecesChanged clears the pieces, and reports a byte of memory that is not zero then.
func (l Layout) onlyPiecesChanged(memory []byte) error {
	for _, piece := range l.Pieces {
		clear(piece)
	}
	if rest := bytes.TrimLeft(memory, "\x00"); len(rest) > 0 {
		return fmt.Errorf("byte %d was written, which lies between the pieces", len(memory)-len(rest))
	}
	return nil
}

// blank returns zeroed memory with roomFor size bytes.
func (f *Fixture) blank(kind Kind, size int) []byte {
	memory := f.Buffer(kind, roomFor(size), 0).Bytes
	clear(memory)
	return memory
}
