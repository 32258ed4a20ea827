package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/pinpool/pinpool/internal/bench"
)

// A contestant is what is measured.
type contestant string

const (
	pinpool     contestant = "pinpool"
	openMPI     contestant = "openmpi" // over its own shared memory
	ucx         contestant = "ucx"     // in sends, under Open MPI
	mpich       contestant = "mpich"
	openMPICopy contestant = "openmpi-copy" // with cross-memory off, so that it copies twice
	sockets     contestant = "socket"
	kernel      contestant = "syscalls" // those that a hit must make
	driver      contestant = "driver"   // CUDA's own allocator and pinned memory
)

var contestants = []contestant{pinpool, openMPI, ucx, mpich, openMPICopy, sockets, kernel, driver}

// A benchmark is a way to measure.
type benchmark string

const (
	sendBench    benchmark = "send"
	blocksBench  benchmark = "blocks"
	windowsBench benchmark = "windows"
	queueBench   benchmark = "queue"
	cacheBench   benchmark = "cache"
	poolBench    benchmark = "pool"
	echoBench    benchmark = "echo"
	serviceBench benchmark = "service"
	matchBench   benchmark = "match"
	uploadBench  benchmark = "upload"
	crowdBench   benchmark = "crowd"
)

// A job is one contestant in one case. Each benchmark uses only some of the fields.
type job struct {
	Bench benchmark  `json:"bench"`
	Peer  contestant `json:"peer"`

	Buffer bench.Kind `json:"buffer,omitempty"`
	Mode   bench.Mode `json:"mode,omitempty"`
	Size   bench.Size `json:"size,omitempty"`
	Push   bool       `json:"push,omitempty"`
	Touch  bool       `json:"touch,omitempty"`
	View   bool       `json:"view,omitempty"`

	Way    bench.Way  `json:"way,omitempty"`
	Stride bench.Size `json:"stride,omitempty"`

	Memory  bench.Memory `json:"memory,omitempty"`
	Regions int          `json:"regions,omitempty"`
	Threads int          `json:"threads,omitempty"`

	Conns   int  `json:"conns,omitempty"`
	Callers int  `json:"callers,omitempty"` // goroutines of the client, which share out the connections
	PauseMS int  `json:"pause_ms,omitempty"`
	OneCore bool `json:"one_core,omitempty"`
	Posted  int  `json:"posted,omitempty"`

	Workload workload `json:"workload,omitempty"`
	Crowd    crowd    `json:"crowd,omitempty"`
	Count    int      `json:"count,omitempty"` // of the crowd, of blocks or of windows
}

func (j job) String() string {
	text, _ := json.Marshal(j) // It has only strings, numbers and booleans.
	return strings.NewReplacer(`"`, "", "{", "", "}", "", ":", "=", ",", " ").Replace(string(text))
}

// figures are the outcome of one turn of a job. The names are those of the peers' programs and of pinpool bench.
type figures struct {
	LatencyNS      float64 `json:"latency_ns,omitempty"`
	BytesPerSecond float64 `json:"bytes_per_second,omitempty"`
	RoundNS        float64 `json:"round_ns,omitempty"`
	Path           string  `json:"path,omitempty"`

	CallsPerSecond float64 `json:"calls_per_second,omitempty"`
	MedianNS       float64 `json:"median_ns,omitempty"`
	P99NS          float64 `json:"p99_ns,omitempty"`

	HitNS        float64 `json:"hit_ns,omitempty"`
	MissNS       float64 `json:"miss_ns,omitempty"`
	InvalidateNS float64 `json:"invalidate_ns,omitempty"`
	EntryBytes   float64 `json:"entry_bytes,omitempty"`
	AllocFreeNS  float64 `json:"alloc_free_ns,omitempty"`
	GoAllocs     float64 `json:"go_allocs,omitempty"`

	CPUPercent    float64 `json:"cpu_percent,omitempty"` // of one core, in the busier process
	ServerThreads float64 `json:"server_threads,omitempty"`
	ConnBytes     float64 `json:"conn_bytes,omitempty"` // resident in the server, for each connection
}

type sample struct {
	job
	figures
}

// samples has the figures of each turn of each job.
type samples map[job][]figures

// median returns the median of m over the turns of j, if it has had any.
func (s samples) median(j job, m metric) (float64, bool) {
	if len(s[j]) == 0 {
		return 0, false
	}
	var values []float64
	for _, f := range s[j] {
		values = append(values, m.of(f))
	}
	return bench.Median(values), true
}

// best returns whichever of jobs has the best median of m.
func (s samples) best(jobs []job, m metric) (winner job, best float64, found bool) {
	for _, j := range jobs {
		if value, ok := s.median(j, m); ok && (!found || m.atLeastAsGood(value, best)) {
			winner, best, found = j, value, true
		}
	}
	return winner, best, found
}

func readSamples(path string) (samples, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	all := samples{}
	for in := json.NewDecoder(f); ; {
		var s sample
		if err := in.Decode(&s); errors.Is(err, io.EOF) {
			return all, nil
		} else if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		all[s.job] = append(all[s.job], s.figures)
	}
}

// A metric is one of the figures.
type metric struct {
	of           func(figures) float64
	format       func(float64) string
	moreIsBetter bool
}

func (m metric) atLeastAsGood(a, b float64) bool { return a == b || a > b == m.moreIsBetter }

func formatAs(format string) func(float64) string {
	return func(x float64) string { return fmt.Sprintf(format, x) }
}

var (
	latency       = metric{of: func(f figures) float64 { return f.LatencyNS }, format: bench.FormatTime}
	bandwidth     = metric{of: func(f figures) float64 { return f.BytesPerSecond }, format: bench.FormatRate, moreIsBetter: true}
	callRate      = metric{of: func(f figures) float64 { return f.CallsPerSecond }, format: formatAs("%.0f/s"), moreIsBetter: true}
	slowCall      = metric{of: func(f figures) float64 { return f.P99NS }, format: bench.FormatTime}
	hitTime       = metric{of: func(f figures) float64 { return f.HitNS }, format: bench.FormatTime}
	missTime      = metric{of: func(f figures) float64 { return f.MissNS }, format: bench.FormatTime}
	endTime       = metric{of: func(f figures) float64 { return f.InvalidateNS }, format: bench.FormatTime}
	entryBytes    = metric{of: func(f figures) float64 { return f.EntryBytes }, format: formatAs("%.0f B")}
	goAllocs      = metric{of: func(f figures) float64 { return f.GoAllocs }, format: formatAs("%.1f")}
	cpuUse        = metric{of: func(f figures) float64 { return f.CPUPercent }, format: formatAs("%.2f%%")}
	serverThreads = metric{of: func(f figures) float64 { return f.ServerThreads }, format: formatAs("%.0f")}
	connMemory    = metric{of: func(f figures) float64 { return f.ConnBytes / 1024 }, format: formatAs("%.0f KiB")}

	// roundTime lets a round trip stand as the yardstick of a round. No job has both figures.
	roundTime = metric{of: func(f figures) float64 { return f.RoundNS + 2*f.LatencyNS }, format: bench.FormatTime}

	// allocTime lets a cache hit stand as the yardstick of a pool. No job has both figures.
	allocTime = metric{of: func(f figures) float64 { return f.AllocFreeNS + f.HitNS }, format: bench.FormatTime}
)

func messageRate(size bench.Size) metric {
	of := func(f figures) float64 { return f.BytesPerSecond / float64(size) / 1e6 }
	return metric{of: of, format: formatAs("%.3g M/s"), moreIsBetter: true}
}
