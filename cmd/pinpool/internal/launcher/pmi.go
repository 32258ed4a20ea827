package launcher

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// pmiJob stands for the name of an MPICH job, which is in no variable.
const pmiJob = "the job's name, from PMI"

// jobOfPMI asks the launcher, over the socket that it has left open. Without an answer all such jobs get one port.
var jobOfPMI = sync.OnceValue(func() string {
	fd, err := strconv.Atoi(os.Getenv("PMI_FD"))
	if err != nil {
		return ""
	}
	// This also keeps from a descriptor that is no socket, in a process that has only inherited the variable.
	patience := unix.NsecToTimeval(int64(2 * time.Second))
	if unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &patience) != nil {
		return ""
	}
	socket := os.NewFile(uintptr(fd), "PMI")
	defer socket.Close()
	return askPMI(socket)
})

// askPMI ends the conversation in order, or the launcher would take this process for crashed.
func askPMI(socket io.ReadWriter) (job string) {
	answers := bufio.NewScanner(socket)
	for _, command := range []string{"init pmi_version=1 pmi_subversion=1", "get_my_kvsname", "finalize"} {
		if _, err := fmt.Fprintf(socket, "cmd=%s\n", command); err != nil || !answers.Scan() {
			return ""
		}
		if _, name, found := strings.Cut(answers.Text(), " kvsname="); found {
			job = name
		}
	}
	return job
}
