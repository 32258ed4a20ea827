// Package safecopy copies memory that may vanish: a mapping whose file another
// process truncates raises SIGBUS, which would otherwise end the program.
package safecopy

import (
	"errors"
	"runtime/debug"

	"github.com/pinpool/pinpool/internal/cpu"
)

// ErrFault says that a copy met memory that it could not read or write.
var ErrFault = errors.New("transport: the buffer is not accessible: it was unmapped or protected, or its file was " +
	"truncated or its file system is full; keep a buffer mapped, and its file whole, until the request ends")

// fault is the panic that the runtime raises under SetPanicOnFault.
type fault interface{ Addr() uintptr }

// Copy is the built-in copy, with ErrFault in place of a crash.
func Copy(dst, src []byte) (err error) {
	defer End(Begin(), &err)
	copy(dst, src)
	return nil
}

// Append is the built-in append, with ErrFault in place of a crash.
func Append(dst, src []byte) (_ []byte, err error) {
	defer End(Begin(), &err)
	return append(dst, src...), nil
}

// CopyLarge is Copy for all or a piece of a large message of whole bytes. dst is at least as long as src.
func CopyLarge(dst, src []byte, whole int) (err error) {
	defer End(Begin(), &err)
	cpu.CopyLarge(dst, src, whole)
	return nil
}

// Begin and End guard the rest of a function, for one that cannot afford a call
// of Copy. Only a copy in it may fault, and what follows that is left out.
//
//	defer safecopy.End(safecopy.Begin(), &err)
func Begin() (before bool) { return debug.SetPanicOnFault(true) }

// End turns a fault since Begin into ErrFault. It must be deferred.
func End(before bool, err *error) {
	debug.SetPanicOnFault(before)
	if cause := recover(); cause != nil {
		if _, ok := cause.(fault); !ok {
			panic(cause)
		}
		*err = ErrFault
	}
}
