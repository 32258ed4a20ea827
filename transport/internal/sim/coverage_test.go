package sim

import "github.com/pinpool/pinpool/transport"

// An outcome is something that the runs must reach, or they prove nothing about it.
type outcome int

// coverage counts each outcome.
type coverage [96]int

var outcomes []string

func expect(name string) outcome {
	outcomes = append(outcomes, name)
	return outcome(len(outcomes) - 1)
}

var (
	// The paths.
	byPath = map[string]outcome{
		"eager": expect("path eager"), "mapped": expect("path mapped"), "cross-memory": expect("path cross-memory"),
		"pipelined": expect("path pipelined"), "rdma-read": expect("path rdma-read"),
		"device-ipc": expect("path device-ipc"), "staged": expect("path staged"),
	}
	pushed      = expect("a message is pushed")
	relayed     = expect("a message is relayed")
	relayHalted = expect("a message is relayed in part, and the rest is fetched")
	forbidden   = expect("ErrForbidden")

	// Cancelling.
	cancelledPosted  = expect("cancelled: a receive without a message")
	cancelledQueued  = expect("cancelled: a send still queued")
	cancelledLarge   = expect("cancelled: a large send")
	withdrawn        = expect("cancelled: a large send that was matched, so ErrWithdrawn")
	arrivedAnyway    = expect("cancelled: a large send that had just arrived")
	readAfterwards   = expect("cancelled: a large send that the peer goes on reading")
	cancelledFetch   = expect("cancelled: a receive that is fetching, and succeeds")
	cancelledFramed  = expect("cancelled: a receive on a framed path")
	refused          = expect("cancelled: such a receive, so ErrRefused")
	waitsForPusher   = expect("cancelled: a receive that a stopped peer may push into, and waits")
	waitsForStream   = expect("cancelled: a receive that waits for its stream or binding")
	onlyWaitingEnded = expect("a context ends only the waiting")

	// Ends.
	closedHere      = expect("ErrClosed")
	endOfMessages   = expect("io.EOF")
	peerClosed      = expect("ErrPeerClosed")
	receiveLost     = expect("ErrPeerLost from a receive")
	sendLost        = expect("ErrPeerLost from a send")
	protocolBroken  = expect("ErrProtocol")
	outlivedEnd     = expect("a message is received after the connection's end")
	deviceOutlived  = expect("a GPU receive succeeds after the connection's end")
	closeTimedOut   = expect("Close gives up on a stopped peer")
	closeWaitedPush = expect("Close waits for a push beyond its timeout")

	// Limits, and single messages that fail.
	tooLarge       = expect("ErrTooLarge")
	tooLong        = expect("a message is too long and dropped")
	staysClaimed   = expect("a message is too long and stays claimed")
	discarded      = expect("a message is discarded")
	waitsForCredit = expect("a sender waits for credit")
	waitsForTicket = expect("a sender waits with as many large messages out as it may have")
	badMemory      = expect("a buffer or stream fails")
	stale          = expect("ErrStale")
	stillActive    = expect("ErrActive")
	freed          = expect("ErrFreed")

	// Lists, views, queues.
	listFetched   = expect("a list is fetched into a list")
	borrowed      = expect("a view is borrowed")
	viewCopied    = expect("a view is a copy")
	viewWithdrawn = expect("a borrowed view is withdrawn")
	abandoned     = expect("a message is abandoned")
	limitNamed    = expect("a context's error names a limit")
	byEvent       = map[transport.EventKind]outcome{
		transport.EventCompleted: expect("a queue reports a completion"),
		transport.EventArrived:   expect("a queue reports an arrival"),
		transport.EventEnded:     expect("a queue reports the end"),
	}

	// Windows.
	readDirectly  = expect("a window is read directly")
	readRelayed   = expect("a window is read by a relay")
	readServed    = expect("a window is read by frames")
	readAsleep    = expect("a window is read while its owner is stopped")
	wroteDirectly = expect("a window is written directly")
	wroteServed   = expect("a window is written by frames")
	useRevoked    = expect("a read or write meets ErrRevoked")
	readTooLate   = expect("a read has copied bytes from after Revoke, and fails")
	useInvalid    = expect("a read or write meets ErrInvalid")
	useCancelled  = expect("a read or write is cancelled")
	useFailed     = expect("a read or write meets a fault, a forbidden path or the end")
	revokeWaits   = expect("Revoke waits for a stopped writer")
	revokeCutsOff = expect("Revoke cuts a stopped writer off")

	// The link, and waiting.
	ringFull       = expect("the ring is full")
	halted         = expect("a relay is halted")
	bundled        = expect("several messages share a frame")
	caught         = expect("a frame is caught")
	boundAgain     = expect("a binding is outdated")
	boundSlowly    = expect("a receive's binding is slow")
	transferFailed = expect("a transfer fails")
	overtaken      = expect("a transfer finishes before an older one")
	passedStall    = expect("a message passes one whose stream or binding is stalled")
	polled         = expect("the poller looks at a link")
)
