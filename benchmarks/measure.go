package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/pinpool/pinpool/internal/bench"
	"github.com/pinpool/pinpool/internal/bench/worker"
	"github.com/pinpool/pinpool/mpool/cuda"
)

// jobTimeout keeps a contestant that hangs from holding up the rest.
const jobTimeout = 3 * time.Minute

// measureRows gives each job of rows its turns. The jobs of a row follow each other closely, and their order is
// reversed each time round, so that a machine whose speed drifts favours nobody.
func (o options) measureRows(ctx context.Context, rows []row, log io.Writer) (all samples, err error) {
	chosen := contestants
	if o.only != "" {
		if chosen, err = parseList("contestant", o.only, contestants); err != nil {
			return nil, err
		}
	}
	saved := json.NewEncoder(io.Discard)
	if o.out != "" {
		f, openErr := os.OpenFile(o.out, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
		if openErr != nil {
			return nil, openErr
		}
		defer func() { err = errors.Join(err, f.Close()) }()
		saved = json.NewEncoder(f)
	}

	all = samples{}
	jobs := possibleJobs(rows, chosen, log)
	for turn := range o.repeat {
		fmt.Fprintf(log, "turn %d of %d: %d measurements\n", turn+1, o.repeat, len(jobs))
		for _, j := range jobs {
			f, err := o.measure(ctx, j)
			if ctx.Err() != nil {
				return all, context.Cause(ctx)
			}
			if err != nil {
				fmt.Fprintf(log, "%v: %v\n", j, err)
				continue
			}
			all[j] = append(all[j], f)
			if err := saved.Encode(sample{j, f}); err != nil {
				return all, err
			}
		}
		jobs = slices.DeleteFunc(jobs, func(j job) bool { return len(all[j]) == 0 })
		slices.Reverse(jobs)
	}
	return all, nil
}

// possibleJobs returns the chosen contestants' jobs that this machine can do, each once, and says what the others lack.
func possibleJobs(rows []row, chosen []contestant, log io.Writer) (jobs []job) {
	told := map[string]bool{}
	for _, r := range rows {
		for _, j := range append([]job{r.ours}, r.against...) {
			if !slices.Contains(chosen, j.Peer) {
				continue
			}
			if err := j.lacks(); err != nil {
				if !told[err.Error()] {
					fmt.Fprintln(log, "leaving out:", err)
				}
				told[err.Error()] = true
			} else if !slices.Contains(jobs, j) {
				jobs = append(jobs, j)
			}
		}
	}
	return jobs
}

var findGPU = sync.OnceValues(cuda.Count)

func (j job) lacks() (err error) {
	if j.Threads > runtime.NumCPU() {
		return fmt.Errorf("%d threads, on a machine with %d CPUs", j.Threads, runtime.NumCPU())
	}
	if j.Buffer == bench.CUDA {
		_, err = findGPU()
	}
	if program := j.program(); err == nil && program != "" {
		_, err = findProgram(program)
	}
	return err
}

func (o options) measure(ctx context.Context, j job) (figures, error) {
	ctx, cancel := context.WithTimeout(ctx, jobTimeout)
	defer cancel()
	quick := o.quick || j.Bench == sendBench && j.Buffer == bench.CUDA
	switch {
	case j.program() != "":
		return measurePeer(ctx, j, quick, o.bind)
	case j.Bench == sendBench || j.Bench == blocksBench:
		return measurePair(ctx, j, quick, o.bind)
	case j.Bench == serviceBench:
		c := bench.ServiceCase{Transport: j.link().Transport, Clients: j.Conns, Size: j.Size, Time: 500 * time.Millisecond}
		r, err := c.Run(ctx, quick)
		return figures{CallsPerSecond: r.CallsPerSecond, MedianNS: r.MedianNS, P99NS: r.P99NS}, err
	case j.Bench == echoBench || j.Bench == queueBench || j.Bench == windowsBench:
		return measureEcho(ctx, j, quick)
	}
	p, err := soloist.Start(ctx, worker.AnyCPU, solo{j, quick})
	if err != nil {
		return figures{}, err
	}
	f, err := p.Next()
	if err != nil {
		_ = p.Stop() // It would repeat err.
		return f, err
	}
	return f, p.Wait()
}

func (j job) link() bench.Link {
	if j.Peer == sockets {
		return bench.Link{Transport: bench.UnixSocket}
	}
	return bench.Link{Transport: bench.SharedMemory, Push: j.Push}
}

func measurePair(ctx context.Context, j job, quick, bind bool) (f figures, err error) {
	c := bench.Case{Buffer: j.Buffer, Mode: cmp.Or(j.Mode, bench.Plain), Size: j.Size, Touch: j.Touch, View: j.View,
		Blocks: bench.Blocks{Way: j.Way, Count: j.Count, Stride: j.Stride}}
	plan := bench.Plan{Cases: []bench.Case{c}, Quick: quick}
	if j.Buffer != bench.CUDA && j.Size > 16*mib || j.Peer == sockets {
		plan.MaxTime = 3 * time.Second // These are slow, and no MPI is held against them.
	}
	cpus, err := bench.CPUs(bind)
	if err != nil {
		return f, err
	}
	err = bench.Local(ctx, j.link(), plan, cpus, func(r bench.SendResult) error {
		f = figures{LatencyNS: r.LatencyNS, RoundNS: r.RoundNS, BytesPerSecond: r.BytesPerSecond, Path: r.Path}
		return nil
	})
	return f, err
}

// A solo is a job for one process. It gets a fresh one, as a peer does.
type solo struct {
	Job   job
	Quick bool
}

var soloist = worker.Define("benchmark", func(ctx context.Context, s solo, report func(figures) error) error {
	f, err := s.measure(ctx)
	if err != nil {
		return err
	}
	return report(f)
})

func (s solo) measure(ctx context.Context) (figures, error) {
	switch j := s.Job; {
	case j.Peer == kernel:
		return measureSyscalls(j.Memory)
	case j.Bench == cacheBench:
		r, err := bench.CacheCase{Memory: j.Memory, Regions: j.Regions, Threads: j.Threads}.Run(ctx, s.Quick)
		return figures{HitNS: r.HitNS, GoAllocs: r.GoAllocs, MissNS: r.MissNS, InvalidateNS: r.InvalidateNS, EntryBytes: r.EntryBytes}, err
	case j.Bench == poolBench:
		r, err := bench.PoolCase{Buffer: j.Buffer, Size: j.Size, Threads: j.Threads}.Run(ctx, s.Quick)
		return figures{AllocFreeNS: r.AllocFreeNS, GoAllocs: r.GoAllocs}, err
	case j.Bench == crowdBench:
		return measureInCrowd(ctx, j, s.Quick)
	case j.Bench == matchBench:
		return measureMatching(ctx, j.Posted)
	default:
		return measureUpload(int(j.Size), j.Peer == pinpool)
	}
}

// timeCalls returns the nanoseconds of a call of f: the median of nine batches of n.
func timeCalls(n int, f func() error) (float64, error) {
	times := make([]float64, 9)
	for i := range times {
		start := time.Now()
		for range n {
			if err := f(); err != nil {
				return 0, err
			}
		}
		times[i] = float64(time.Since(start)) / float64(n)
	}
	return bench.Median(times), nil
}
