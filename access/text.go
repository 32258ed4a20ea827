package access

import "github.com/pinpool/pinpool/internal/readable"

// MarshalText gives the name, as in JSON and logs.
func (f Flags) MarshalText() ([]byte, error) { return readable.Text(f), nil }

// UnmarshalText takes a name or a number.
func (f *Flags) UnmarshalText(text []byte) error { return readable.ParseSet(text, f) }

// UnmarshalJSON takes a name or a number.
func (f *Flags) UnmarshalJSON(text []byte) error { return readable.ParseSet(text, f) }
