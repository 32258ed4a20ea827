package stream_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
	"github.com/pinpool/pinpool/transport/stream"
)

func serveHTTP(f *tt.Fixture) {
	f.Sub("1.1", func(f *tt.Fixture) { testHTTP(f, "HTTP/1.1", (*httptest.Server).Start) })
	f.Sub("2 with TLS", func(f *tt.Fixture) { testHTTP(f, "HTTP/2.0", (*httptest.Server).StartTLS) })
}

func testHTTP(f *tt.Fixture, protocol string, start func(*httptest.Server)) {
	hanging, released := make(chan struct{}), make(chan struct{})
	mux := http.NewServeMux()
	mux.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // the client checks it
		_, _ = w.Write(body)
	})
	mux.HandleFunc("/hang", func(_ http.ResponseWriter, r *http.Request) {
		close(hanging)
		<-r.Context().Done()
		close(released)
	})
	l := f.Listen(defaults)
	server := &httptest.Server{
		Listener:    stream.NewListener(l),
		Config:      &http.Server{Handler: mux, ReadTimeout: tt.Patience, WriteTimeout: tt.Patience},
		EnableHTTP2: true,
	}
	start(server)
	defer server.Close()

	var dials atomic.Int32
	client := server.Client()
	client.Transport.(*http.Transport).MaxConnsPerHost = 1
	client.Transport.(*http.Transport).DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
		dials.Add(1)
		c, err := f.Transport.Dial(ctx, l.Addr().String(), defaults)
		if err != nil {
			return nil, err
		}
		return stream.New(c), nil
	}
	url := "http://example.com" // only a name, which the server's certificate has
	if server.TLS != nil {
		url = "https://example.com"
	}

	// After each request the server ends its waiting Read with a deadline, and keeps the connection.
	for _, size := range []int{0, 1, 5000, tt.Large, 1} {
		want := tt.Pattern(size, size)
		response, err := client.Post(url+"/echo", "", bytes.NewReader(want))
		f.Must(err)
		expectAll(f, response.Body, want)
		if f.Must(response.Body.Close()); response.Proto != protocol {
			f.Fatalf("the protocol is %s, want %s", response.Proto, protocol)
		}
	}
	if n := dials.Load(); n != 1 {
		f.Errorf("the client has dialed %d times, want once", n)
	}

	ctx, cancel := context.WithCancel(f.Ctx)
	go func() { <-hanging; cancel() }()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url+"/hang", nil)
	f.Must(err)
	_, err = client.Do(request)
	f.Is("a request that was given up", err, context.Canceled)
	f.Must(f.Go(func() error { <-released; return nil })())
}
