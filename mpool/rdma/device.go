// Package rdma registers memory with InfiniBand and RoCE devices.
//
// A [Device] has a registration cache for memory from anywhere, and makes pools
// whose buffers are registered ahead of time. Use [Open], or [Adopt] the
// protection domain of your own verbs code. Close in this order: whatever uses
// keys, then buffers and cache handles, pools, the Device, and last an adopted
// protection domain.
//
// The package loads libibverbs at run time, so building needs no RDMA headers.
// It has been run on soft-RoCE and on simulated cards, and on no real one.
package rdma

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/rcache"
)

// Config configures a Device. The zero value takes the limits of the device and
// of the process.
type Config struct {
	// Cache sets the limits of the device's cache, which also counts the chunks
	// of its pools.
	Cache rcache.Config
	// MaxRegionBytes lowers the size of the largest registration. It is at least
	// a page.
	MaxRegionBytes int64
	// RelaxedOrdering lets the device reorder its accesses to registered memory, which some
	// platforms need for full speed. Set it unless you watch memory, in place of completions, for data to arrive.
	RelaxedOrdering bool
}

// A Device is a protection domain on an RDMA device, with its registration
// cache. It is safe for concurrent use.
type Device struct {
	info      Info
	cfg       Config
	registrar *registrar
	cache     *rcache.Cache[MR]
	closed    atomic.Bool
}

// Open opens the named device, or for "" the first that has an active port and can be
// opened, preferring one with RC. The error matches
// ErrNoLibrary, ErrNoDevice, ErrPortDown or ErrPermission if one
// of them is the cause.
func Open(name string, cfg Config) (*Device, error) {
	if !ibv.Supported {
		return nil, load()
	}
	ports, err := ActivePorts(name, 0)
	if err != nil {
		return nil, err
	}
	var withRC, others []Info
	for _, info := range List() {
		switch {
		case !slices.ContainsFunc(ports, func(p Port) bool { return p.Device == info.Name }):
		case info.RC:
			withRC = append(withRC, info)
		default:
			others = append(others, info)
		}
	}
	var first error
	for _, info := range append(withRC, others...) { // a container sees all devices, and may open only its own
		d, err := open(info, cfg)
		if err == nil {
			return d, nil
		}
		first = cmp.Or(first, err)
	}
	return nil, cmp.Or(first, fmt.Errorf("%w: %s has just gone; see the kernel's log", ErrNoDevice, ports[0].Device))
}

func open(info Info, cfg Config) (*Device, error) {
	if err := cmp.Or(load(), checkAccess(info)); err != nil {
		return nil, err
	}
	domain, err := ibv.Open(info.Name)
	if errors.Is(err, syscall.ENODEV) {
		return nil, fmt.Errorf("%w for %s: no provider knows the device; install the package ibverbs-providers, "+
			"or the vendor's: %w", ErrNoLibrary, info.Name, errors.ErrUnsupported)
	}
	if err != nil {
		return nil, fmt.Errorf("rdma: opening %s: %w", info.Name, err)
	}
	return newDevice(info, newRegistrar(domain, true), cfg)
}

// Adopt makes a Device of pd, a *struct ibv_pd from the system's shared
// libibverbs. The protection domain and its context stay the caller's, who must
// keep them until Close has returned nil or, failing that, until the last
// buffer and handle have been given back.
func Adopt(pd unsafe.Pointer, cfg Config) (*Device, error) {
	if err := load(); err != nil {
		return nil, err
	}
	if pd == nil {
		return nil, errors.New("rdma: the protection domain is nil; pass the result of ibv_alloc_pd")
	}
	domain := ibv.Domain{Pointer: pd}
	return newDevice(describe(domain.Device(), charDevices()), newRegistrar(domain, false), cfg)
}

func load() error {
	switch err := ibv.Load(); {
	case err == nil:
		return nil
	case !ibv.Supported:
		return fmt.Errorf("%w without cgo; build with CGO_ENABLED=1 and a C compiler: %w", ErrNoLibrary, err)
	default:
		return fmt.Errorf("%w: %w; install rdma-core (libibverbs1 and ibverbs-providers on Debian): %w",
			ErrNoLibrary, err, errors.ErrUnsupported)
	}
}

// checkAccess finds out what libibverbs would not tell: it leaves out a device
// whose file is missing.
func checkAccess(info Info) error {
	i := slices.IndexFunc(info.CharDevices, func(path string) bool {
		return strings.HasPrefix(filepath.Base(path), "uverbs")
	})
	if i < 0 {
		return fmt.Errorf("%w for programs: %s has no uverbs file; run `modprobe ib_uverbs`", ErrNoDevice, info.Name)
	}
	f, err := os.OpenFile(info.CharDevices[i], os.O_RDWR, 0)
	switch {
	case err == nil:
		return f.Close()
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w %s: %w; make the file readable and writable, as rdma-core's udev rules do, "+
			"and give a container --device=%s", ErrPermission, info.Name, err, info.CharDevices[i])
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w file for %s; give a container --device=%s", ErrNoDevice, info.Name, info.CharDevices[i])
	default:
		return fmt.Errorf("rdma: opening %s: %w", info.Name, err)
	}
}

// newDevice takes over r.
func newDevice(info Info, r *registrar, cfg Config) (*Device, error) {
	d := &Device{info: info, cfg: cfg, registrar: r}
	r.domain.Relaxed = cfg.RelaxedOrdering
	if err := d.configure(cfg); err != nil {
		return nil, errors.Join(err, r.leave())
	}
	return d, nil
}

func (d *Device) configure(cfg Config) error {
	if cfg.MaxRegionBytes != 0 && cfg.MaxRegionBytes < int64(os.Getpagesize()) {
		return fmt.Errorf("rdma: Config.MaxRegionBytes is %d; use at least a page, or 0 for the device's limit", cfg.MaxRegionBytes)
	}
	limits, err := d.registrar.domain.Limits()
	if err != nil {
		return fmt.Errorf("rdma: %s: %w", d.info.Name, err)
	}
	d.registrar.maxRange = int64(min(limits.MaxRegionBytes, uint64(cmp.Or(cfg.MaxRegionBytes, math.MaxInt64))))
	d.cache, err = rcache.New[MR](d.registrar, cfg.Cache)
	return err
}

// Info describes the device as it was when it was opened.
func (d *Device) Info() Info { return d.info }

// Config is the one that the device was opened with.
func (d *Device) Config() Config { return d.cfg }

// PD returns the *struct ibv_pd, in which to make queue pairs that use the
// device's keys, or nil after Close. Its context member is the open device.
// Destroy those queue pairs before Close.
func (d *Device) PD() unsafe.Pointer {
	if d.closed.Load() {
		return nil
	}
	return d.registrar.domain.Pointer
}

// MaxRegionBytes is the size of the largest registration.
func (d *Device) MaxRegionBytes() int64 { return d.registrar.maxRange }

// Cache returns the device's cache, which Close closes. It refuses to register
// an undeclared private mapping of a file for reading, since the mapping would
// then stop following the file.
func (d *Device) Cache() *rcache.Cache[MR] { return d.cache }

// Registrar returns what the cache registers with, for a cache of your own. It
// asks the device for exactly the rights that it is given. It takes host memory
// only, and must not be given Go memory except by a cache, which pins it.
func (d *Device) Registrar() rcache.Registrar[MR] { return d.registrar }

// Close closes the cache and, unless it was adopted, the protection domain. If
// pools or handles still hold registrations, the error matches rcache.ErrInUse;
// they stay valid, and the domain is closed with the last of them. A second
// Close returns nil.
func (d *Device) Close() error {
	if d.closed.Swap(true) {
		return nil
	}
	err := d.cache.Close()
	if held := d.registrar.close(); held > 0 && !errors.Is(err, rcache.ErrInUse) {
		err = errors.Join(err, fmt.Errorf("%w: %d were made through the Registrar", rcache.ErrInUse, held))
	}
	return errors.Join(err, d.registrar.leave())
}
