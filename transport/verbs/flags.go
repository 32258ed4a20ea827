package verbs

import (
	"sync/atomic"
	"unsafe"

	"github.com/pinpool/pinpool/internal/cpu"
	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/internal/link"
	"github.com/pinpool/pinpool/mpool/rdma"
)

// Each side has a table with one bit for each ticket, set while its send is withdrawn or its window revoked.
// Both architectures are little-endian, so the peer can read it as bytes. It does so a line at a time.
const (
	flagTableSize = link.Tickets / 8
	flagLineSize  = 64
	// maxFlagLines is how many are read at once.
	maxFlagLines = 4
)

type flagLine int

func lineOf(t link.Ticket) flagLine { return flagLine(t / 8 / flagLineSize) }

type flags struct {
	memory rdma.Buffer // our table, and then the lines that land
	peer   ibv.Remote
	seen   [flagTableSize]byte // of the peer's table
}

const flagsSize = flagTableSize + maxFlagLines*flagLineSize

func (f *flags) landing(i int) []byte {
	return f.memory.Bytes()[flagTableSize+i*flagLineSize:][:flagLineSize]
}

// read is the request that brings a line of the peer's to a landing place.
func (f *flags) read(line flagLine, place int) ibv.Work {
	from := ibv.Remote{Addr: f.peer.Addr + uint64(line*flagLineSize), Key: f.peer.Key}
	return ibv.Work{Op: ibv.Read, Remote: from, Count: 1, Local: [ibv.MaxPieces]ibv.Local{localOf(f.memory, f.landing(place))}}
}

// landed follows the completion of the reads of some lines.
func (f *flags) landed(lines []flagLine) {
	cpu.FenceDevices()
	for place, line := range lines {
		copy(f.seen[line*flagLineSize:], f.landing(place))
	}
}

// Withdrawn may see a read that is later than the transfer's own. That is as good: the flag stays up until this side has answered.
func (l *queueLink) Withdrawn(t link.Ticket) bool { return l.flags.seen[t/8]&(1<<(t%8)) != 0 }

func (l *queueLink) SetWithdrawn(t link.Ticket, withdrawn bool) {
	if word, bit := (*atomic.Uint32)(unsafe.Pointer(&l.flags.memory.Bytes()[t/32*4])), uint32(1)<<(t%32); withdrawn {
		word.Or(bit)
	} else {
		word.And(^bit)
	}
	cpu.FenceDevices() // keeps the caller's next writes to its buffer behind the flag
}
