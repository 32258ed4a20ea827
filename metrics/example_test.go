package metrics_test

import (
	"context"
	"fmt"
	"log"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/pinpool/pinpool/metrics"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/transport/tcp"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// showFirst stands for a scrape. A program would call prometheus.MustRegister(c), and serve promhttp.Handler().
func showFirst(c prometheus.Collector) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(c)
	fmt.Println(must(registry.Gather())[0].GetName())
}

func ExampleNewCacheCollector() {
	cache := must(rcache.New(card{}, rcache.Config{}))
	defer cache.Close()
	showFirst(metrics.NewCacheCollector("card0", cache))
	// Output: pinpool_cache_deregistration_errors_total
}

func ExampleNewPoolCollector() {
	pool := must(mpool.New(mpool.Config{}))
	defer pool.Close()
	showFirst(metrics.NewPoolCollector("blocks", pool))
	// Output: pinpool_pool_allocation_failures_total
}

func ExampleNewListenerCollector() {
	listener := must(tcp.Listen("127.0.0.1:0", tcp.Config{}))
	defer listener.Close()
	showFirst(metrics.NewListenerCollector("server", listener))
	// Output: pinpool_listener_admitted_total
}

func ExampleNewConnCollector() {
	listener := must(tcp.Listen("127.0.0.1:0", tcp.Config{}))
	defer listener.Close()
	conn := must(tcp.Dial(context.Background(), listener.Addr().String(), tcp.Config{}))
	defer conn.Close()
	showFirst(metrics.NewConnCollector("upstream", conn))
	// Output: pinpool_conn_credit_wait_seconds_total
}
