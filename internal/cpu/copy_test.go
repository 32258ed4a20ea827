package cpu

import (
	"bytes"
	"crypto/rand"
	"testing"
)

func TestCopyLargeCopiesExactlyItsBytes(t *testing.T) {
	source := make([]byte, maxCached+4096)
	_, _ = rand.Read(source)
	for _, n := range []int{0, 1, cachedPiece + 1, maxCached, maxCached + 1, maxCached + 64, maxCached + 1000} {
		for _, offset := range []int{0, 1, 63} {
			src := source[offset/2:][:n]
			got, want := make([]byte, n+256), make([]byte, n+256)
			CopyLarge(got[offset:], src, n)
			copy(want[offset:], src)
			if !bytes.Equal(got, want) {
				t.Errorf("%d bytes at offset %d differ from the built-in copy", n, offset)
			}
		}
	}
}

func TestPiecesAreCopiedExactly(t *testing.T) {
	source := make([]byte, 20_000)
	_, _ = rand.Read(source)
	for name, copyPiece := range map[string]func(dst, src []byte){
		"CopyToShared": CopyToShared,
		"CopyLarge":    func(dst, src []byte) { CopyLarge(dst, src, maxCached+1) },
	} {
		for _, n := range []int{0, 1, 64, 127, 128, 129, 2047, 2048, 2049, 16384, 16384 + 63} {
			for _, offset := range []int{0, 1, 63} {
				got, want := make([]byte, n+256), make([]byte, n+256)
				copyPiece(got[offset:], source[offset/2:][:n])
				copy(want[offset:], source[offset/2:][:n])
				if !bytes.Equal(got, want) {
					t.Errorf("%s of %d bytes at offset %d differs from the built-in copy", name, n, offset)
				}
			}
		}
	}
}

func TestStridedPiecesAreCopiedExactlyAndInOrder(t *testing.T) {
	source := make([]byte, 40_000)
	_, _ = rand.Read(source)
	for _, length := range []int{1, 4, 8, 9, 700} {
		for _, gaps := range [][2]int{{0, 8}, {8, 0}, {3, 100}, {100, 0}} {
			for count := 1; count < 30; count++ {
				got, want := make([]byte, len(source)), make([]byte, len(source))
				var pieces PieceCopier
				pieces.Copy(got, source[50:][:2]) // which the first piece overwrites
				copy(want, source[50:][:2])
				pieces.CopyStrided(got[1:], length+gaps[0], source, length+gaps[1], count, length)
				for i := range count {
					copy(want[1+i*(length+gaps[0]):], source[i*(length+gaps[1]):][:length])
				}
				if pieces.Flush(); !bytes.Equal(got, want) {
					t.Fatalf("%d pieces of %d bytes, with the gaps %v, differ from the built-in copy", count, length, gaps)
				}
			}
		}
	}
}
