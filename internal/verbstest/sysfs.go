package verbstest

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/Mellanox/rdmamap"
)

// FakeDevice describes a device with one port, for choices and faults that the
// guest's device cannot show.
type FakeDevice struct {
	Name      string
	State     string   // the default is active
	LinkLayer string   // the default is Ethernet
	GIDs      []string // each "ADDRESS v1", "ADDRESS v2", or "" for an unused slot
}

// FakeSysfs makes the devices the only ones that package rdma lists, for the
// length of the test. It returns the empty directory that stands for /dev/infiniband.
func FakeSysfs(t testing.TB, devices ...FakeDevice) string {
	t.Helper()
	root := t.TempDir()
	for _, dir := range []*string{&rdmamap.RdmaClassDir, &rdmamap.RdmaUverbsDir, &rdmamap.RdmaDeviceDir} {
		old := *dir
		*dir = t.TempDir()
		t.Cleanup(func() { *dir = old })
	}
	write := func(path, text string) {
		Check(t, os.MkdirAll(filepath.Dir(path), 0o755))
		Check(t, os.WriteFile(path, []byte(text+"\n"), 0o644))
	}
	for i, d := range devices {
		dir := filepath.Join(root, d.Name)
		Check(t, os.Symlink(dir, filepath.Join(rdmamap.RdmaClassDir, d.Name)))
		write(fmt.Sprintf("%s/uverbs%d/ibdev", rdmamap.RdmaUverbsDir, i), d.Name)
		write(dir+"/device/numa_node", "0")
		write(dir+"/node_type", "1: CA")
		port := dir + "/ports/1"
		write(port+"/state", cmp.Or(d.State, "4: ACTIVE"))
		write(port+"/link_layer", cmp.Or(d.LinkLayer, "Ethernet"))
		for index, gid := range d.GIDs {
			addr, version, _ := strings.Cut(cmp.Or(gid, "::"), " ")
			write(fmt.Sprint(port, "/gids/", index), netip.MustParseAddr(addr).StringExpanded())
			write(fmt.Sprint(port, "/gid_attrs/types/", index), map[string]string{"v1": "IB/RoCE v1", "v2": "RoCE v2"}[version])
			write(fmt.Sprint(port, "/gid_attrs/ndevs/", index), "eth0")
		}
	}
	return rdmamap.RdmaDeviceDir
}
