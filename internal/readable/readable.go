// Package readable makes the names and errors in statistics come out as words in JSON.
package readable

import (
	"bytes"
	"fmt"
	"math"
	"strconv"
	"strings"
)

// Named is a small number that has a name.
type Named interface {
	~uint8 | ~uint16 | ~uint32
	fmt.Stringer
}

// Text is v's name, or its number where Parse would not know the name.
func Text[T Named](v T) []byte {
	var back T
	if name := []byte(v.String()); Parse(name, &back) == nil && back == v {
		return name
	}
	return strconv.AppendUint(nil, uint64(v), 10)
}

// Parse takes a name or a number, as text or as JSON.
func Parse[T Named](text []byte, into *T) error {
	word := strings.Trim(string(text), `"`)
	if n, err := strconv.ParseUint(word, 10, 32); err == nil && uint64(T(n)) == n {
		*into = T(n)
		return nil
	}
	for n := range math.MaxUint8 + 1 {
		if T(n).String() == word {
			*into = T(n)
			return nil
		}
	}
	if word == "null" {
		return nil
	}
	return fmt.Errorf("%q is no %T; give its name as String does, or its number", word, *into)
}

// ParseSet is Parse for bits, whose names may come in any order with "|" between them.
func ParseSet[T Named](text []byte, into *T) error {
	if string(text) == "null" {
		return nil
	}
	var set T
	for word := range bytes.SplitSeq(text, []byte("|")) {
		var member T
		if err := Parse(bytes.TrimSpace(word), &member); err != nil {
			return err
		}
		set |= member
	}
	*into = set
	return nil
}

type textError struct{ error }

func (e textError) Unwrap() error                { return e.error }
func (e textError) MarshalText() ([]byte, error) { return []byte(e.Error()), nil }

// Error wraps err, unless it is nil, so that it is encoded as its text.
func Error(err error) error {
	if err == nil {
		return nil
	}
	return textError{err}
}
