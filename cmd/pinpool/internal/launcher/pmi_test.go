package launcher

import (
	"bufio"
	"fmt"
	"net"
	"strings"
	"testing"
)

// The answers are those of MPICH 5's launcher.
func TestTheJobsNameIsAskedFor(t *testing.T) {
	ours, launchers := net.Pipe()
	go func() {
		defer launchers.Close()
		for commands := bufio.NewScanner(launchers); commands.Scan(); {
			fmt.Fprintln(launchers, map[string]string{
				"cmd=init":           "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=2",
				"cmd=get_my_kvsname": "cmd=my_kvsname rc=0 kvsname=kvs_10324_0_860445392_node1",
				"cmd=finalize":       "cmd=finalize_ack rc=0",
			}[strings.Fields(commands.Text())[0]])
		}
	}()
	if job := askPMI(ours); job != "kvs_10324_0_860445392_node1" {
		t.Errorf("the job is %q", job)
	}
	if _ = ours.Close(); askPMI(ours) != "" {
		t.Error("a launcher that has gone names a job")
	}
}
