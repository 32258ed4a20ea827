// A stand-in for libibverbs. It turns each verb into a message to the fabric, which package
// standin runs in another process, and so works like a card while this one is stopped.
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

// The verbs, in the order of the table in session.go.
enum {
	LISTEN, LIST, OPEN, QUERY_DEVICE, QUERY_PORT, ALLOC_PD, REG_MR, CREATE_CQ, CREATE_SRQ, CREATE_QP,
	MODIFY_QP, DESTROY, POST_SEND, POST_RECV, POLL_CQ, ARM_CQ,
};

enum { MAX_WORDS = 8192, LEAVES_ERRNO = -1 };

// A message is words: a verb and its arguments, or an error and the results.
struct message {
	int count;
	uint64_t w[MAX_WORDS];
};

struct context {
	struct ibv_context ibv;
	pthread_mutex_t mutex;
	struct message m;
};

static void put(struct message *m, uint64_t word) { m->w[m->count++] = word; }

static int dial(void)
{
	struct sockaddr_un to = { AF_UNIX };
	strncpy(to.sun_path, getenv("PINPOOL_STANDIN"), sizeof to.sun_path - 8);
	strcat(to.sun_path, "/verbs");
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	if (fd >= 0 && connect(fd, (void *)&to, sizeof to))
		return close(fd), -1;
	return fd;
}

static int exchange(int fd, struct message *m)
{
	if (TEMP_FAILURE_RETRY(send(fd, m->w, 8 * m->count, MSG_NOSIGNAL)) < 0 || TEMP_FAILURE_RETRY(recv(fd, m->w, sizeof m->w, 0)) <= 0)
		return EIO;
	return m->w[0];
}

static struct message *begin(struct ibv_context *ibv)
{
	struct context *c = (struct context *)ibv;
	pthread_mutex_lock(&c->mutex);
	c->m.count = 0;
	return &c->m;
}

// end sends what was begun, and copies some words of the results.
static int end(struct ibv_context *ibv, uint64_t *results, int n)
{
	struct context *c = (struct context *)ibv;
	int saved = errno, err = exchange(ibv->cmd_fd, &c->m);
	if (n)
		memcpy(results, c->m.w + 1, 8 * n);
	pthread_mutex_unlock(&c->mutex);
	errno = err && err != LEAVES_ERRNO ? err : saved;
	return err;
}

static int call(struct ibv_context *c, uint64_t *results, int n, const uint64_t *words, int count)
{
	struct message *m = begin(c);
	memcpy(m->w, words, 8 * (m->count = count));
	return end(c, results, n);
}

#define CALL(c, results, n, ...) call(c, results, n, (uint64_t[]){ __VA_ARGS__ }, sizeof((uint64_t[]){ __VA_ARGS__ }) / 8)
#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){ __VA_ARGS__ }, sizeof(type))

static int destroy(struct ibv_context *c, uint32_t handle, void *object)
{
	int err = CALL(c, NULL, 0, DESTROY, handle);
	if (!err)
		free(object);
	return err;
}

// listener returns a descriptor that the fabric writes events to, and its number there.
static int listener(uint64_t *number)
{
	uint64_t words[2] = { LISTEN };
	int fd = dial();
	if (fd >= 0 && (TEMP_FAILURE_RETRY(send(fd, words, 8, MSG_NOSIGNAL)) < 0 || TEMP_FAILURE_RETRY(recv(fd, words, 16, 0)) <= 0))
		return close(fd), -1;
	*number = words[1];
	return fd;
}

static struct ibv_device devices[16];

struct ibv_device **ibv_get_device_list(int *count)
{
	static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
	struct message *m = NEW(struct message, 1, { LIST });
	int fd = dial(), n = fd < 0 || exchange(fd, m) ? 0 : m->w[1];
	struct ibv_device **list = calloc(n + 1, sizeof *list);
	pthread_mutex_lock(&mutex);
	for (int i = 0; i < n; i++) {
		memcpy(devices[i].name, &m->w[2 + 2 * i], 16);
		list[i] = &devices[i];
	}
	pthread_mutex_unlock(&mutex);
	close(fd), free(m);
	if (count)
		*count = n;
	return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return status == IBV_WC_REM_ACCESS_ERR ? "remote access error" : "another error"; }

static void put_pieces(struct message *m, struct ibv_sge *sge, int n)
{
	put(m, n);
	for (int i = 0; i < n; i++)
		put(m, sge[i].addr), put(m, sge[i].length), put(m, sge[i].lkey);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct message *m = begin(qp->context);
	put(m, POST_SEND), put(m, qp->handle);
	for (*bad = wr; wr; wr = wr->next) {
		put(m, wr->wr_id), put(m, wr->opcode), put(m, wr->send_flags), put(m, wr->wr.rdma.remote_addr), put(m, wr->wr.rdma.rkey);
		put_pieces(m, wr->sg_list, wr->num_sge);
	}
	return end(qp->context, NULL, 0);
}

static int post_receives(struct ibv_context *c, uint32_t handle, struct ibv_recv_wr *wr)
{
	struct message *m = begin(c);
	for (put(m, POST_RECV), put(m, handle); wr; wr = wr->next)
		put(m, wr->wr_id), put_pieces(m, wr->sg_list, wr->num_sge);
	return end(c, NULL, 0);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) { return post_receives(qp->context, qp->handle, *bad = wr); }
static int post_srq_recv(struct ibv_srq *q, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) { return post_receives(q->context, q->handle, *bad = wr); }
static int req_notify_cq(struct ibv_cq *cq, int solicited) { return CALL(cq->context, NULL, 0, ARM_CQ, cq->handle, solicited); }

static int poll_cq(struct ibv_cq *cq, int n, struct ibv_wc *wc)
{
	uint64_t r[1 + 4 * n];
	if (CALL(cq->context, r, 1 + 4 * n, POLL_CQ, cq->handle, n))
		return -1;
	for (uint64_t i = 0; i < r[0]; i++)
		wc[i] = (struct ibv_wc){ .wr_id = r[1 + 4 * i], .status = r[2 + 4 * i], .byte_len = r[3 + 4 * i], .qp_num = r[4 + 4 * i] };
	return r[0];
}

int ibv_close_device(struct ibv_context *c)
{
	close(c->cmd_fd), close(c->async_fd), free(c);
	return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	uint64_t events = 0, vectors;
	struct ibv_context *c = NEW(struct context, { device, .cmd_fd = dial(), .async_fd = listener(&events) }, PTHREAD_MUTEX_INITIALIZER);
	c->ops = (struct ibv_context_ops){
		.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_srq_recv = post_srq_recv, .post_send = post_send, .post_recv = post_recv,
	};
	int err = c->cmd_fd < 0 || c->async_fd < 0 ? errno : CALL(c, &vectors, 1, OPEN, device - devices, events);
	if (err)
		return ibv_close_device(c), errno = err, NULL;
	c->num_comp_vectors = vectors;
	return c;
}

int ibv_get_async_event(struct ibv_context *c, struct ibv_async_event *event)
{
	uint64_t words[2];
	if (read(c->async_fd, words, sizeof words) <= 0)
		return -1;
	static __thread struct ibv_qp subject;
	*event = (struct ibv_async_event){ .event_type = words[0], .element.port_num = subject.qp_num = words[1] };
	if (event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
		event->element.qp = &subject;
	return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {}

int ibv_query_device(struct ibv_context *c, struct ibv_device_attr *attr)
{
	uint64_t r[5];
	int err = CALL(c, r, 5, QUERY_DEVICE);
	*attr = (struct ibv_device_attr){
		.max_mr_size = r[0], .max_sge = r[1], .max_sge_rd = r[1], .max_qp_rd_atom = r[2], .max_qp_init_rd_atom = r[2],
		.max_srq = r[3] ? 1024 : 0, .max_srq_wr = r[3], .max_cqe = r[4],
	};
	return err;
}

int ibv_query_port(struct ibv_context *c, uint8_t port, struct _compat_ibv_port_attr *compat)
{
	uint64_t r[2];
	int err = CALL(c, r, 2, QUERY_PORT, port);
	struct ibv_port_attr *attr = (void *)compat;
	attr->active_mtu = IBV_MTU_4096, attr->max_msg_sz = 1 << 30, attr->lid = r[0], attr->flags = r[1] ? IBV_QPF_GRH_REQUIRED : 0;
	return err;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *c)
{
	uint64_t handle;
	return CALL(c, &handle, 1, ALLOC_PD) ? NULL : NEW(struct ibv_pd, c, handle);
}

int ibv_dealloc_pd(struct ibv_pd *pd) { return destroy(pd->context, pd->handle, pd); }

static struct ibv_mr *region(struct ibv_pd *pd, uint64_t addr, size_t length, unsigned access, _Bool dmabuf)
{
	uint64_t r[2];
	if (CALL(pd->context, r, 2, REG_MR, addr, length, access, dmabuf))
		return NULL;
	return NEW(struct ibv_mr, pd->context, pd, (void *)addr, length, r[0], r[1], r[1]);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
	// Faulting the pages in meets the checks that pinning them would.
	size_t within = (uintptr_t)addr % getpagesize();
	if (madvise(addr - within, length + within, access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ))
		return errno = EFAULT, NULL;
	return region(pd, iova, length, access, 0);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

// The tests' GPU memory is host memory at the same address.
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	return region(pd, iova, length, access, 1);
}

int ibv_dereg_mr(struct ibv_mr *mr) { return destroy(mr->context, mr->handle, mr); }

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *c)
{
	uint64_t number;
	int fd = listener(&number);
	return fd < 0 ? NULL : NEW(struct ibv_comp_channel, c, fd, .refcnt = number);
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	close(channel->fd), free(channel);
	return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *c, int entries, void *user, struct ibv_comp_channel *channel, int vector)
{
	uint64_t handle;
	return CALL(c, &handle, 1, CREATE_CQ, entries, channel->refcnt, vector) ? NULL : NEW(struct ibv_cq, c, channel, user, handle, entries);
}

int ibv_destroy_cq(struct ibv_cq *cq) { return destroy(cq->context, cq->handle, cq); }

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user)
{
	uint64_t words[2];
	*cq = *user = NULL;
	return read(channel->fd, words, sizeof words) > 0 ? 0 : -1;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
	uint64_t handle;
	return CALL(pd->context, &handle, 1, CREATE_SRQ, init->attr.max_wr) ? NULL : NEW(struct ibv_srq, pd->context, NULL, pd, handle);
}

int ibv_destroy_srq(struct ibv_srq *srq) { return destroy(srq->context, srq->handle, srq); }

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	struct ibv_qp_cap *cap = &init->cap;
	uint64_t r[2];
	if (init->qp_type != IBV_QPT_RC || init->send_cq != init->recv_cq)
		return errno = EOPNOTSUPP, NULL;
	if (CALL(pd->context, r, 2, CREATE_QP, init->send_cq->handle, init->srq ? init->srq->handle : 0,
		 cap->max_send_wr, cap->max_recv_wr, cap->max_send_sge, cap->max_inline_data))
		return NULL;
	cap->max_inline_data = r[1];
	return NEW(struct ibv_qp, pd->context, .handle = r[0], .qp_num = r[0]);
}

int ibv_destroy_qp(struct ibv_qp *qp) { return destroy(qp->context, qp->handle, qp); }

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *a, int mask)
{
	static const int needed[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY,
		[IBV_QPS_ERR] = 0,
	};
	if (a->qp_state > IBV_QPS_ERR || mask != (IBV_QP_STATE | needed[a->qp_state]))
		return EINVAL;
	union ibv_gid *gid = &a->ah_attr.grh.dgid;
	return CALL(qp->context, NULL, 0, MODIFY_QP, qp->handle, a->qp_state, a->pkey_index, a->qp_access_flags, a->dest_qp_num,
		    a->ah_attr.is_global, gid->global.subnet_prefix, gid->global.interface_id, a->ah_attr.dlid, a->max_rd_atomic, a->rnr_retry);
}
