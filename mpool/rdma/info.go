package rdma

import (
	"fmt"
	"iter"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/Mellanox/rdmamap"

	"github.com/pinpool/pinpool/numa"
)

// Info describes a device as sysfs shows it.
type Info struct {
	Name        string    // such as "mlx5_0"
	Node        numa.Node // numa.Unknown for a software device
	CharDevices []string  // the files in /dev/infiniband that a container needs
	Ports       []Port
	// RC says that it has the reliable connections of InfiniBand and RoCE, which iWARP and EFA lack.
	RC bool
}

// Port describes one port of a device.
type Port struct {
	Device    string
	Number    int // from 1
	Active    bool
	State     string // such as "ACTIVE" or "DOWN"
	LinkLayer string // "InfiniBand", or "Ethernet" for RoCE
	Rate      string // such as "200 Gb/sec (4X HDR)"
}

// GID is an entry in a port's table of addresses.
type GID struct {
	Index  int
	Addr   netip.Addr // an IPv4 address if the entry holds one
	RoCEv2 bool
	Netdev string // the network interface of a RoCE entry
}

// Routable reports whether g is a RoCE address that reaches beyond its own link.
func (g GID) Routable() bool { return g.RoCEv2 && !g.Addr.IsLinkLocalUnicast() }

// List returns the devices that this process can see, sorted by name. It needs
// neither cgo nor libibverbs.
func List() []Info {
	names := rdmamap.GetRdmaDeviceList()
	slices.Sort(names)
	devices := make([]Info, len(names))
	files := charDevices()
	for i, name := range names {
		devices[i] = describe(name, files)
	}
	return devices
}

// charDevices returns the files of all devices by their names, in one pass. The file that they share is under "".
func charDevices() map[string][]string {
	files := map[string][]string{}
	for _, class := range []string{rdmamap.RdmaIbUcmDir, rdmamap.RdmaUmadDir, rdmamap.RdmaUverbsDir} {
		entries, _ := os.ReadDir(class) // a class is missing until its module is loaded
		for _, e := range entries {
			if name := readText(class, e.Name(), "ibdev"); name != "" {
				files[name] = append(files[name], filepath.Join(rdmamap.RdmaDeviceDir, e.Name()))
			}
		}
	}
	if _, err := os.Stat(filepath.Join(rdmamap.RdmaDeviceDir, "rdma_cm")); err == nil {
		files[""] = []string{filepath.Join(rdmamap.RdmaDeviceDir, "rdma_cm")}
	}
	return files
}

// readText returns a file of sysfs, or "" if there is none.
func readText(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}

func describe(name string, files map[string][]string) Info {
	info := Info{
		Name:        name,
		Node:        numa.DeviceNode(filepath.Join(rdmamap.RdmaClassDir, name, "device")),
		CharDevices: slices.Concat(files[name], files[""]),
		RC:          strings.HasPrefix(readText(rdmamap.RdmaClassDir, name, "node_type"), "1:"), // a channel adapter
	}
	for _, port := range rdmamap.GetPorts(name) {
		number, err := strconv.Atoi(port)
		if err != nil {
			continue
		}
		p := Port{Device: name, Number: number}
		_, p.State, _ = strings.Cut(p.read("state"), ": ")
		p.Active = p.State == "ACTIVE"
		p.LinkLayer, p.Rate = p.read("link_layer"), p.read("rate")
		info.Ports = append(info.Ports, p)
	}
	slices.SortFunc(info.Ports, func(a, b Port) int { return a.Number - b.Number })
	return info
}

// Netdevs returns the network interfaces that lie on the device, for RoCE or
// IP over InfiniBand. It searches all GID tables, which takes a while.
func (i Info) Netdevs() ([]string, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("rdma: %w", err)
	}
	var names []string
	for _, netdev := range interfaces {
		// An error only says that the interface has no device.
		if device, _ := rdmamap.GetRdmaDeviceForNetdevice(netdev.Name); device == i.Name {
			names = append(names, netdev.Name)
		}
	}
	return names, nil
}

// read returns an attribute of the port, or "" if it has none. The kernel
// refuses to read the attributes of an unused GID.
func (p Port) read(attribute string) string {
	return readText(rdmamap.RdmaClassDir, p.Device, "ports", strconv.Itoa(p.Number), attribute)
}

// Gbps is the number in Rate, or 0 if there is none.
func (p Port) Gbps() float64 {
	number, _, _ := strings.Cut(p.Rate, " ")
	gbps, _ := strconv.ParseFloat(number, 64)
	return gbps
}

// PKeys yields the index and the value of each partition key in the port's table.
// The top bit of a value stands for full membership.
func (p Port) PKeys() iter.Seq2[int, uint16] {
	return func(yield func(int, uint16) bool) {
		for index := 0; ; index++ {
			key, err := strconv.ParseUint(p.read("pkeys/"+strconv.Itoa(index)), 0, 16)
			if err != nil || key&0x7fff != 0 && !yield(index, uint16(key)) {
				return
			}
		}
	}
}

// GIDs yields the entries that are in use, by rising index. Each slot of the
// table, used or not, costs a read from sysfs.
func (p Port) GIDs() iter.Seq[GID] {
	return func(yield func(GID) bool) {
		for index := 0; ; index++ {
			slot := strconv.Itoa(index)
			addr, err := netip.ParseAddr(p.read("gids/" + slot))
			if err != nil {
				return
			}
			// An unused slot is zero, apart from an InfiniBand subnet's prefix.
			if raw := addr.As16(); [8]byte(raw[8:]) == [8]byte{} {
				continue
			}
			v2 := p.read("gid_attrs/types/"+slot) == "RoCE v2"
			if !yield(GID{index, addr.Unmap(), v2, p.read("gid_attrs/ndevs/" + slot)}) {
				return
			}
		}
	}
}

// Counters returns the port's standard counters and its driver's, by their
// names in sysfs.
func (p Port) Counters() (map[string]uint64, error) {
	standard, err := rdmamap.GetRdmaSysfsStats(p.Device, p.Number)
	driver, driverErr := rdmamap.GetRdmaSysfsHwStats(p.Device, p.Number)
	if err != nil && driverErr != nil { // most devices lack one kind
		return nil, fmt.Errorf("rdma: reading the counters of %s: %w", p.Device, err)
	}
	counters := make(map[string]uint64)
	for _, c := range slices.Concat(standard, driver) {
		counters[c.Name] = c.Value
	}
	return counters, nil
}

// ActivePorts returns the ports that can carry traffic, at least one. A device
// name or a port number, unless it is zero, narrows the choice. The error
// matches ErrNoDevice or ErrPortDown.
func ActivePorts(device string, number int) ([]Port, error) {
	var names, states []string
	var active []Port
	for _, info := range List() {
		names = append(names, info.Name)
		for _, p := range info.Ports {
			switch {
			case device != "" && device != p.Device, number != 0 && number != p.Number:
			case p.Active:
				active = append(active, p)
			default:
				states = append(states, fmt.Sprintf("port %d of %s is %s", p.Number, p.Device, p.State))
			}
		}
	}
	switch {
	case active != nil:
		return active, nil
	case states != nil:
		return nil, fmt.Errorf("%w: %s; check the cable, and bring up the network interface (RoCE) "+
			"or start a subnet manager (InfiniBand)", ErrPortDown, strings.Join(states, ", "))
	case names == nil:
		return nil, fmt.Errorf("%w: %s is empty; load the card's driver, or make a software device "+
			"with `rdma link add rxe0 type rxe netdev eth0`", ErrNoDevice, rdmamap.RdmaClassDir)
	case device != "" && !slices.Contains(names, device):
		return nil, fmt.Errorf("%w named %q; choose one of %s", ErrNoDevice, device, strings.Join(names, ", "))
	default:
		return nil, fmt.Errorf("%w with a port %d; `pinpool doctor` lists the ports", ErrNoDevice, number)
	}
}
