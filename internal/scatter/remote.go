package scatter

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"

	"github.com/pinpool/pinpool/internal/goheap"
)

// A Remote is another process's List.
type Remote struct {
	Shape
	Places []Place // by part
}

// A Place is where a part begins.
type Place struct {
	Addr uint64
	Key  uint32 // with which a lane reaches it
}

// Plus is the place that lies some bytes further.
func (p Place) Plus(offset int) Place { return Place{p.Addr + uint64(offset), p.Key} }

// On the wire a part is its address, its key and its length. A length of 0
// stands for three more words: the number of pieces, their length and their stride.
const (
	recordSize = 16
	longSize   = 24
)

var wire = binary.LittleEndian

// Append appends what a peer makes a Remote of. keys has one for each part, or is nil for those of the Places.
func (l *List) Append(dst []byte, keys []uint32) []byte {
	dst = slices.Grow(dst, len(l.parts)*recordSize)
	done := 0
	if len(l.Places) > 0 && keys == nil {
		done = putShort(dst[len(dst):cap(dst)], l.parts, l.Places)
	}
	dst = dst[:len(dst)+done*recordSize]
	for i, start := done, l.start(done); i < len(l.parts); i++ {
		var at Place
		if len(l.Places) > 0 {
			at = l.Places[i]
		} else {
			at.Addr = uint64(goheap.Address(l.Parts[i]))
		}
		if keys != nil {
			at.Key = keys[i]
		}
		p := &l.parts[i]
		count, length := 1, p.end-start
		dst, start = wire.AppendUint64(dst, at.Addr), p.end
		if p.stride == 0 && length <= math.MaxUint32 {
			dst = wire.AppendUint64(dst, uint64(at.Key)|uint64(length)<<32)
			continue
		}
		if p.stride != 0 {
			count, length = length/p.length, p.length
		}
		for _, word := range [...]int{int(at.Key), count, length, p.stride} {
			dst = wire.AppendUint64(dst, uint64(word))
		}
	}
	return dst
}

// putShort is the short way for a GPU's blocks. It stops at a part that needs a long record, and returns its index.
func putShort(dst []byte, parts []part, places []Place) int {
	start := 0
	places = places[:len(parts)]
	for i := range parts {
		length := parts[i].end - start
		if start = parts[i].end; parts[i].stride != 0 || length > math.MaxUint32 {
			return i
		}
		record := dst[i*recordSize : (i+1)*recordSize : (i+1)*recordSize]
		wire.PutUint64(record, places[i].Addr)
		wire.PutUint64(record[8:], uint64(places[i].Key)|uint64(length)<<32)
	}
	return len(parts)
}

var errMalformed = errors.New("a list whose parts are malformed, too many, or do not add up to its length")

// Parse sets r to a list of size bytes, from what Append gave.
func (r *Remote) Parse(b []byte, size int) error {
	r.reset()
	r.Places = r.Places[:0]
	for len(b) > 0 {
		rest := r.parseLong(r.parseShort(b, size), size)
		if len(rest) == len(b) {
			return errMalformed
		}
		b = rest
	}
	if r.Len() != size {
		return errMalformed
	}
	return nil
}

// parseLong adds one part if b begins with a sound long record, and returns the rest of b.
func (r *Remote) parseLong(b []byte, size int) []byte {
	if len(b) < recordSize+longSize || wire.Uint32(b[12:]) != 0 || r.Count() == MaxParts {
		return b
	}
	place, count, length, stride := placeAt(b), int(wire.Uint64(b[16:])), int(wire.Uint64(b[24:])), int(wire.Uint64(b[32:]))
	if _, ok := Reach(count, length, stride, place.room()); !ok || count*length > size-r.Len() {
		return b
	}
	r.Places = append(r.Places, place)
	r.add(count, length, stride)
	return b[recordSize+longSize:]
}

// parseShort adds parts until a record is long or bad, and returns the rest of b.
func (r *Remote) parseShort(b []byte, size int) []byte {
	most, end, n := min(len(b)/recordSize, MaxParts-r.Count()), r.Len(), 0
	r.Places, r.parts = slices.Grow(r.Places, most), slices.Grow(r.parts, most)
	places, parts := r.Places[len(r.Places):][:most], r.parts[len(r.parts):][:most]
	for ; n < most; n++ {
		record := b[n*recordSize:][:recordSize]
		place, length := placeAt(record), int(wire.Uint32(record[12:]))
		if length == 0 || length > place.room() || length > size-end {
			break
		}
		end += length
		places[n], parts[n] = place, part{end: end}
	}
	r.Places, r.parts, r.pieces = r.Places[:len(r.Places)+n], r.parts[:len(r.parts)+n], r.pieces+n
	return b[n*recordSize:]
}

func placeAt(record []byte) Place { return Place{wire.Uint64(record), wire.Uint32(record[8:])} }

// room is how many bytes can follow p. No process has an address above 2^63, and below it no sum overflows.
func (p Place) room() int { return math.MaxInt - int(p.Addr) }
