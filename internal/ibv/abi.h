// The part of libibverbs' binary interface that pinpool uses, declared here so
// that building needs no RDMA headers. A pv_ name stands for the ibv_ name.
// Members that pinpool never touches are padding, and structures that only the
// library allocates end after the last member read. abi_test.go compares all of
// it with <infiniband/verbs.h>.
#ifndef PINPOOL_IBV_ABI_H
#define PINPOOL_IBV_ABI_H

#include <stddef.h>
#include <stdint.h>

enum {
	PV_ACCESS_LOCAL_WRITE = 1,
	PV_ACCESS_REMOTE_WRITE = 2,
	PV_ACCESS_REMOTE_READ = 4,
	PV_ACCESS_REMOTE_ATOMIC = 8,
	PV_ACCESS_RELAXED_ORDERING = 1 << 20,

	PV_QPT_RC = 2,
	PV_QPS_INIT = 1,
	PV_QPS_RTR = 2,
	PV_QPS_RTS = 3,
	PV_QPS_ERR = 6,
	PV_EVENT_QP_LAST_WQE_REACHED = 16,
	PV_MTU_256 = 1,
	PV_QPF_GRH_REQUIRED = 1,

	PV_QP_STATE = 1 << 0,
	PV_QP_ACCESS_FLAGS = 1 << 3,
	PV_QP_PKEY_INDEX = 1 << 4,
	PV_QP_PORT = 1 << 5,
	PV_QP_AV = 1 << 7,
	PV_QP_PATH_MTU = 1 << 8,
	PV_QP_TIMEOUT = 1 << 9,
	PV_QP_RETRY_CNT = 1 << 10,
	PV_QP_RNR_RETRY = 1 << 11,
	PV_QP_RQ_PSN = 1 << 12,
	PV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
	PV_QP_MIN_RNR_TIMER = 1 << 15,
	PV_QP_SQ_PSN = 1 << 16,
	PV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
	PV_QP_DEST_QPN = 1 << 20,
};

struct pv_device_attr {
	uint64_t pad0[10];
	uint64_t max_mr_size;
	uint32_t pad1[8];
	int max_sge;
	int max_sge_rd;
	int pad2;
	int max_cqe;
	int pad3[2];
	int max_qp_rd_atom;
	int pad4[2];
	int max_qp_init_rd_atom;
	int pad5[13];
	int max_srq;
	int max_srq_wr;
	int pad6[3];
};

struct pv_port_attr {
	uint32_t pad0[2];
	uint32_t active_mtu;
	uint32_t pad1[2];
	uint32_t max_msg_sz;
	uint16_t pad2[5];
	uint16_t lid;
	uint8_t pad3[11];
	uint8_t flags;
	uint8_t pad4[80]; // with room, since releases add members
};

struct pv_sge {
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
};

struct pv_send_wr {
	uint64_t wr_id;
	struct pv_send_wr *next;
	struct pv_sge *sg_list;
	int num_sge;
	uint32_t opcode;
	uint32_t send_flags;
	uint32_t pad0;
	uint64_t remote_addr; // wr.rdma.remote_addr
	uint32_t rkey; // wr.rdma.rkey
	uint32_t pad1[19];
};

struct pv_recv_wr {
	uint64_t wr_id;
	struct pv_recv_wr *next;
	struct pv_sge *sg_list;
	int num_sge;
};

struct pv_wc {
	uint64_t wr_id;
	uint32_t status;
	uint32_t pad0[2];
	uint32_t byte_len;
	uint32_t pad1[6];
};

struct pv_async_event {
	struct pv_qp *qp; // element.qp and in its first bytes element.port_num
	uint32_t event_type;
};

struct pv_srq_init_attr {
	void *pad0;
	uint32_t max_wr; // attr.max_wr
	uint32_t max_sge; // attr.max_sge
	uint32_t pad1;
};

struct pv_qp_cap {
	uint32_t max_send_wr;
	uint32_t max_recv_wr;
	uint32_t max_send_sge;
	uint32_t max_recv_sge;
	uint32_t max_inline_data;
};

struct pv_qp_init_attr {
	void *pad0;
	struct pv_cq *send_cq;
	struct pv_cq *recv_cq;
	struct pv_srq *srq;
	struct pv_qp_cap cap;
	uint32_t qp_type;
	int sq_sig_all;
};

struct pv_global_route {
	_Alignas(8) uint8_t dgid[16];
	uint32_t flow_label;
	uint8_t sgid_index;
	uint8_t hop_limit;
	uint8_t traffic_class;
};

struct pv_ah_attr {
	struct pv_global_route grh;
	uint16_t dlid;
	uint8_t sl;
	uint8_t pad0[2];
	uint8_t is_global;
	uint8_t port_num;
};

struct pv_qp_attr {
	uint32_t qp_state;
	uint32_t pad0;
	uint32_t path_mtu;
	uint32_t pad1[2];
	uint32_t rq_psn;
	uint32_t sq_psn;
	uint32_t dest_qp_num;
	uint32_t qp_access_flags;
	uint32_t pad2[5];
	struct pv_ah_attr ah_attr;
	uint64_t pad3[4];
	uint16_t pkey_index;
	uint16_t pad4[2];
	uint8_t max_rd_atomic;
	uint8_t max_dest_rd_atomic;
	uint8_t min_rnr_timer;
	uint8_t port_num;
	uint8_t timeout;
	uint8_t retry_cnt;
	uint8_t rnr_retry;
	uint8_t pad5[11];
};

// The library allocates the structures from here on.

struct pv_qp {
	struct pv_context *context;
	uint32_t pad0[11];
	uint32_t qp_num;
};

struct pv_cq {
	struct pv_context *context;
};

struct pv_srq {
	struct pv_context *context;
};

struct pv_context_ops {
	void *pad0[11];
	int (*poll_cq)(struct pv_cq *, int, struct pv_wc *);
	int (*req_notify_cq)(struct pv_cq *, int);
	void *pad1[7];
	int (*post_srq_recv)(struct pv_srq *, struct pv_recv_wr *, struct pv_recv_wr **);
	void *pad2[4];
	int (*post_send)(struct pv_qp *, struct pv_send_wr *, struct pv_send_wr **);
	int (*post_recv)(struct pv_qp *, struct pv_recv_wr *, struct pv_recv_wr **);
	void *pad3[5];
};

struct pv_context {
	void *device;
	struct pv_context_ops ops;
	int pad0;
	int async_fd;
	int num_comp_vectors;
};

struct pv_pd {
	struct pv_context *context;
};

struct pv_mr {
	uint32_t pad0[9];
	uint32_t lkey;
	uint32_t rkey;
};

struct pv_comp_channel {
	void *pad0;
	int fd;
};

#endif
