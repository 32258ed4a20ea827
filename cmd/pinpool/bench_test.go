package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/bench"
	"github.com/pinpool/pinpool/internal/testenv"
)

func benchCommand(t *testing.T, c testenv.Confinement, args string) *exec.Cmd {
	return pinpool.Command(t, c, strings.Fields("bench "+args)...)
}

// benchResults runs a command that has --json, and expects n results.
func benchResults[R any](t *testing.T, cmd *exec.Cmd, n int) (results []R) {
	t.Helper()
	d := diagnose(t, cmd)
	for line := range strings.Lines(d.stdout) {
		var r R
		if err := json.Unmarshal([]byte(line), &r); err != nil {
			t.Fatalf("%v: %+v", err, d)
		}
		results = append(results, r)
	}
	if d.code != 0 || len(results) != n {
		t.Fatalf("want %d results: %+v", n, d)
	}
	return results
}

// briefly keeps a case to its fewest rounds.
const briefly = " --max-time 1ns --json "

func TestBenchAnswersTheQuestion(t *testing.T) {
	plot := filepath.Join(t.TempDir(), "plot.svg")
	d := diagnose(t, benchCommand(t, unconfined, "--max-time 1ns --sizes 8,128KiB --plot "+plot))
	d.mentions(t, 0, "BANDWIDTH PATH NODE", "shm-ro plain 128 KiB", "slower than from malloc?", "shm-ro: ", "anon: ")
	if d.stderr != "" {
		t.Errorf("without a terminal, it printed %q", d.stderr)
	}
	if svg, err := os.ReadFile(plot); err != nil || !strings.Contains(string(svg), ">shm-ro<") {
		t.Errorf("the plot lacks a line: %v", err)
	}
}

func TestOnlyTheOverviewTouchesByDefault(t *testing.T) {
	for args, want := range map[string]bool{"": true, "--touch=false": false, "send": false} {
		cmd := benchCommand(t, unconfined, args+" --buffer anon --sizes 8"+briefly)
		if r := benchResults[bench.SendResult](t, cmd, 1)[0]; r.Touch != want {
			t.Errorf("bench %s: %+v", args, r)
		}
	}
}

func TestBenchSend(t *testing.T) {
	for flags, cases := range map[string]int{
		"--verify --buffer anon,heap,pool,shm,shm-ro": 45,
		"--touch --bind --buffer shm-ro":              9,
		"--push --buffer pool":                        9,
	} {
		cmd := benchCommand(t, unconfined, "send --mode plain,persistent,batch --sizes 0,9,40001"+briefly+flags)
		for _, r := range benchResults[bench.SendResult](t, cmd, cases) {
			// A connection may choose the pipeline for any large message.
			mapped := r.Size > 9 && r.Buffer != bench.Anon && r.Buffer != bench.Heap && r.Path != "pipelined"
			if r.LatencyNS <= 0 || r.BytesPerSecond > 0 != (r.Size > 0) || r.Path == "eager" != (r.Size <= 9) || r.Path == "mapped" != mapped {
				t.Errorf("%s: %+v", flags, r)
			}
		}
	}
}

func TestBenchOverTCP(t *testing.T) {
	for _, r := range benchResults[bench.SendResult](t, benchCommand(t, unconfined, "send --transport tcp --verify --buffer anon --sizes 9,400001"+briefly), 2) {
		if r.Transport != bench.TCP || r.LatencyNS <= 0 || r.Path == "pipelined" != (r.Size > 9) {
			t.Errorf("%+v", r)
		}
	}
}

func TestBenchSendThroughViews(t *testing.T) {
	cmd := benchCommand(t, unconfined, "send --view --verify --buffer anon,pool --sizes 9,40001"+briefly)
	for _, r := range benchResults[bench.SendResult](t, cmd, 4) {
		if !r.View || !r.Touch || r.LatencyNS <= 0 || r.Borrowed != (r.Buffer == bench.Pool && r.Size > 9) {
			t.Errorf("%+v", r)
		}
	}
}

func TestBenchBlocks(t *testing.T) {
	for _, flags := range []string{"--size 3000", "--size 8 --stride 24", "--size 3000 --push"} {
		cmd := benchCommand(t, unconfined, "blocks --verify --count 50"+briefly+flags)
		for _, r := range benchResults[bench.SendResult](t, cmd, 2*len(bench.Ways)) {
			if r.Count != 50 || r.RoundNS <= 0 || r.BytesPerSecond <= 0 || r.Way == bench.Write && r.Buffer == bench.Pool && r.Pushed != r.Push {
				t.Errorf("%s: %+v", flags, r)
			}
		}
	}
}

func TestBenchExplainsAFallback(t *testing.T) {
	container := testenv.Confinement{Docker: true, Deny: []uintptr{unix.SYS_PROCESS_VM_READV}}
	cmd := benchCommand(t, container, "--max-time 1ns --buffer anon,shm-ro --sizes 128KiB")
	diagnose(t, cmd).mentions(t, 0, "pipelined *", "* anon: ", "process_vm_readv")
}

func TestBenchService(t *testing.T) {
	cmd := benchCommand(t, unconfined, "service --json --time 10ms --clients 1,3 --size 128,40001")
	for _, r := range benchResults[bench.ServiceResult](t, cmd, 8) {
		if r.CallsPerSecond <= 0 || r.MedianNS <= 0 || r.P99NS < r.MedianNS {
			t.Errorf("%+v", r)
		}
	}
	cmd = benchCommand(t, unconfined, "service --time 1ns --clients 2")
	diagnose(t, cmd).mentions(t, 0, "CALLS/S MEDIAN P99", "unix 2 128 B", "shm 2 128 B", "calls x")
}

func TestBenchCacheAndPool(t *testing.T) {
	cmd := benchCommand(t, unconfined, "cache --quick --json --memory heap --regions 50 --threads 2")
	for _, r := range benchResults[bench.CacheResult](t, cmd, 1) {
		if r.Regions != 50 || r.Threads != 2 || r.HitNS <= 0 || r.MissNS <= 0 {
			t.Errorf("%+v", r)
		}
	}
	cmd = benchCommand(t, unconfined, "pool --quick --json --sizes 64")
	if r := benchResults[bench.PoolResult](t, cmd, 1)[0]; r.Size != 64 || r.AllocFreeNS <= 0 || r.GoAllocs != 0 {
		t.Errorf("%+v", r)
	}
	// A figure for uncached memory would pass for a hit.
	cmd = benchCommand(t, testenv.Confinement{Docker: true}, "cache --memory watched")
	diagnose(t, cmd).mentions(t, exitFailure, "watched memory: not cached here")
}

func TestBenchRefusesBadFlags(t *testing.T) {
	for args, complaint := range map[string]string{
		"send --sizes 1MB":                        `"1MB" is not a size`,
		"send --buffer malloc":                    `unknown buffer "malloc"`,
		"send --mode fast":                        `unknown mode "fast"`,
		"send --transport udp":                    `unknown transport "udp"`,
		"send --buffer=":                          "nothing to measure",
		"send --transport unix --mode persistent": "only plain sends",
		"send --transport verbs --push":           "only the shm transport",
		"send --listen localhost:0":               "need --transport verbs",
		"blocks --way scatter":                    `unknown way "scatter"`,
		"blocks --count 0":                        "cannot move 0 blocks",
		"blocks --size 16 --stride 8":             "would overlap",
		"blocks --count 1000000 --size 1GiB":      "choose a smaller size",
		"send --view --mode persistent":           "can be viewed",
		"--plot chart.png":                        "ends in .svg",
		"service --clients 0":                     "cannot run 0 clients",
		"service --size 7":                        "cannot make calls of 7 B",
		"service --time 0":                        "a time above zero",
		"service --transport verbs":               `unknown transport "verbs"`,
		"cache --memory stack":                    `unknown memory "stack"`,
		"cache --memory=":                         "nothing to measure",
		"pool --sizes=":                           "nothing to measure",
		"send --sizes 1024GiB --verify":           "choose a smaller size",
		"pool --sizes 1024GiB --threads 64":       "choose a smaller size",
		"cache --regions 0":                       "cannot make 0 regions",
		"pool --threads 0":                        "cannot run 0 threads",
		"pool --buffer anon":                      `unknown pool "anon"`,
	} {
		diagnose(t, benchCommand(t, unconfined, args)).mentions(t, exitUsage, complaint)
	}
}

func TestBenchShowsProgressOnATerminal(t *testing.T) {
	screen, terminal := openTerminal(t)
	cmd := benchCommand(t, unconfined, "send --buffer anon --sizes 8,16"+briefly)
	cmd.Stderr, cmd.Env = terminal, append(cmd.Env, "TERM=xterm")
	if err := errors.Join(cmd.Run(), terminal.Close()); err != nil {
		t.Fatal(err)
	}
	shown, _ := io.ReadAll(screen) // It ends with EIO.
	if !strings.Contains(string(shown), "[2/2] anon, plain, 16 B") || !strings.HasSuffix(string(shown), "\r\x1b[K") {
		t.Errorf("the terminal got %q", shown)
	}
}

// workersOf returns the processes whose parent is pid.
func workersOf(t *testing.T, pid int) (workers []int) {
	stats, _ := filepath.Glob("/proc/[0-9]*/stat") // The pattern is sound.
	for _, path := range stats {
		id, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
		if _, parent := processState(id); parent == pid {
			workers = append(workers, id)
		}
	}
	if len(workers) != 2 {
		t.Fatalf("the workers are %v", workers)
	}
	return workers
}

func processState(pid int) (running bool, parent int) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)) // The process may have gone.
	var state string
	_, err := fmt.Sscan(string(stat[strings.LastIndexByte(string(stat), ')')+1:]), &state, &parent)
	return err == nil && state != "Z", parent
}

func TestBenchLeavesNothingBehind(t *testing.T) {
	for name, c := range map[string]struct {
		victim func(pid int, workers []int) int
		signal syscall.Signal
		code   int
	}{
		"Ctrl-C":          {func(pid int, _ []int) int { return -pid }, syscall.SIGINT, exitInterrupted},
		"killed":          {func(pid int, _ []int) int { return pid }, syscall.SIGKILL, -1},
		"one worker dies": {func(_ int, workers []int) int { return workers[0] }, syscall.SIGKILL, exitFailure},
	} {
		t.Run(name, func(t *testing.T) {
			tmp := t.TempDir()
			cmd := benchCommand(t, unconfined, "send --json --max-time 100ms --buffer shm-ro --sizes 8"+strings.Repeat(",64KiB", 1000))
			cmd.Env, cmd.SysProcAttr.Setpgid = append(cmd.Env, "TMPDIR="+tmp), true
			out, err := cmd.StdoutPipe()
			if err := errors.Join(err, cmd.Start()); err != nil {
				t.Fatal(err)
			}
			if _, err := bufio.NewReader(out).ReadString('\n'); err != nil {
				t.Fatal(err)
			}
			workers := workersOf(t, cmd.Process.Pid)
			if err := syscall.Kill(c.victim(cmd.Process.Pid, workers), c.signal); err != nil {
				t.Fatal(err)
			}
			if err := cmd.Wait(); cmd.ProcessState.ExitCode() != c.code {
				t.Errorf("it ended with %v, want code %d", err, c.code)
			}
			for _, pid := range workers {
				awaitExit(t, pid)
				if left, _ := filepath.Glob(fmt.Sprintf("/dev/shm/pinpool-bench-%d-*", pid)); len(left) > 0 {
					t.Errorf("left behind: %v", left)
				}
			}
			if left, err := os.ReadDir(tmp); err != nil || len(left) > 0 {
				t.Errorf("left behind: %v, %v", left, err)
			}
		})
	}
}

func awaitExit(t *testing.T, pid int) {
	for start := time.Now(); time.Since(start) < 30*time.Second; time.Sleep(5 * time.Millisecond) {
		if running, _ := processState(pid); !running {
			return
		}
	}
	t.Errorf("worker %d is still running", pid)
}
