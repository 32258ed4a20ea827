package rcache

import (
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/pinpool/pinpool/access"
)

func TestRightsGiveBackTheirFlags(t *testing.T) {
	for flags := access.Flags(0); flags.Valid(); flags++ {
		if r := rightsOf(flags.Normalize()); r.flags() != flags.Normalize() || !r.serve(flags) {
			t.Errorf("%v became %v", flags, r.flags())
		}
	}
}

func TestEntryFillsTwoCacheLines(t *testing.T) {
	var e entry[uintptr]
	if size, hot := unsafe.Sizeof(e), unsafe.Offsetof(e.span)+16; size != 128 || hot > 64 {
		t.Errorf("an entry has %d bytes, of which a hit reads the first %d", size, hot)
	}
}

// A hit that the index misses still works, but takes the lock.
func TestIndexFindsExactlyItsEntries(t *testing.T) {
	var (
		x       index[int]
		entries []*entry[int]
		random  = rand.New(rand.NewPCG(1, 2))
	)
	x.init()
	for addr := uintptr(1); len(entries) < 5000; {
		e := &entry[int]{rights: rightsOf(access.ReadOnly)}
		e.span.Start, e.span.End = addr, addr+1+uintptr(random.IntN(1<<random.IntN(30)))
		addr, entries = e.span.End, append(entries, e)
		x.add(e)
	}
	for i := 0; i < len(entries); i += 2 {
		x.remove(entries[i])
	}
	for i, e := range entries {
		for _, r := range []Range{e.bytes(), {e.span.Start, 1}, {e.span.End - 1, 1}} {
			if got := x.find(r, access.ReadOnly); i%2 == 1 && got != e || i%2 == 0 && got != nil {
				t.Fatalf("entry %d: wrong answer for %v", i, r)
			}
		}
		if x.find(Range{e.span.End - 1, 2}, access.ReadOnly) != nil {
			t.Fatalf("entry %d serves a byte past its end", i)
		}
	}
}
