//go:build cgo

package ibv

/*
#cgo noescape pv_post_receives
#cgo nocallback pv_post_receives
#cgo noescape pv_poll
#cgo nocallback pv_poll
#cgo nocallback pv_post
#cgo nocallback pv_arm
#include "calls.h"
*/
import "C"

import (
	"errors"
	"math/bits"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// How long the device tries before it gives up on a peer.
const (
	ackTimeout = 18 // 4.096 µs × 2^18, about a second, for each try
	retries    = 7
	// A peer that keeps to its credits is always ready, so these only keep a
	// broken one from stalling the queue for ever, as 7 retries would.
	notReadyRetries = 6
	notReadyTimer   = 12 // 0.64 ms
	hopLimit        = 64
)

// Queue is a reliably connected queue pair with its own completion queue. The
// peer may read through it, and write if it was made so. Only Sleep and Interrupt may be
// called at the same time as other methods, and only they and Close after Halt.
type Queue struct {
	c      *C.struct_pv_queue
	events *os.File // the completion channel, in the netpoller
	wait   syscall.RawConn
	take   func(uintptr) bool // made once, so that Sleep does not allocate
}

// NewQueue makes a queue that takes receives, and sends once it is connected.
func (d Domain) NewQueue(cfg QueueConfig) (*Queue, error) {
	q := &Queue{c: new(C.struct_pv_queue)}
	result := C.pv_create(d.pd(), C.uint32_t(cfg.Sends), C.uint32_t(cfg.Receives), C.uint32_t(cfg.MaxInline), q.c)
	if err := check("ibv_create_qp", result); err != nil {
		return nil, err
	}
	attr := C.struct_pv_qp_attr{qp_state: C.PV_QPS_INIT, port_num: C.uint8_t(cfg.Port), qp_access_flags: C.PV_ACCESS_REMOTE_READ}
	if cfg.PeerWrites {
		attr.qp_access_flags |= C.PV_ACCESS_REMOTE_WRITE
	}
	err := q.modify(&attr, C.PV_QP_PKEY_INDEX|C.PV_QP_PORT|C.PV_QP_ACCESS_FLAGS)
	if err == nil {
		err = q.openEvents()
	}
	if err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

// openEvents gives the netpoller a duplicate of the channel's descriptor, since
// the library closes the original.
func (q *Queue) openEvents() error {
	channel := q.c.channel
	if err := unix.SetNonblock(int(channel.fd), true); err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	fd, err := unix.FcntlInt(uintptr(channel.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	q.events = os.NewFile(uintptr(fd), "completion channel")
	q.take = func(uintptr) bool { return C.pv_take_events(channel) > 0 }
	q.wait, err = q.events.SyscallConn()
	return err
}

func (q *Queue) modify(attr *C.struct_pv_qp_attr, mask C.int) error {
	return check("ibv_modify_qp", C.pv_modify(q.c.qp, attr, C.PV_QP_STATE|mask))
}

// Number is the queue pair's number.
func (q *Queue) Number() uint32 { return uint32(q.c.qp.qp_num) }

// MaxInline is the largest send that may have the Inline flag.
func (q *Queue) MaxInline() int { return int(q.c.max_inline) }

// Connect joins the queue to its peer.
func (q *Queue) Connect(r Route) error {
	err := q.modify(&C.struct_pv_qp_attr{
		qp_state:           C.PV_QPS_RTR,
		path_mtu:           C.uint32_t(C.PV_MTU_256 + bits.TrailingZeros(uint(r.MTU/256))),
		dest_qp_num:        C.uint32_t(r.PeerQPN),
		rq_psn:             C.uint32_t(r.PeerPSN),
		max_dest_rd_atomic: C.uint8_t(r.MaxReads),
		min_rnr_timer:      notReadyTimer,
		ah_attr:            address(r),
	}, C.PV_QP_AV|C.PV_QP_PATH_MTU|C.PV_QP_DEST_QPN|C.PV_QP_RQ_PSN|C.PV_QP_MAX_DEST_RD_ATOMIC|C.PV_QP_MIN_RNR_TIMER)
	if err != nil {
		return err
	}
	return q.modify(&C.struct_pv_qp_attr{
		qp_state:      C.PV_QPS_RTS,
		sq_psn:        C.uint32_t(r.PSN),
		max_rd_atomic: C.uint8_t(r.MaxReads),
		timeout:       ackTimeout,
		retry_cnt:     retries,
		rnr_retry:     notReadyRetries,
	}, C.PV_QP_SQ_PSN|C.PV_QP_MAX_QP_RD_ATOMIC|C.PV_QP_TIMEOUT|C.PV_QP_RETRY_CNT|C.PV_QP_RNR_RETRY)
}

func address(r Route) C.struct_pv_ah_attr {
	ah := C.struct_pv_ah_attr{dlid: C.uint16_t(r.PeerLID), sl: C.uint8_t(r.ServiceLevel), port_num: C.uint8_t(r.Port)}
	if r.Global {
		ah.is_global = 1
		ah.grh.sgid_index = C.uint8_t(r.GIDIndex)
		ah.grh.hop_limit = hopLimit
		ah.grh.traffic_class = C.uint8_t(r.TrafficClass)
		for i, b := range r.PeerGID {
			ah.grh.dgid[i] = C.uint8_t(b)
		}
	}
	return ah
}

func (l Local) sge() C.struct_pv_sge {
	return C.struct_pv_sge{addr: C.uint64_t(l.Addr), length: C.uint32_t(l.Len), lkey: C.uint32_t(l.Key)}
}

// Send posts a send.
func (q *Queue) Send(id uint64, from Local, flags SendFlags) error {
	return check("ibv_post_send", C.pv_post(q.c.qp, C.uint64_t(id), C.PV_WR_SEND, C.uint32_t(flags), from.sge(), 0, 0))
}

// Read posts an RDMA read.
func (q *Queue) Read(id uint64, to Local, from Remote, flags SendFlags) error {
	return check("ibv_post_send", C.pv_post(q.c.qp, C.uint64_t(id), C.PV_WR_RDMA_READ, C.uint32_t(flags), to.sge(),
		C.uint64_t(from.Addr), C.uint32_t(from.Key)))
}

// Write posts an RDMA write.
func (q *Queue) Write(id uint64, from Local, to Remote, flags SendFlags) error {
	return check("ibv_post_send", C.pv_post(q.c.qp, C.uint64_t(id), C.PV_WR_RDMA_WRITE, C.uint32_t(flags), from.sge(),
		C.uint64_t(to.Addr), C.uint32_t(to.Key)))
}

// Receive posts slots of an array whose slot 0 is first. The id of each is its
// index plus baseID.
func (q *Queue) Receive(baseID uint64, first Local, slots []uint16) error {
	return check("ibv_post_recv", C.pv_post_receives(q.c.qp, first.sge(), C.uint64_t(baseID),
		(*C.uint16_t)(unsafe.SliceData(slots)), C.int(len(slots))))
}

// Poll takes completions, at most as many as fit in buf.
func (q *Queue) Poll(buf []Completion) ([]Completion, error) {
	n := C.pv_poll(q.c.cq, (*C.struct_pv_wc)(unsafe.Pointer(&buf[0])), C.int(len(buf)))
	if n < 0 {
		return nil, os.NewSyscallError("ibv_poll_cq", syscall.EIO)
	}
	return buf[:n], nil
}

// Arm asks that the next completion of a kind end a Sleep.
func (q *Queue) Arm(on Trigger) error {
	return check("ibv_req_notify_cq", C.pv_arm(q.c.cq, on == OnSolicited))
}

// Sleep parks until the completion that Arm asked for.
func (q *Queue) Sleep() error { return q.wait.Read(q.take) }

// Interrupt makes Sleep fail, now and from now on.
func (q *Queue) Interrupt() {
	_ = q.events.SetReadDeadline(time.Unix(1, 0)) // fails only after Close, when Sleep does too
}

// Halt destroys the queue pair. When it returns, the device touches no memory
// for it any more, and does not answer the peer.
func (q *Queue) Halt() error { return check("ibv_destroy_qp", C.pv_halt(q.c)) }

// Close frees the queue.
func (q *Queue) Close() error {
	if q.events != nil {
		_ = q.events.Close() // also waits for a Sleep that is inside the library
	}
	return check("ibv_destroy_cq", C.pv_destroy(q.c))
}

// String describes the status in the library's words.
func (s Status) String() string { return C.GoString(C.pv_status_text(C.uint32_t(s))) }
