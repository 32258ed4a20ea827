// The thread that reads a userfaultfd. A thread that unmaps watched memory waits
// for it, whatever locks that thread holds, so it never allocates, locks, enters
// Go or stops.

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

enum { EVENT_REMAP = 0x14, EVENT_REMOVE = 0x15, RING_LEN = 8192 };

// The same as ring and queue in events.go.
struct ring {
  _Atomic uint64_t head;
  struct {
    _Atomic uint64_t start, end, moved_to;
  } events[RING_LEN];
};

struct queue {
  _Atomic uint64_t turns, count;
  struct ring discards, unmappings;
};

struct reader {
  struct queue queue;
  int fd;
};

// struct uffd_msg. The arguments are from, to and length for a move, and
// otherwise start and end.
struct message {
  uint8_t event, reserved[7];
  uint64_t arg[3];
};

static void publish(struct queue *q, const struct message *m) {
  int moved = m->event == EVENT_REMAP;
  struct ring *r = m->event == EVENT_REMOVE ? &q->discards : &q->unmappings;
  uint64_t i = r->head % RING_LEN;
  r->events[i].start = m->arg[0];
  r->events[i].end = moved ? m->arg[0] + m->arg[2] : m->arg[1];
  r->events[i].moved_to = moved ? m->arg[1] : 0;
  r->head++;
  q->count++;
}

static void *read_events(void *arg) {
  struct reader *r = arg;
  struct pollfd ready = {.fd = r->fd, .events = POLLIN};
  for (;;) {
    if (poll(&ready, 1, -1) < 0) usleep(100);
    // The application closed the descriptor, which lets go of all waiters.
    if (ready.revents & POLLNVAL) return NULL;

    struct message m;
    r->queue.turns++;
    if (read(r->fd, &m, sizeof m) == sizeof m) publish(&r->queue, &m);
    r->queue.turns++;
  }
}

// Returns the queue of a new reader of fd, or NULL with errno set.
void *pinpool_start_reader(int fd) {
  struct reader *r = calloc(1, sizeof *r);
  if (r == NULL) return NULL;
  r->fd = fd;

  // The thread inherits a full mask, so no signal handler ever runs on it.
  sigset_t all, old;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &old);
  pthread_t thread;
  int err = pthread_create(&thread, NULL, read_events, r);
  pthread_sigmask(SIG_SETMASK, &old, NULL);
  if (err != 0) {
    free(r);
    errno = err;
    return NULL;
  }
  pthread_detach(thread);
  return &r->queue;
}
