package bench

import "testing"

func TestHasZeroSeesEveryByte(t *testing.T) {
	b := make([]byte, 2*128+50)
	if paint(b); hasZero(b) || hasZero(nil) {
		t.Fatal("a zero is found where there is none")
	}
	for i := range b {
		if b[i] = 0; !hasZero(b) {
			t.Errorf("the zero at %d is missed", i)
		}
		paint(b)
	}
}
