package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/internal/ibv"
	"github.com/pinpool/pinpool/mpool/rdma"
	"github.com/pinpool/pinpool/numa"
)

const (
	maxGIDIndex    = 255 // the last entry that a queue pair can name
	linkInfiniBand = "InfiniBand"
)

// origin is the port and address that a connection's packets leave from.
type origin struct {
	port rdma.Port
	gid  rdma.GID

	pkey      uint16 // on InfiniBand
	pkeyIndex int
}

func (o origin) String() string {
	return fmt.Sprintf("%s port %d (GID %d, %v)", o.port.Device, o.port.Number, o.gid.Index, o.gid.Addr)
}

// fabric is a kind of packet. Both ends must use the same.
type fabric uint8

const (
	infiniBand fabric = iota
	roceV1
	roceV2IPv4
	roceV2IPv6
)

var fabricNames = [...]string{"InfiniBand", "RoCE v1", "RoCE v2 over IPv4", "RoCE v2 over IPv6"}

func (f fabric) String() string { return fabricNames[f] }

func (o origin) fabric() fabric {
	switch {
	case o.port.LinkLayer == linkInfiniBand:
		return infiniBand
	case !o.gid.RoCEv2:
		return roceV1
	case o.gid.Addr.Is4():
		return roceV2IPv4
	default:
		return roceV2IPv6
	}
}

// rank orders origins. Two ends that rank alike are likely to reach each other.
type rank int

const (
	rankV1 rank = iota + 1
	rankLinkLocal
	rankOtherFamily
	rankRoutable // or InfiniBand
	rankSameAddress
)

// rank judges o for a TCP connection whose own address is local.
func (o origin) rank(local netip.Addr) rank {
	switch {
	case o.fabric() == roceV1:
		return rankV1
	case o.gid.Addr == local:
		return rankSameAddress
	case o.fabric() == infiniBand:
		return rankRoutable
	case !o.gid.Routable():
		return rankLinkLocal
	case o.gid.Addr.Is4() != local.Is4():
		return rankOtherFamily
	default:
		return rankRoutable
	}
}

// chooseOrigin returns the first origin of the highest rank. index may be nil.
func chooseOrigin(ports []rdma.Port, index *int, local netip.Addr) (origin, error) {
	local = local.Unmap().WithZone("")
	// Tables are long and slow to read, so stop at one that cannot be beaten.
	enough := rankSameAddress
	if local.IsLoopback() || local.IsUnspecified() {
		enough = rankRoutable
	}
	var best origin
	var bestRank rank
	for _, port := range ports {
		for gid := range port.GIDs() {
			if gid.Index > maxGIDIndex || index != nil && gid.Index != *index {
				continue
			}
			if o := (origin{port: port, gid: gid}); o.rank(local) > bestRank {
				best, bestRank = o, o.rank(local)
			}
			if bestRank >= enough {
				return best, nil
			}
			if index != nil || port.LinkLayer == linkInfiniBand {
				break
			}
		}
	}
	switch {
	case bestRank > 0:
		return best, nil
	case index != nil:
		return best, fmt.Errorf("verbs: Config.GIDIndex is %d, which no active port has in use; `pinpool doctor` lists the entries", *index)
	default:
		return best, fmt.Errorf("%w: %s has no GID; give its network interface an address, "+
			"in this process's network namespace", rdma.ErrPortDown, ports[0].Device)
	}
}

// gidBehind returns the GID of the InfiniBand port that has the IP address, or
// the zero Addr. It is the end of the hardware address of an IPoIB interface.
func gidBehind(ip netip.Addr) netip.Addr {
	const ipoibAddrSize = 4 + 16
	interfaces, _ := net.Interfaces() // without them any active port is taken
	for _, i := range interfaces {
		if len(i.HardwareAddr) != ipoibAddrSize {
			continue
		}
		addrs, _ := i.Addrs()
		for _, addr := range addrs {
			if prefix, ok := addr.(*net.IPNet); ok && prefix.IP.Equal(ip.AsSlice()) {
				return netip.AddrFrom16([16]byte(i.HardwareAddr[4:]))
			}
		}
	}
	return netip.Addr{}
}

// choosePKey finds a partition in the port's table, with full membership if it has that.
func (o *origin) choosePKey(want uint16) error {
	if o.fabric() != infiniBand {
		return nil
	}
	var has []string
	for index, key := range o.port.PKeys() {
		if want = cmp.Or(want, key); key|fullMember == want|fullMember && key > o.pkey {
			o.pkey, o.pkeyIndex = key, index
		}
		if has = append(has, fmt.Sprintf("%#04x", key)); o.pkey&fullMember != 0 {
			break
		}
	}
	if o.pkey == 0 {
		return fmt.Errorf("verbs: port %d of %s is not in the partition %#04x; set Config.PKey to one of %v, or ask the fabric's administrator",
			o.port.Number, o.port.Device, want, has)
	}
	return nil
}

// ports returns those that cfg allows and that can carry a connection: the near ones first, and of those the fastest.
func (cfg settings) ports() ([]rdma.Port, error) {
	if !ibv.Supported {
		_, err := rdma.Open(cfg.DeviceName, rdma.Config{}) // for its account of why not
		return nil, err
	}
	ports, err := rdma.ActivePorts(cfg.DeviceName, cfg.Port)
	if err != nil {
		return nil, err
	}
	devices, first := map[string]rdma.Info{}, ports[0].Device
	for _, info := range rdma.List() {
		devices[info.Name] = info
	}
	if ports = slices.DeleteFunc(ports, func(p rdma.Port) bool { return !devices[p.Device].RC }); len(ports) == 0 {
		return nil, fmt.Errorf("%w with reliable connections: %s is neither InfiniBand nor RoCE; put an iWARP card into RoCE mode, or use another: %w",
			rdma.ErrNoDevice, first, errors.ErrUnsupported)
	}
	if len(ports) > 1 {
		near := nearNodes(cfg.Near)
		distance := func(p rdma.Port) int {
			if slices.Contains(near, devices[p.Device].Node) {
				return 0
			}
			return 1
		}
		slices.SortStableFunc(ports, func(p, q rdma.Port) int { return cmp.Or(distance(p)-distance(q), cmp.Compare(q.Gbps(), p.Gbps())) })
	}
	return ports, nil
}

// nearNodes does not ask where this thread runs now, so that an unbound process always chooses alike.
func nearNodes(p numa.Placement) (nodes []numa.Node) {
	if node, ok := p.Node(); ok {
		return []numa.Node{node}
	}
	var allowed unix.CPUSet
	_ = unix.SchedGetaffinity(os.Getpid(), &allowed) // without either of these, no card is nearer than another
	topology, _ := numa.ReadTopology()
	for _, n := range topology.Nodes {
		if slices.ContainsFunc(n.CPUs, allowed.IsSet) {
			nodes = append(nodes, n.Node)
		}
	}
	return nodes
}

// open chooses the origin for a TCP connection whose own address is local, and returns its adapter, which the
// caller must release. A container sees every device and may open only its own, so it tries each in turn.
func (cfg settings) open(local netip.Addr) (a *adapter, from origin, first error) {
	ports, err := cfg.ports()
	if err != nil {
		return nil, from, err
	}
	if slices.ContainsFunc(ports, func(p rdma.Port) bool { return p.LinkLayer == linkInfiniBand }) {
		local = cmp.Or(gidBehind(local), local)
	}
	for len(ports) > 0 {
		if from, err = chooseOrigin(ports, cfg.GIDIndex, local); err != nil {
			return nil, from, cmp.Or(first, err)
		}
		if err = from.choosePKey(cfg.PKey); err == nil {
			a, err = useAdapter(adapterKey{from.port.Device, cfg.Device})
		}
		if err == nil {
			return a, from, nil
		}
		first, ports = cmp.Or(first, err), slices.DeleteFunc(ports, func(p rdma.Port) bool { return p == from.port })
	}
	return nil, from, first
}
