//go:build cgo

#include "calls.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define REQUIRED(X) \
	X(void **, get_device_list, int *) \
	X(void, free_device_list, void **) \
	X(const char *, get_device_name, void *) \
	X(struct pv_context *, open_device, void *) \
	X(int, close_device, struct pv_context *) \
	X(int, query_device, struct pv_context *, struct pv_device_attr *) \
	X(int, query_port, struct pv_context *, uint8_t, struct pv_port_attr *) \
	X(struct pv_pd *, alloc_pd, struct pv_context *) \
	X(int, dealloc_pd, struct pv_pd *) \
	X(struct pv_mr *, reg_mr, struct pv_pd *, void *, size_t, int) \
	X(int, dereg_mr, struct pv_mr *) \
	X(struct pv_comp_channel *, create_comp_channel, struct pv_context *) \
	X(int, destroy_comp_channel, struct pv_comp_channel *) \
	X(struct pv_cq *, create_cq, struct pv_context *, int, void *, struct pv_comp_channel *, int) \
	X(int, destroy_cq, struct pv_cq *) \
	X(int, get_cq_event, struct pv_comp_channel *, struct pv_cq **, void **) \
	X(void, ack_cq_events, struct pv_cq *, unsigned) \
	X(struct pv_qp *, create_qp, struct pv_pd *, struct pv_qp_init_attr *) \
	X(int, modify_qp, struct pv_qp *, struct pv_qp_attr *, int) \
	X(int, destroy_qp, struct pv_qp *) \
	X(struct pv_srq *, create_srq, struct pv_pd *, struct pv_srq_init_attr *) \
	X(int, destroy_srq, struct pv_srq *) \
	X(int, get_async_event, struct pv_context *, struct pv_async_event *) \
	X(void, ack_async_event, struct pv_async_event *) \
	X(const char *, wc_status_str, uint32_t)

static struct {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
	REQUIRED(DECLARE)
	// Null before rdma-core 28, and 34.
	struct pv_mr *(*reg_mr_iova2)(struct pv_pd *, void *, size_t, uint64_t, unsigned);
	struct pv_mr *(*reg_dmabuf_mr)(struct pv_pd *, uint64_t, size_t, uint64_t, int, int);
} ibv;

// MAKE assigns the result of a call that returns null when it fails, and gives its error.
// Some providers leave errno as it was, so it is cleared first.
#define MAKE(object, call) (errno = 0, ((object) = (call)) ? 0 : errno ? errno : EINVAL)

// After a reset the kernel has destroyed every object, and answers EIO to whoever asks for that.
static int destroyed(int err)
{
	return err == EIO ? 0 : err;
}

_Bool pv_load(const char *file, char *why, size_t size)
{
	void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
	if (!library)
		goto fail;
#define RESOLVE(result, name, ...) \
	if (!(ibv.name = dlsym(library, "ibv_" #name))) \
		goto fail;
	REQUIRED(RESOLVE)
	ibv.reg_mr_iova2 = dlsym(library, "ibv_reg_mr_iova2");
	ibv.reg_dmabuf_mr = dlsym(library, "ibv_reg_dmabuf_mr");
	return 1;
fail:
	snprintf(why, size, "%s", dlerror());
	return 0;
}

int pv_open_context(const char *name, struct pv_context **context)
{
	void **devices;
	int err = MAKE(devices, ibv.get_device_list(NULL));
	if (err)
		return err;
	err = ENODEV;
	for (void **device = devices; *device; device++) {
		if (strcmp(ibv.get_device_name(*device), name) == 0) {
			err = MAKE(*context, ibv.open_device(*device));
			break;
		}
	}
	ibv.free_device_list(devices);
	return err;
}

int pv_close_context(struct pv_context *context)
{
	errno = 0;
	return ibv.close_device(context) ? errno ? errno : EINVAL : 0;
}

_Bool pv_take_async(struct pv_context *context, uint32_t *kind, uint32_t *subject)
{
	struct pv_async_event event;
	if (ibv.get_async_event(context, &event))
		return 0;
	*kind = event.event_type;
	*subject = *kind == PV_EVENT_QP_LAST_WQE_REACHED ? event.qp->qp_num : (uint32_t)(uintptr_t)event.qp;
	ibv.ack_async_event(&event);
	return 1;
}

int pv_open(const char *name, struct pv_pd **pd)
{
	struct pv_context *context = NULL;
	int err = pv_open_context(name, &context);
	if (!err && (err = MAKE(*pd, ibv.alloc_pd(context))))
		ibv.close_device(context);
	return err;
}

int pv_close(struct pv_pd *pd)
{
	struct pv_context *context = pd->context;
	return destroyed(ibv.dealloc_pd(pd)) ?: pv_close_context(context);
}

const char *pv_name(struct pv_pd *pd)
{
	return ibv.get_device_name(pd->context->device);
}

int pv_query_device(struct pv_pd *pd, struct pv_device_attr *attr)
{
	return ibv.query_device(pd->context, attr);
}

int pv_query_port(struct pv_pd *pd, uint8_t port, struct pv_port_attr *attr)
{
	return ibv.query_port(pd->context, port, attr);
}

int pv_register(struct pv_pd *pd, uintptr_t addr, size_t length, int access, struct pv_mr **mr)
{
	// Only the newer call drops an optional flag that the kernel does not know.
	if (ibv.reg_mr_iova2 && access & PV_ACCESS_RELAXED_ORDERING)
		return MAKE(*mr, ibv.reg_mr_iova2(pd, (void *)addr, length, addr, access));
	return MAKE(*mr, ibv.reg_mr(pd, (void *)addr, length, access & ~PV_ACCESS_RELAXED_ORDERING));
}

int pv_register_dmabuf(struct pv_pd *pd, int fd, uint64_t offset, uintptr_t addr, size_t length, int access,
		       struct pv_mr **mr)
{
	return ibv.reg_dmabuf_mr ? MAKE(*mr, ibv.reg_dmabuf_mr(pd, offset, length, addr, fd, access)) : EOPNOTSUPP;
}

int pv_deregister(struct pv_mr *mr)
{
	return destroyed(ibv.dereg_mr(mr));
}

int pv_create_cq(struct pv_pd *pd, int entries, int vector, struct pv_comp_channel **channel, struct pv_cq **cq)
{
	int err = MAKE(*channel, ibv.create_comp_channel(pd->context));
	if (!err && (err = MAKE(*cq, ibv.create_cq(pd->context, entries, NULL, *channel, vector))))
		ibv.destroy_comp_channel(*channel);
	return err;
}

int pv_destroy_cq(struct pv_comp_channel *channel, struct pv_cq *cq)
{
	int err = ibv.destroy_cq(cq);
	if (err == EIO) // the library still counts the queue as the channel's, and would keep its descriptor
		return close(channel->fd) ? errno : 0;
	return err ?: ibv.destroy_comp_channel(channel);
}

int pv_create_srq(struct pv_pd *pd, uint32_t receives, struct pv_srq **srq)
{
	struct pv_srq_init_attr attr = { .max_wr = receives, .max_sge = 1 };
	return MAKE(*srq, ibv.create_srq(pd, &attr));
}

int pv_destroy_srq(struct pv_srq *srq)
{
	return destroyed(ibv.destroy_srq(srq));
}

// No call tells how much inline data a device takes, nor whether it makes a queue pair
// without receives, and providers differ in how they refuse. So this asks until one agrees.
int pv_create_qp(struct pv_pd *pd, struct pv_qp_init_attr *attr, struct pv_qp **qp)
{
	for (struct pv_qp_cap cap = attr->cap;; attr->cap = cap) {
		int err = MAKE(*qp, ibv.create_qp(pd, attr));
		if (err && cap.max_inline_data > 0)
			cap.max_inline_data = (cap.max_inline_data - 1) & ~31u;
		else if (err && cap.max_recv_wr == 0 && !attr->srq)
			cap.max_recv_wr = 1;
		else
			return err;
	}
}

int pv_modify(struct pv_qp *qp, struct pv_qp_attr *attr, int mask)
{
	return ibv.modify_qp(qp, attr, mask);
}

int pv_destroy_qp(struct pv_qp *qp)
{
	return destroyed(ibv.destroy_qp(qp));
}

int pv_post(struct pv_qp *qp, struct pv_work *work, int n)
{
	struct pv_send_wr wr[PV_MAX_CHAIN], *bad;
	for (int i = 0; i < n; i++)
		wr[i] = (struct pv_send_wr){
			.wr_id = work[i].id,
			.next = i + 1 < n ? &wr[i + 1] : NULL,
			.sg_list = work[i].local,
			.num_sge = work[i].count,
			.opcode = work[i].opcode,
			.send_flags = work[i].flags,
			.remote_addr = work[i].remote_addr,
			.rkey = work[i].rkey,
		};
	return qp->context->ops.post_send(qp, wr, &bad);
}

int pv_post_receives(struct pv_srq *srq, struct pv_qp *qp, struct pv_sge first, uint64_t base, const uint16_t *slots, int n)
{
	struct pv_sge sge[PV_MAX_CHAIN];
	struct pv_recv_wr wr[PV_MAX_CHAIN], *bad;
	for (; n > 0; n -= PV_MAX_CHAIN, slots += PV_MAX_CHAIN) {
		int count = n < PV_MAX_CHAIN ? n : PV_MAX_CHAIN;
		for (int i = 0; i < count; i++) {
			sge[i] = first;
			sge[i].addr += (uint64_t)slots[i] * first.length;
			wr[i] = (struct pv_recv_wr){ base + slots[i], i + 1 < count ? &wr[i + 1] : NULL, &sge[i], 1 };
		}
		int err = srq ? srq->context->ops.post_srq_recv(srq, wr, &bad) : qp->context->ops.post_recv(qp, wr, &bad);
		if (err)
			return err;
	}
	return 0;
}

int pv_poll(struct pv_cq *cq, struct pv_wc *wc, int n)
{
	return cq->context->ops.poll_cq(cq, n, wc);
}

int pv_arm(struct pv_cq *cq, _Bool solicited_only)
{
	return cq->context->ops.req_notify_cq(cq, solicited_only);
}

int pv_take_events(struct pv_comp_channel *channel)
{
	struct pv_cq *cq;
	void *unused;
	int n = 0;
	for (; ibv.get_cq_event(channel, &cq, &unused) == 0; n++)
		ibv.ack_cq_events(cq, 1);
	return n;
}

const char *pv_status_text(uint32_t status)
{
	return ibv.wc_status_str(status);
}
