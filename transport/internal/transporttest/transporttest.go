// Package transporttest holds the tests that every transport has to pass. A
// transport's own tests describe it once and run them:
//
//	var subject = transporttest.Register(transporttest.Transport{...})
//
//	func TestMain(m *testing.M)        { testenv.Main(m) }
//	func TestConformance(t *testing.T) { subject.Conform(t) }
//	func TestFaults(t *testing.T)      { subject.Faults(t) }
//	func TestSoak(t *testing.T)        { subject.Soak(t) }
//
// Some of them count the process's allocations, descriptors or CPU time, so
// nothing may run in parallel with them.
package transporttest

import (
	"context"
	"testing"

	"github.com/pinpool/pinpool/transport"
)

// Transport is one transport with one choice of its own settings.
type Transport struct {
	// Name is how a child process finds the transport.
	Name string
	// Address returns an address to listen on. Peers dial the listener's Addr.
	Address func(t testing.TB) string
	Listen  func(address string, cfg transport.Config) (*transport.Listener, error)
	Dial    func(ctx context.Context, address string, cfg transport.Config) (*transport.Conn, error)
	// Path is the path of a large message from a kind of buffer, or the set of
	// paths where it depends on the machine.
	Path func(Kind) transport.Path
	// Push says that the peer may write into windows, and if SameMachine into receive
	// buffers. The tests then make their pools for pushing.
	Push bool
	// SameMachine says that Conn.Peer knows the peer's process and user.
	SameMachine bool
	// Unpinned says that its card is a stand-in, which loses registered pages that leave their file.
	Unpinned bool
	// Allocs is how often a round trip may allocate.
	Allocs float64
}

var transports = map[string]*Transport{}

// Register makes tr known to child processes. Call it in the initializer of a
// package variable.
func Register(tr Transport) *Transport {
	if transports[tr.Name] != nil {
		panic("transporttest: two transports are named " + tr.Name)
	}
	transports[tr.Name] = &tr
	return &tr
}

type test struct {
	name string
	run  func(*Fixture)
}

func (tr *Transport) run(t *testing.T, groups ...[]test) {
	for _, group := range groups {
		for _, test := range group {
			t.Run(test.name, func(t *testing.T) { test.run(tr.Fixture(t)) })
		}
	}
}

// Conform checks what package transport promises while both ends behave.
func (tr *Transport) Conform(t *testing.T) {
	tr.run(t, messageTests, bufferTests, probeTests, requestTests, batchTests, rebindTests, limitTests,
		creditTests, closeTests, panicTests, listenerTests, costTests, listTests, windowTests, viewTests, queueTests, serverTests, statsTests)
}
