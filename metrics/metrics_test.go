package metrics_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/internal/readable"
	"github.com/pinpool/pinpool/metrics"
	"github.com/pinpool/pinpool/mpool"
	"github.com/pinpool/pinpool/rcache"
	"github.com/pinpool/pinpool/transport"
	"github.com/pinpool/pinpool/transport/tcp"
)

type card struct{}

func (card) Register(rcache.Region, access.Flags) (int, error) { return 1, nil }
func (card) Deregister(int) error                              { return nil }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// used is one of each source, after some work.
type used struct {
	cache    *rcache.Cache[int]
	pool     *mpool.Pool
	listener *transport.Listener
	conn     *transport.Conn
	buffer   []byte
}

func use(t testing.TB) (u used) {
	var errs [3]error
	u.cache, errs[0] = rcache.New(card{}, rcache.Config{NoRemoteReuse: true})
	u.pool, errs[1] = mpool.New(mpool.Config{})
	u.listener, errs[2] = tcp.Listen("127.0.0.1:0", tcp.Config{})
	check(t, errors.Join(errs[:]...))
	b, err := u.pool.Alloc(1 << 20)
	check(t, err)
	u.buffer = b.Bytes()
	for _, flags := range []access.Flags{access.ReadWrite, access.ReadWrite, access.RemoteRead} {
		h, err := u.cache.Acquire(u.buffer, flags)
		check(t, err)
		h.Release()
	}
	u.conn, err = tcp.Dial(t.Context(), u.listener.Addr().String(), tcp.Config{})
	check(t, err)
	server, err := u.listener.Accept(t.Context())
	check(t, err)
	recv, err := server.StartRecv(1, transport.Bytes(make([]byte, 1<<20)))
	check(t, errors.Join(err, u.conn.Send(t.Context(), 1, u.buffer)))
	recv.Free()
	t.Cleanup(func() {
		b.Free()
		check(t, errors.Join(server.Close(), u.conn.Close(), u.listener.Close(), u.cache.Close(), u.pool.Close()))
	})
	return u
}

func TestCollectors(t *testing.T) {
	u, registry := use(t), prometheus.NewPedanticRegistry()
	registry.MustRegister(metrics.NewCacheCollector("c", u.cache), metrics.NewPoolCollector("p", u.pool), metrics.NewPoolCollector("same", u.pool),
		metrics.NewListenerCollector("l", u.listener), metrics.NewConnCollector("peer", u.conn))
	problems, err := testutil.GatherAndLint(registry)
	if check(t, err); len(problems) > 0 {
		t.Errorf("the linter finds %+v", problems)
	}
	families, err := registry.Gather()
	check(t, err)
	got := map[string]float64{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			key := family.GetName()
			for _, label := range m.GetLabel() {
				key += " " + label.GetValue()
			}
			got[key] = m.GetCounter().GetValue() + m.GetGauge().GetValue()
		}
	}
	for key, want := range map[string]float64{
		"pinpool_cache_hits_total c":                                1,
		"pinpool_cache_uncached_total c remote keys are not reused": 1,
		"pinpool_cache_rights_bytes c local-write":                  1 << 20,
		"pinpool_pool_in_use_bytes p":                               1 << 20,
		"pinpool_pool_allocations_total same":                       1,
		"pinpool_conn_bytes_total peer sent pipelined":              1 << 20,
		"pinpool_conn_fallbacks_total peer no-direct-path":          1,
		"pinpool_listener_messages_total received l pipelined":      1,
		"pinpool_listener_connections l":                            1,
	} {
		if got[key] != want {
			t.Errorf("%s is %v, want %v", key, got[key], want)
		}
	}
}

func TestStatisticsReadWell(t *testing.T) {
	u := use(t)
	far, err := mpool.New(mpool.Config{HugePages: true, ChunkSize: 2 << 20})
	check(t, err)
	defer far.Close()
	b, err := far.Alloc(1)
	check(t, err)
	defer b.Free()
	wants := []string{"remote keys are not reused", "local-write", "pipelined", "no-direct-path"}
	if fallback := far.Stats().Fallback; fallback != nil { // unless the machine has huge pages
		wants = append(wants, fallback.Error()[:20])
	}
	var asJSON, asText bytes.Buffer
	for _, handler := range []slog.Handler{slog.NewJSONHandler(&asJSON, nil), slog.NewTextHandler(&asText, nil)} {
		slog.New(handler).Info("now", "cache", u.cache.Stats(), "pool", far.Stats(), "conn", u.conn.Stats())
	}
	for _, want := range wants {
		if !strings.Contains(asJSON.String(), want) || !strings.Contains(asText.String(), want) {
			t.Errorf("%q is missing from %s or %s", want, &asJSON, &asText)
		}
	}
	if text, err := json.Marshal(readable.Error(rcache.ErrInvalid)); err != nil || !bytes.Contains(text, []byte(rcache.ErrInvalid.Error())) {
		t.Errorf("an error is encoded as %s (error: %v)", text, err)
	}
}

func TestNamesAndNumbersBothDecode(t *testing.T) {
	type settings struct {
		Forbid  transport.Path
		Flags   access.Flags
		Reasons map[rcache.Reason]int
	}
	for _, text := range []string{
		`{"Forbid":72,"Flags":2,"Reasons":{"2":1}}`,
		`{"Forbid":"pipelined|staged","Flags":"remote-read","Reasons":{"System V segment":1}}`,
	} {
		var got settings
		if check(t, json.Unmarshal([]byte(text), &got)); got.Forbid != transport.PathPipelined|transport.PathStaged || got.Flags != access.RemoteRead || got.Reasons[2] != 1 {
			t.Errorf("%s gives %+v", text, got)
		}
	}
	var back settings
	text, err := json.Marshal(settings{Forbid: 1 << 12, Flags: 1 << 20})
	if check(t, errors.Join(err, json.Unmarshal(text, &back))); back.Forbid != 1<<12 || back.Flags != 1<<20 || json.Unmarshal([]byte(`{"Flags":"all"}`), &back) == nil {
		t.Errorf("%s gives %+v, or an unknown name passes", text, back)
	}
}

// BenchmarkHitWhileScraping reports the time of hits under a thousand scrapes a second, over that of hits alone.
func BenchmarkHitWhileScraping(b *testing.B) {
	u, registry := use(b), prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCacheCollector("c", u.cache))
	hits := func() time.Duration {
		began := time.Now()
		for range 2_000_000 {
			h, _ := u.cache.Acquire(u.buffer, access.ReadWrite)
			h.Release()
		}
		return time.Since(began)
	}
	var alone, scraped time.Duration
	for b.Loop() {
		alone += hits()
		var scraper sync.WaitGroup
		stop := make(chan struct{})
		scraper.Go(func() {
			for tick := time.Tick(time.Millisecond); ; {
				select {
				case <-tick:
					_, _ = registry.Gather()
				case <-stop:
					return
				}
			}
		})
		scraped += hits()
		close(stop)
		scraper.Wait()
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(scraped)/float64(alone), "of-unscraped")
}
