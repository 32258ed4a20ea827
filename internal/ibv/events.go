//go:build cgo

package ibv

/*
#cgo noescape pv_poll
#cgo nocallback pv_poll
#cgo nocallback pv_arm
#include <stdlib.h>
#include "calls.h"
*/
import "C"

import (
	"errors"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A bell is a descriptor of the library's, in the netpoller.
type bell struct {
	file *os.File
	raw  syscall.RawConn
}

// open uses a duplicate, since the library closes the original.
func (b *bell) open(original C.int) error {
	if err := unix.SetNonblock(int(original), true); err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	fd, err := unix.FcntlInt(uintptr(original), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	b.file = os.NewFile(uintptr(fd), "verbs events")
	b.raw, err = b.file.SyscallConn()
	return err
}

// close makes a wait fail, and returns when none is inside the library.
func (b *bell) close() {
	if b.file != nil {
		_ = b.file.Close() // nothing was written
	}
}

// Completions is a completion queue with its channel. Only Sleep may be called at the same time as other methods.
type Completions struct {
	cq      *C.struct_pv_cq
	channel *C.struct_pv_comp_channel
	bell    bell
	take    func(uintptr) bool // made once, so that Sleep does not allocate
}

// NewCompletions makes a queue that interrupts on one of the device's vectors.
func (d Domain) NewCompletions(entries, vector int) (*Completions, error) {
	var channel *C.struct_pv_comp_channel
	var cq *C.struct_pv_cq
	if err := check("ibv_create_cq", C.pv_create_cq(d.pd(), C.int(entries), C.int(vector), &channel, &cq)); err != nil {
		return nil, err
	}
	q := &Completions{cq: cq, channel: channel, take: func(uintptr) bool { return C.pv_take_events(channel) > 0 }}
	if err := q.bell.open(channel.fd); err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

// Poll takes completions, at most as many as fit in buf.
func (q *Completions) Poll(buf []Completion) ([]Completion, error) {
	n := C.pv_poll(q.cq, (*C.struct_pv_wc)(unsafe.Pointer(&buf[0])), C.int(len(buf)))
	if n < 0 {
		return nil, os.NewSyscallError("ibv_poll_cq", syscall.EIO)
	}
	return buf[:n], nil
}

// Arm asks that the next completion of a kind end a Sleep.
func (q *Completions) Arm(on Trigger) error {
	return check("ibv_req_notify_cq", C.pv_arm(q.cq, on == OnSolicited))
}

// Sleep parks until the completion that Arm asked for, and fails after Close.
func (q *Completions) Sleep() error { return q.bell.raw.Read(q.take) }

// Close frees the queue, after the queue pairs that use it.
func (q *Completions) Close() error {
	q.bell.close()
	return check("ibv_destroy_cq", C.pv_destroy_cq(q.channel, q.cq))
}

// String describes the status in the library's words.
func (s Status) String() string { return C.GoString(C.pv_status_text(C.uint32_t(s))) }

// A Monitor hears what happens to a device and its ports.
type Monitor struct {
	context *C.struct_pv_context
	owned   bool
	bell    bell
}

// Monitor takes the events of d's context, which include those of its queue pairs. Close it before d.
func (d Domain) Monitor() (*Monitor, error) { return (&Monitor{context: d.pd().context}).start() }

// NewMonitor opens a device for itself, and so takes no events from the owner of another context.
func NewMonitor(device string) (*Monitor, error) {
	name := C.CString(device)
	defer C.free(unsafe.Pointer(name))
	var context *C.struct_pv_context
	if err := check("ibv_open_device", C.pv_open_context(name, &context)); err != nil {
		return nil, err
	}
	return (&Monitor{context: context, owned: true}).start()
}

func (m *Monitor) start() (*Monitor, error) {
	if err := m.bell.open(m.context.async_fd); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

// Next parks until there is an event, and fails after Close.
func (m *Monitor) Next() (Event, error) {
	var kind, subject C.uint32_t
	err := m.bell.raw.Read(func(uintptr) bool { return bool(C.pv_take_async(m.context, &kind, &subject)) })
	return Event{EventKind(kind), uint32(subject)}, err
}

// Close ends the monitor.
func (m *Monitor) Close() error {
	if m.bell.close(); !m.owned {
		return nil
	}
	return check("ibv_close_device", C.pv_close_context(m.context))
}
