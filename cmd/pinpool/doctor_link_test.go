package main

import (
	"bufio"
	"bytes"
	"errors"
	"os/exec"
	"strings"
	"testing"

	"github.com/pinpool/pinpool/internal/verbstest/standin"
)

// doctorsOn runs a trial between two devices, and returns the report of the end that connects.
func doctorsOn(t *testing.T, listener, dialler string, listenerCode int) diagnosis {
	const secret = "correct horse battery staple"
	doctor := func(args ...string) *exec.Cmd {
		cmd := pinpool.Command(t, unconfined, append([]string{"doctor"}, args...)...)
		cmd.Env = append(cmd.Env, secretVariable+"="+secret)
		return cmd
	}
	server, said := doctor("--listen", "127.0.0.1:0", "--device", listener), new(bytes.Buffer)
	server.Stdout = said
	log, err := server.StderrPipe()
	if err := errors.Join(err, server.Start()); err != nil {
		t.Fatal(err)
	}
	line, err := bufio.NewReader(log).ReadString('\n')
	addr, ok := strings.CutPrefix(strings.TrimSpace(line), "listening at ")
	if !ok {
		t.Fatalf("the listener says %q, %v", line, err)
	}
	d := diagnose(t, doctor("--connect", addr, "--device", dialler))
	if d.code != 0 { // it waits for a peer that gets through
		_ = server.Process.Kill()
	}
	if _ = server.Wait(); server.ProcessState.ExitCode() != listenerCode || strings.Contains(d.stdout+d.stderr+said.String(), secret) {
		t.Errorf("the listener ends with %v, or the secret is shown:\n%s\n%+v", server.ProcessState, said, d)
	}
	return d
}

func TestDoctorBetweenSimulatedCards(t *testing.T) {
	standin.Start(t, standin.Card{Name: "a", Profile: standin.MLX5}, standin.Card{Name: "b", Profile: standin.BnxtRe},
		standin.Card{Name: "walled", Profile: standin.MLX5, Network: 1})
	doctorsOn(t, "a", "b", 0).mentions(t, 0, "b: driver none", "ok shm-ro, plain, 12 KiB rdma-read", "ok pool, read, 16 blocks of 16 KiB rdma-read", "Every byte has arrived.")
	doctorsOn(t, "a", "walled", -1).mentions(t, exitFindings, "between two hosts has failed", "UDP port 4791")
}

func TestDoctorBetweenTwoEnds(t *testing.T) {
	needVerbs(t)
	doctorsOn(t, "", "", 0).mentions(t, 0, "ok heap, plain, 12 KiB rdma-read", "Every byte has arrived.")
}
