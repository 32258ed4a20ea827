package standin

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// A moment is in nanoseconds of the fabric's own time.
type moment float64

const (
	// oneWay covers the cables, the switches and both cards, for a round trip of 5 µs.
	oneWay moment = 2500
	// Each packet carries up to mtu bytes, and as many as RoCE v2 does for its headers and framing.
	mtu, packetOverhead = 4096, 82
)

type fabric struct {
	dir   string
	cards []*card

	mu         sync.Mutex // guards all that changes, in all of the package's types
	listeners  map[uint64]*net.UnixConn
	queuePairs map[uint64]*queuePair
	lastHandle uint64
	faults     []string

	now      moment
	events   []event // soonest first
	stopped  bool    // time passes only in Advance
	used     bool    // something was posted or polled since the last Advance
	unpolled int     // completions
}

type event struct {
	at moment
	do func()
}

type card struct {
	Card
	gid      [16]byte
	down     bool
	sessions map[*session]bool
	freeKeys []uint64
	made     int    // queue pairs
	wireFree moment // when all that it has begun to send will have left
	counts   Counts
}

func newFabric(dir string, cards []Card) *fabric {
	f := &fabric{dir: dir, listeners: map[uint64]*net.UnixConn{}, queuePairs: map[uint64]*queuePair{}, lastHandle: 100}
	for i, given := range cards {
		c := &card{Card: given, sessions: map[*session]bool{}, gid: netip.AddrFrom4([4]byte{192, 0, 2, 0}).As16()}
		if c.Gbps = cmp.Or(c.Gbps, 100); c.PKeys == nil {
			c.PKeys = []uint16{0xffff}
		}
		if c.LID != 0 {
			c.gid = netip.MustParseAddr(cmp.Or(c.Subnet, "fe80::")).As16()
		}
		c.gid[15] = byte(1 + i)
		f.cards = append(f.cards, c)
	}
	return f
}

func (f *fabric) card(name string) *card {
	return f.cards[slices.IndexFunc(f.cards, func(c *card) bool { return c.Name == name })]
}

func (f *fabric) newHandle() uint64 {
	f.lastHandle++
	return f.lastHandle
}

// fault notes what a real card would answer with a failure that is hard to trace, or with none.
func (f *fabric) fault(format string, args ...any) {
	if len(f.faults) < 10 {
		f.faults = append(f.faults, fmt.Sprintf(format, args...))
	}
}

func (f *fabric) at(when moment, do func()) {
	later, _ := slices.BinarySearchFunc(f.events, when, func(e event, when moment) int { return cmp.Or(cmp.Compare(e.at, when), -1) })
	f.events = slices.Insert(f.events, later, event{when, do})
}

func (f *fabric) step() bool {
	if len(f.events) == 0 {
		return false
	}
	e := f.events[0]
	f.events, f.now = f.events[1:], e.at
	e.do()
	return true
}

func (f *fabric) catchUp() {
	for !f.stopped && f.step() { //nolint:revive // the step does the work
	}
}

// transmit sends some bytes behind all that c is sending, and returns when the last of them arrives.
func (f *fabric) transmit(c *card, size int) moment {
	onWire := size + max(1, (size+mtu-1)/mtu)*packetOverhead
	c.wireFree = max(c.wireFree, f.now) + moment(8*onWire)/moment(c.Gbps)
	return c.wireFree + oneWay
}

// reach copies between b and a process's memory. A page that has gone from there would live on, pinned, and is passed over.
func reach(pid int, addr uint64, b []byte, write bool) (alive bool) {
	if len(b) == 0 {
		return true
	}
	local, remote := []unix.Iovec{{Base: &b[0], Len: uint64(len(b))}}, []unix.RemoteIovec{{Base: uintptr(addr), Len: len(b)}}
	copyMemory := unix.ProcessVMReadv
	if write {
		copyMemory = unix.ProcessVMWritev
	}
	_, err := copyMemory(pid, local, remote, 0)
	return err != unix.ESRCH //nolint:errorlint // it is a bare errno
}

func canReachMemory() error {
	_, err := unix.ProcessVMReadv(os.Getpid(), nil, nil, 0)
	return os.NewSyscallError("process_vm_readv", err)
}
