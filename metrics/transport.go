package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/pinpool/pinpool/transport"
)

// NewConnCollector returns the metrics pinpool_conn_*, with the label conn. It suits a few long
// connections. For those of a server use [NewListenerCollector], whose series do not grow with them.
func NewConnCollector(name string, c *transport.Conn) prometheus.Collector {
	return newCollector("conn", name, c.Stats, traffic(func(s *transport.Stats) *transport.Stats { return s }))
}

// NewListenerCollector returns the metrics pinpool_listener_*, with the label listener.
// They sum up all connections that l has made.
func NewListenerCollector(name string, l *transport.Listener) prometheus.Collector {
	type stats = transport.ListenerStats
	return newCollector("listener", name, l.Stats, traffic(func(s *stats) *transport.Stats { return &s.Total }), []series[stats]{
		gauge("connections", "Connections that are open.", func(s *stats) int { return s.Conns }),
		counter("admitted_total", "Peers that were let in.", func(s *stats) uint64 { return s.Admitted }),
		counter("rejected_total", "Peers that were turned away.", func(s *stats) uint64 { return s.Rejected }),
	})
}

func traffic[S any](of func(*S) *transport.Stats) []series[S] {
	byPath := func(name, help string, read func(transport.Traffic) uint64) series[S] {
		return series[S]{name, help, prometheus.CounterValue, []string{"direction", "path"}, func(s *S, emit emitter) {
			for path, t := range of(s).Sent {
				emit(float64(read(t)), "sent", path.String())
			}
			for path, t := range of(s).Received {
				emit(float64(read(t)), "received", path.String())
			}
		}}
	}
	return []series[S]{
		byPath("messages_total", "Messages, and reads and writes of windows.", func(t transport.Traffic) uint64 { return t.Messages }),
		byPath("bytes_total", "Their payload.", func(t transport.Traffic) uint64 { return t.Bytes }),
		{"fallbacks_total", "Messages that have missed their usual path.", prometheus.CounterValue, []string{"reason"}, func(s *S, emit emitter) {
			for reason, n := range of(s).Fallbacks {
				emit(float64(n), string(reason))
			}
		}},
		counter("credit_wait_seconds_total", "Time for which sends have waited for the peer to receive.", func(s *S) float64 { return of(s).CreditWait.Seconds() }),
	}
}
