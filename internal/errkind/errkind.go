// Package errkind makes sentinel errors that also match a more general one,
// such as [io/fs.ErrClosed], without repeating its text.
package errkind

// New returns an error that reads as text and matches kind.
func New(text string, kind error) error { return &kindOf{text, kind} }

type kindOf struct {
	text string
	kind error
}

func (e *kindOf) Error() string { return e.text }
func (e *kindOf) Unwrap() error { return e.kind }
