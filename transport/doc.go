// Package transport carries tagged messages between two processes. Get a
// [Conn] from package shm, within one machine, from verbs or tcp, or from auto, which chooses.
//
// Messages with the same tag are matched with receives in the order in which
// they were sent. A small message is copied through the connection. A large one
// is announced, and the receiver fetches it from the sender's buffer by the
// fastest [Path] that the buffer allows. No buffer needs to be registered or
// declared, and a send buffer may be read-only.
//
// [Conn.Send] and [Conn.Recv] block. A [Request] is the non-blocking and the
// persistent form, and [Conn.Probe] finds a message's length first.
//
// A [List] sends scattered memory as one message, a [Window] lets the peer read or
// write memory until it is revoked, and a [Queue] has one goroutine serve many connections.
//
// # Who owns a buffer
//
// When Send, Recv, [Request.Cancel], [Request.Free] or [Conn.Close] returns, or
// a request completes, the buffer is the caller's again: the peer neither
// changes it nor accepts bytes that it reads from it later. A receive that
// fails may have overwritten its buffer.
//
// # Waiting
//
// A goroutine that waits does the connection's work. It spins briefly, then
// parks. Requests also finish while nobody waits, and an idle connection uses
// no CPU.
package transport
