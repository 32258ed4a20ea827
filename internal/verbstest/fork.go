//go:build cgo

package verbstest

/*
#include <unistd.h>

static int fork_idler(int lifeline) {
	pid_t pid = fork();
	if (pid != 0) return pid;
	char byte;
	close(1), close(2); // a test reads its child's output to the end
	_exit(read(lifeline, &byte, 1) < 0);
}
*/
import "C"

// ForkIdler forks as a C library would. The child lives until lifeline gives a byte or ends.
func ForkIdler(lifeline int) error {
	if pid, err := C.fork_idler(C.int(lifeline)); pid < 0 {
		return err
	}
	return nil
}
