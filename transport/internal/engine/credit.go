package engine

import "github.com/pinpool/pinpool/internal/link"

// messageOverhead is charged for each message beside its payload, and covers
// the record that the receiver keeps of it.
const messageOverhead = 256

func cost(payload int) int64 { return int64(payload) + messageOverhead }

// An offer costs the same whatever its descriptor, since the sender has to
// know that it can pay before it asks its lane for one.
const offerCost = messageOverhead + maxOfferSize

// account is the receiver's side of flow control.
type account struct {
	window int64 // what the peer may have outstanding
	batch  int64 // credit goes back in amounts of at least this
	left   int64 // the peer's credit, as far as it can know
	owed   int64 // for the messages that were taken
}

// newAccount leaves room above the limit for an unreturned batch and one more
// message, so that a sender never waits while less than the limit is unreceived.
// The sender works out its first credit in the same way.
func newAccount(limit int64, maxPayload int) account {
	batch := limit/4 + 1
	window := limit + batch + cost(maxPayload)
	return account{window: window, batch: batch, left: window}
}

var errOverdrawn = link.Violation("it sent more than Config.MaxUnexpectedBytes allows")

func (a *account) charge(amount int64) error {
	if a.left -= amount; a.left < 0 {
		return errOverdrawn
	}
	return nil
}

func (a *account) refund(amount int64) { a.owed += amount }

// settle is charge and refund for a message that is taken as it comes, and is known to be covered.
func (a *account) settle(amount int64) { a.left, a.owed = a.left-amount, a.owed+amount }

func (a *account) due() bool { return a.owed >= a.batch }

// paid records that all that was owed has been sent.
func (a *account) paid() { a.left, a.owed = a.left+a.owed, 0 }
