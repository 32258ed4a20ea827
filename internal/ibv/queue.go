//go:build cgo

package ibv

/*
#cgo noescape pv_post_receives
#cgo nocallback pv_post_receives
#cgo noescape pv_post
#cgo nocallback pv_post
#include "calls.h"
*/
import "C"

import (
	"errors"
	"math/bits"
	"unsafe"
)

// How long the device tries before it gives up on a peer.
const (
	ackTimeout = 18 // 4.096 µs × 2^18, about a second, for each try
	retries    = 7
	// Shared receive buffers can run out while their process is stopped, which is no failure.
	notReadyForEver = 7
	notReadyTimer   = 12 // 0.64 ms
	hopLimit        = 64
)

// These compile only if Work and struct pv_work have one size, and the limits agree.
var (
	_ [unsafe.Sizeof(Work{})]byte = [C.sizeof_struct_pv_work]byte{}
	_ [MaxChain]byte              = [C.PV_MAX_CHAIN]byte{}
)

// SharedReceives is a shared receive queue.
type SharedReceives struct{ srq *C.struct_pv_srq }

// NewSharedReceives makes an empty queue.
func (d Domain) NewSharedReceives(receives int) (*SharedReceives, error) {
	var srq *C.struct_pv_srq
	if err := check("ibv_create_srq", C.pv_create_srq(d.pd(), C.uint32_t(receives), &srq)); err != nil {
		return nil, err
	}
	return &SharedReceives{srq}, nil
}

// Receive is QueuePair.Receive. Any goroutine may call it.
func (q *SharedReceives) Receive(baseID uint64, first Local, slots []uint16) error {
	return postReceives(q.srq, nil, baseID, first, slots)
}

// Close frees the queue, after the queue pairs that use it.
func (q *SharedReceives) Close() error { return check("ibv_destroy_srq", C.pv_destroy_srq(q.srq)) }

// QueuePair is reliably connected.
type QueuePair struct {
	qp        *C.struct_pv_qp
	maxInline int
}

// NewQueuePair makes one that takes receives, and sends once it is connected.
func (d Domain) NewQueuePair(cfg QueueConfig) (*QueuePair, error) {
	init := C.struct_pv_qp_init_attr{send_cq: cfg.Completions.cq, recv_cq: cfg.Completions.cq, qp_type: C.PV_QPT_RC, cap: C.struct_pv_qp_cap{
		max_send_wr: C.uint32_t(cfg.Sends), max_recv_wr: C.uint32_t(cfg.Receives),
		max_send_sge: C.uint32_t(cfg.MaxPieces), max_recv_sge: 1, max_inline_data: C.uint32_t(cfg.MaxInline),
	}}
	if cfg.Shared != nil {
		init.srq, init.cap.max_recv_sge = cfg.Shared.srq, 0
	}
	var qp *C.struct_pv_qp
	if err := check("ibv_create_qp", C.pv_create_qp(d.pd(), &init, &qp)); err != nil {
		return nil, err
	}
	q := &QueuePair{qp, int(init.cap.max_inline_data)}
	err := q.modify(&C.struct_pv_qp_attr{
		qp_state: C.PV_QPS_INIT, port_num: C.uint8_t(cfg.Port), pkey_index: C.uint16_t(cfg.PKeyIndex), qp_access_flags: C.uint32_t(rightsBits(cfg.PeerMay)),
	}, C.PV_QP_PKEY_INDEX|C.PV_QP_PORT|C.PV_QP_ACCESS_FLAGS)
	if err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

func (q *QueuePair) modify(attr *C.struct_pv_qp_attr, mask C.int) error {
	return check("ibv_modify_qp", C.pv_modify(q.qp, attr, C.PV_QP_STATE|mask))
}

// Number is the queue pair's number.
func (q *QueuePair) Number() uint32 { return uint32(q.qp.qp_num) }

// MaxInline is the largest send that may have the Inline flag. It can be more than was asked for.
func (q *QueuePair) MaxInline() int { return q.maxInline }

// Connect joins the queue pair to its peer. After ETIMEDOUT, which says that the
// kernel has not found the next hop yet, it may be called again.
func (q *QueuePair) Connect(r Route) error {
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
		rnr_retry:     notReadyForEver,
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

// Post posts from one to MaxChain requests, with one doorbell.
func (q *QueuePair) Post(chain []Work) error {
	return check("ibv_post_send", C.pv_post(q.qp, (*C.struct_pv_work)(unsafe.Pointer(&chain[0])), C.int(len(chain))))
}

// Receive posts slots of an array whose slot 0 is first. The id of each is its index plus baseID.
func (q *QueuePair) Receive(baseID uint64, first Local, slots []uint16) error {
	return postReceives(nil, q.qp, baseID, first, slots)
}

func postReceives(srq *C.struct_pv_srq, qp *C.struct_pv_qp, baseID uint64, first Local, slots []uint16) error {
	return check("ibv_post_recv", C.pv_post_receives(srq, qp, first.sge(), C.uint64_t(baseID),
		(*C.uint16_t)(unsafe.SliceData(slots)), C.int(len(slots))))
}

// Flush stops answering the peer, and has all requests complete with the status Flushed, also later ones.
func (q *QueuePair) Flush() error { return q.modify(&C.struct_pv_qp_attr{qp_state: C.PV_QPS_ERR}, 0) }

// Close destroys the queue pair, once. When it has succeeded, the device touches no memory for it any more.
func (q *QueuePair) Close() error {
	if q.qp == nil {
		return nil
	}
	err := check("ibv_destroy_qp", C.pv_destroy_qp(q.qp))
	if err == nil {
		q.qp = nil
	}
	return err
}
