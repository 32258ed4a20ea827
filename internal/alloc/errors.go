package alloc

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/pinpool/pinpool/internal/errkind"
	"github.com/pinpool/pinpool/rcache"
)

// The errors of every pool. Package mpool documents them.
var (
	ErrClosed    = errkind.New("mpool: use of a closed pool, device or importer", fs.ErrClosed)
	ErrExhausted = errors.New("mpool: out of memory")
	ErrTooLarge  = errors.New("mpool: buffer is larger than the pool")
	ErrInUse     = errors.New("mpool: closed with buffers still in use")
)

// Full marks an error of a Source as a lack of resources: the allocator releases its idle chunks and asks again,
// for less if less will do. If that fails too, the caller gets an error that matches both ErrExhausted and cause.
func Full(cause error) error { return &fullError{cause} }

type fullError struct{ error }

func (e *fullError) Unwrap() error { return e.error }

type exhaustedError struct {
	need            int
	reserved, limit int64
	cause           error // the source's, or what set the default limit; else nil
}

func (e *exhaustedError) Error() string {
	figures := fmt.Sprintf("%v: %d bytes needed, and chunks with buffers in use hold %d", ErrExhausted, e.need, e.reserved)
	if e.cause != nil {
		return fmt.Sprintf("%s: %v", figures, e.cause)
	}
	return fmt.Sprintf("%s of the %d allowed; free buffers, use AllocWait or raise MaxBytes", figures, e.limit)
}

// hopeless reports whether the source makes no such chunk, or cannot register one, whatever is freed.
func (e *exhaustedError) hopeless() bool {
	return errors.Is(e.cause, errNeverFits) || errors.Is(e.cause, rcache.ErrTooLarge)
}

func (e *exhaustedError) Is(target error) bool { return target == ErrExhausted }
func (e *exhaustedError) Unwrap() error        { return e.cause }
