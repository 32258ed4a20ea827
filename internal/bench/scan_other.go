//go:build !amd64

package bench

import "bytes"

func hasZero(b []byte) bool { return bytes.IndexByte(b, 0) >= 0 }
