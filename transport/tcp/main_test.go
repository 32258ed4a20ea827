package tcp

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"math/big"
	"net"
	"testing"
	"time"

	"github.com/pinpool/pinpool/internal/testenv"
	"github.com/pinpool/pinpool/transport"
	tt "github.com/pinpool/pinpool/transport/internal/transporttest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const loopback = "127.0.0.1:0"

var (
	secret         = []byte("sixteen or more bytes")
	plain, withTLS = register("plain", nil, 6), register("tls", certified(1), 60)
)

// certified returns settings for both ends. They follow from the seed, so that a child process has the same.
func certified(seed byte) *tls.Config {
	key := ed25519.NewKeyFromSeed(append(make([]byte, ed25519.SeedSize-1), seed))
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC), IPAddresses: []net.IP{{127, 0, 0, 1}}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		panic(err)
	}
	certificate, _ := x509.ParseCertificate(der) // it has just been made
	roots := x509.NewCertPool()
	roots.AddCert(certificate)
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}, RootCAs: roots, ClientCAs: roots}
}

func register(name string, withTLS *tls.Config, allocs float64) *tt.Transport {
	return tt.Register(tt.Transport{
		Name:    name,
		Address: func(testing.TB) string { return loopback },
		Listen: func(address string, cfg transport.Config) (*transport.Listener, error) {
			return Listen(address, Config{Config: cfg, Secret: secret, TLS: withTLS})
		},
		Dial: func(ctx context.Context, address string, cfg transport.Config) (*transport.Conn, error) {
			return Dial(ctx, address, Config{Config: cfg, Secret: secret, TLS: withTLS})
		},
		Path: func(tt.Kind) transport.Path { return transport.PathPipelined },
		// Package net allocates when a wait for the socket is interrupted, and TLS for each record.
		Allocs: allocs,
	})
}

func TestConformance(t *testing.T)        { plain.Conform(t) }
func TestConformanceWithTLS(t *testing.T) { withTLS.Conform(t) }
func TestFaults(t *testing.T)             { plain.Faults(t) }
func TestSoak(t *testing.T)               { plain.Soak(t) }
func TestRevoking(t *testing.T)           { plain.Revoking(t, 2000) }
