package cuda

import (
	"errors"
	"math"
	"sort"

	"github.com/pinpool/pinpool/internal/cudrv"
	"github.com/pinpool/pinpool/internal/scatter"
)

// A job is some bytes that a queue moves, however its two ends are cut.
type job struct {
	to, from end
	left     int
	kernel   *kernelState
	onHost   bool // one end is, so it is as slow as the bus

	number uint64 // in the queue, of what has been started
	err    error  // why the rest will not be
}

// reset empties j, and keeps its room.
func (j *job) reset() {
	j.to, j.from = end{room: j.to.room}, end{room: j.from.room}
	j.left, j.onHost, j.number, j.err = 0, false, 0, nil
}

// An end is where a job reads or writes.
type end struct {
	cursor scatter.Cursor
	places []scatter.Place // by the cursor's part
	areas  []area          // by a place's key

	// The pieces are taken from the cursor many at a time. The GPU moves a block in 20 ns, so a call for each would show.
	ahead, room []scatter.Piece
}

func (e *end) set(cursor scatter.Cursor, places []scatter.Place, areas []area) {
	e.cursor, e.places, e.areas, e.ahead = cursor, places, areas, nil
}

// pieces returns at least one.
func (e *end) pieces() []scatter.Piece {
	if len(e.ahead) == 0 {
		const most = 256
		e.room = e.cursor.AppendPieces(e.room[:0], e.places, most)
		e.ahead = e.room
	}
	return e.ahead
}

// A run is some addresses, as places have them, that lie together on this GPU.
type run struct {
	start, size uint64
	bias        uint64 // what turns one into a Ptr
}

func (r *run) end() uint64 { return r.start + r.size }

// An area has the run that was used last. Only a peer's virtual memory has others.
type area struct {
	run
	others []run // by address
}

// anywhere is for this process's own device memory, whose addresses need neither a change nor a check.
var anywhere = area{run: run{size: math.MaxInt64}}

// runOf returns the run that p begins in, or nil.
func (e *end) runOf(p *scatter.Piece) *run {
	if int(p.Key) >= len(e.areas) {
		return nil
	}
	a := &e.areas[p.Key]
	if p.Addr-a.start >= a.size {
		i := sort.Search(len(a.others), func(i int) bool { return a.others[i].end() > p.Addr })
		if i == len(a.others) || a.others[i].start > p.Addr {
			return nil
		}
		a.run = a.others[i]
	}
	return &a.run
}

var errOutOfReach = errors.New("cuda: a piece lies outside the memory that the peer has shared")

// next returns what lies together at both ends, or a size of 0.
func (j *job) next() (to, from cudrv.Ptr, size int) {
	dst, src := &j.to.pieces()[0], &j.from.pieces()[0]
	dstRun, srcRun := j.to.runOf(dst), j.from.runOf(src)
	if dstRun == nil || srcRun == nil {
		return 0, 0, 0
	}
	reach := min(dstRun.end()-dst.Addr, srcRun.end()-src.Addr, uint64(min(dst.Len, src.Len, j.left)))
	return cudrv.Ptr(dst.Addr + dstRun.bias), cudrv.Ptr(src.Addr + srcRun.bias), int(reach)
}

func (j *job) advance(size int) {
	j.to.advance(size)
	j.from.advance(size)
	j.left -= size
}

func (e *end) advance(size int) {
	p := &e.ahead[0]
	if p.Addr, p.Len = p.Addr+uint64(size), p.Len-size; p.Len == 0 {
		e.ahead = e.ahead[1:]
	}
}

const (
	maxRows = 8192
	// maxRowSize cuts long pieces, so that all of the GPU's processors get some.
	maxRowSize = 64 << 10
)

type rowTable [maxRows * cudrv.RowSize]byte

// headStart is how many bytes of a long job are started ahead, so that the GPU copies while the rest is listed.
// A second launch costs it about as long as a quarter of that.
const headStart = 40 << 20

// fill moves past as many pieces as the table has room for.
func (j *job) fill(table *rowTable) (rows int, err error) {
	until := 0
	if j.number == 0 && j.left >= 2*headStart {
		until = j.left - headStart
	}
	for rows < maxRows && j.left > until {
		to, from, size := j.next()
		if size == 0 {
			return 0, errOutOfReach
		}
		size = min(size, maxRowSize)
		cudrv.PutRow((*[cudrv.RowSize]byte)(table[rows*cudrv.RowSize:]), to, from, size)
		dstKey, srcKey := j.to.ahead[0].Key, j.from.ahead[0].Key
		j.advance(size)
		rows += 1 + j.fillPairs(table[(rows+1)*cudrv.RowSize:], dstKey, srcKey)
	}
	return rows, nil
}

// fillPairs is the short way for blocks of equal lengths at both ends, while they stay in the runs that two keys have in use.
func (j *job) fillPairs(table []byte, dstKey, srcKey uint32) (rows int) {
	dstRun, srcRun, left := j.to.areas[dstKey].run, j.from.areas[srcKey].run, j.left
	most := min(len(j.to.ahead), len(j.from.ahead), len(table)/cudrv.RowSize)
	dsts, srcs := j.to.ahead[:most], j.from.ahead[:most]
	for ; rows < most; rows++ {
		dst, src := &dsts[rows], &srcs[rows]
		if dst.Len != src.Len || dst.Len > min(left, maxRowSize) || dst.Key != dstKey || src.Key != srcKey || !dstRun.has(dst) || !srcRun.has(src) {
			break
		}
		cudrv.PutRow((*[cudrv.RowSize]byte)(table), cudrv.Ptr(dst.Addr+dstRun.bias), cudrv.Ptr(src.Addr+srcRun.bias), dst.Len)
		table, left = table[cudrv.RowSize:], left-dst.Len
	}
	j.to.ahead, j.from.ahead, j.left = j.to.ahead[rows:], j.from.ahead[rows:], left
	return rows
}

func (r *run) has(p *scatter.Piece) bool {
	offset := p.Addr - r.start
	return offset < r.size && uint64(p.Len) <= r.size-offset
}

// minOwnCopy is the size from which a piece takes longer to copy than to start, so that the kernel gains nothing.
const minOwnCopy = 4 << 20

// slowness says why the job, of about so many pieces, will take longer than it should.
func (j *job) slowness(pieces int) error {
	if pieces > 1 && j.left/pieces < minOwnCopy {
		return j.kernel.missing
	}
	return nil
}
