package transporttest

import (
	"bytes"
	"fmt"
	"math/rand/v2"
)

// noise is what every pattern repeats. Its length is prime, so that bytes which
// land a page or a frame away from their place do not match.
var noise = func() []byte {
	b := make([]byte, 65537)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

func phase(seed int) int { return int(uint64(seed) * 7919 % uint64(len(noise))) }

// Pattern returns bytes that depend on seed.
func Pattern(size, seed int) []byte { return Fill(make([]byte, size), seed) }

// Fill writes the pattern for seed into b, and returns b.
func Fill(b []byte, seed int) []byte {
	for done := copy(b, noise[phase(seed):]); done < len(b); {
		done += copy(b[done:], noise)
	}
	return b
}

// Verify says how b differs from Pattern(size, seed), if it does.
func Verify(b []byte, size, seed int) error {
	if len(b) != size {
		return fmt.Errorf("message %d has %d bytes, want %d", seed, len(b), size)
	}
	for done, want := 0, noise[phase(seed):]; done < size; want = noise {
		want = want[:min(len(want), size-done)]
		if !bytes.HasPrefix(b[done:], want) {
			for i := 0; b[done] == want[i]; i++ {
				done++
			}
			return fmt.Errorf("message %d is wrong from byte %d of %d", seed, done, size)
		}
		done += len(want)
	}
	return nil
}
