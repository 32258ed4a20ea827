package rcache

import "github.com/pinpool/pinpool/internal/readable"

// MarshalText gives the name, as in JSON and logs.
func (r Reason) MarshalText() ([]byte, error) { return readable.Text(r), nil }

// UnmarshalText takes a name or a number.
func (r *Reason) UnmarshalText(text []byte) error { return readable.Parse(text, r) }

// UnmarshalJSON takes a name or a number.
func (r *Reason) UnmarshalJSON(text []byte) error { return readable.Parse(text, r) }
