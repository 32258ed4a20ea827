package link

import "github.com/pinpool/pinpool/internal/readable"

// MarshalText gives the name, as in JSON and logs.
func (p Path) MarshalText() ([]byte, error) { return readable.Text(p), nil }

// UnmarshalText takes a name or a number.
func (p *Path) UnmarshalText(text []byte) error { return readable.ParseSet(text, p) }

// UnmarshalJSON takes a name or a number.
func (p *Path) UnmarshalJSON(text []byte) error { return readable.ParseSet(text, p) }
