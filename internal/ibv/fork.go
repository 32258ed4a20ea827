//go:build cgo

package ibv

/*
#include <pthread.h>
#include <stdint.h>
#include <unistd.h>

// A bit for each descriptor up to Linux's usual ceiling. A forked child has no
// Go runtime and must take no lock, so this is a plain table.
enum { MAX_DESCRIPTORS = 1 << 20 };
static _Atomic uint64_t private_descriptors[MAX_DESCRIPTORS / 64];

static void close_private(void) {
	for (int word = 0; word < MAX_DESCRIPTORS / 64; word++)
		for (; private_descriptors[word] != 0; private_descriptors[word] &= private_descriptors[word] - 1)
			close(word * 64 + __builtin_ctzll(private_descriptors[word]));
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, close_private); }

static void toggle_private(int fd) {
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, watch_forks);
	if (fd < MAX_DESCRIPTORS) private_descriptors[fd / 64] ^= (uint64_t)1 << fd % 64;
}
*/
import "C"

import "sync"

// CloseOnFork keeps the children that the C library's fork makes from holding
// fd open, until undo is called. That must come before fd is closed.
func CloseOnFork(fd uintptr) (undo func()) {
	C.toggle_private(C.int(fd))
	return sync.OnceFunc(func() { C.toggle_private(C.int(fd)) })
}
