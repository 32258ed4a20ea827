package handshake

import (
	"errors"
	"net"
	"reflect"
)

// A Kit is the parts of a link, of which package auto puts several behind one port.
type Kit struct {
	// Wrap takes over a connection, and makes of it the socket that Setup needs.
	Wrap  func(net.Conn, Role) (net.Conn, error)
	Setup Setup
	// Close frees what a listener's Setup has kept. It may be nil.
	Close func() error
}

// kits has a func(Config) (Kit, error) for the Config of each link. A method of Config would be a promise to users.
var kits = map[reflect.Type]any{}

// OfferKit is for a link's init function.
func OfferKit[Config any](kit func(Config) (Kit, error)) { kits[reflect.TypeFor[Config]()] = kit }

// KitOf checks a link's Config, and returns its Kit.
func KitOf[Config any](cfg Config) (Kit, error) {
	return kits[reflect.TypeFor[Config]()].(func(Config) (Kit, error))(cfg)
}

// Met is what the Wrap of shared memory takes: a socket to a peer that was met through a host:port.
type Met struct {
	*net.UnixConn
	Through string
}

// ErrTryAnother marks the failure of a Setup after which the peer may come again for another link. It rejects nobody.
var ErrTryAnother = errors.New("this link cannot be had")

// An Explainer is a socket that knows why its connection has no better link.
type Explainer interface{ NoBetterLink() error }
