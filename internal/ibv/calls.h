// Calls into libibverbs. Each function that returns int gives 0 or an errno
// value, unless it says otherwise.
#ifndef PINPOOL_IBV_CALLS_H
#define PINPOOL_IBV_CALLS_H

#include "abi.h"

enum { PV_MAX_PIECES = 4, PV_MAX_CHAIN = 32 };

// pv_work is Work in ibv.go.
struct pv_work {
	uint64_t id;
	uint32_t opcode, flags;
	uint64_t remote_addr;
	uint32_t rkey, pad0;
	int64_t count;
	struct pv_sge local[PV_MAX_PIECES];
};

// pv_load reports whether it loaded the library; if not, why says why.
_Bool pv_load(const char *file, char *why, size_t size);

int pv_open_context(const char *name, struct pv_context **context);
int pv_close_context(struct pv_context *context);
// pv_take_async reports whether a non-blocking context had an event. Its subject is a port's or a queue pair's number.
_Bool pv_take_async(struct pv_context *context, uint32_t *kind, uint32_t *subject);

int pv_open(const char *name, struct pv_pd **pd);
int pv_close(struct pv_pd *pd);
const char *pv_name(struct pv_pd *pd);
int pv_query_device(struct pv_pd *pd, struct pv_device_attr *attr);
int pv_query_port(struct pv_pd *pd, uint8_t port, struct pv_port_attr *attr);

int pv_register(struct pv_pd *pd, uintptr_t addr, size_t length, int access, struct pv_mr **mr);
int pv_register_dmabuf(struct pv_pd *pd, int fd, uint64_t offset, uintptr_t addr, size_t length, int access,
		       struct pv_mr **mr);
int pv_deregister(struct pv_mr *mr);

int pv_create_cq(struct pv_pd *pd, int entries, int vector, struct pv_comp_channel **channel, struct pv_cq **cq);
int pv_destroy_cq(struct pv_comp_channel *channel, struct pv_cq *cq);
// pv_poll returns the number of completions, or a negative value.
int pv_poll(struct pv_cq *cq, struct pv_wc *wc, int n);
int pv_arm(struct pv_cq *cq, _Bool solicited_only);
// pv_take_events returns how many events it took from a non-blocking channel.
int pv_take_events(struct pv_comp_channel *channel);
const char *pv_status_text(uint32_t status);

int pv_create_srq(struct pv_pd *pd, uint32_t receives, struct pv_srq **srq);
int pv_destroy_srq(struct pv_srq *srq);

// pv_create_qp leaves in attr what the device has granted.
int pv_create_qp(struct pv_pd *pd, struct pv_qp_init_attr *attr, struct pv_qp **qp);
int pv_modify(struct pv_qp *qp, struct pv_qp_attr *attr, int mask);
int pv_destroy_qp(struct pv_qp *qp);

// pv_post posts at most PV_MAX_CHAIN requests with one doorbell.
int pv_post(struct pv_qp *qp, struct pv_work *work, int n);
// pv_post_receives posts n slots of an array whose slot 0 is first, to srq or else to qp.
// The id of each is its index plus base.
int pv_post_receives(struct pv_srq *srq, struct pv_qp *qp, struct pv_sge first, uint64_t base, const uint16_t *slots, int n);

#endif
