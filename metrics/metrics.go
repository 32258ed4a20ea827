// Package metrics has Prometheus collectors for caches, pools, listeners and connections.
//
// Each takes a name, which becomes a label and tells it from others of its kind. All other labels have
// a few fixed values. A scrape reads the Stats of its source, and takes no lock that a cache hit needs.
package metrics

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"
)

// A series is one metric of some statistics S.
type series[S any] struct {
	name, help string
	kind       prometheus.ValueType
	labels     []string
	read       func(stats *S, emit emitter)
}

type emitter func(value float64, labels ...string)

type number interface {
	~int | ~int64 | ~uint64 | ~float64
}

func single[S any, N number](kind prometheus.ValueType, name, help string, read func(*S) N) series[S] {
	return series[S]{name, help, kind, nil, func(s *S, emit emitter) { emit(float64(read(s))) }}
}

func counter[S any, N number](name, help string, read func(*S) N) series[S] {
	return single(prometheus.CounterValue, name, help, read)
}

func gauge[S any, N number](name, help string, read func(*S) N) series[S] {
	return single(prometheus.GaugeValue, name, help, read)
}

type collector[S any] struct {
	stats  func() S
	series []series[S]
	descs  []*prometheus.Desc
}

func newCollector[S any](subsystem, name string, stats func() S, all ...[]series[S]) prometheus.Collector {
	c := &collector[S]{stats: stats, series: slices.Concat(all...)}
	for _, s := range c.series {
		c.descs = append(c.descs, prometheus.NewDesc(prometheus.BuildFQName("pinpool", subsystem, s.name), s.help, s.labels, prometheus.Labels{subsystem: name}))
	}
	return c
}

func (c *collector[S]) Describe(to chan<- *prometheus.Desc) {
	for _, d := range c.descs {
		to <- d
	}
}

func (c *collector[S]) Collect(to chan<- prometheus.Metric) {
	stats := c.stats()
	for i, s := range c.series {
		s.read(&stats, func(value float64, labels ...string) {
			m, err := prometheus.NewConstMetric(c.descs[i], s.kind, value, labels...)
			if err != nil {
				m = prometheus.NewInvalidMetric(c.descs[i], err)
			}
			to <- m
		})
	}
}
