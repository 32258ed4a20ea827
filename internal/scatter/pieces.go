package scatter

import "slices"

// A Piece is Len contiguous bytes at a Place.
type Piece struct {
	Place
	Len int
}

// AppendPieces moves past the next stretches, at most so many, and appends them. places has one for each part.
func (c *Cursor) AppendPieces(pieces []Piece, places []Place, most int) []Piece {
	for most += len(pieces); c.Len > 0 && len(pieces) < most; c.load() {
		pieces = append(pieces, Piece{places[c.Part].Plus(c.Offset), c.Len})
		if c.shape == nil {
			pieces = c.appendExtents(pieces, places[0], most)
		} else if c.next == c.shape.parts[c.Part].end {
			pieces = c.appendParts(pieces, places, most)
		}
	}
	return pieces
}

// appendExtents and appendParts are the short ways for what usually follows.
func (c *Cursor) appendExtents(pieces []Piece, whole Place, most int) []Piece {
	n := min(len(c.extents), most-len(pieces))
	for _, e := range c.extents[:n] {
		if e.Len > 0 {
			pieces = append(pieces, Piece{whole.Plus(e.Offset), e.Len})
		}
	}
	c.extents = c.extents[n:]
	return pieces
}

func (c *Cursor) appendParts(pieces []Piece, places []Place, most int) []Piece {
	parts, next, end := c.shape.parts[c.Part+1:], c.next, c.end
	parts = parts[:min(len(parts), most-len(pieces))]
	places = places[c.Part+1:][:len(parts)]
	pieces = slices.Grow(pieces, len(parts))
	room, n := pieces[len(pieces):][:len(parts)], 0
	for ; n < len(parts) && parts[n].stride == 0 && parts[n].end <= end; n++ {
		room[n], next = Piece{places[n], parts[n].end - next}, parts[n].end
	}
	c.Part, c.next = c.Part+n, next
	return pieces[:len(pieces)+n]
}
