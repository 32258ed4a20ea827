package verbs

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/pinpool/pinpool/internal/verbstest"
	"github.com/pinpool/pinpool/mpool/rdma"
)

func TestChooseOrigin(t *testing.T) {
	type devices = []verbstest.FakeDevice
	roce := verbstest.FakeDevice{Name: "a", GIDs: []string{
		"fe80::1 v1", "fe80::1 v2", "::ffff:169.254.0.1 v2", "2001:db8::1 v1", "2001:db8::1 v2", "",
		"::ffff:192.0.2.1 v1", "::ffff:192.0.2.1 v2", "::ffff:192.0.2.2 v2",
	}}
	second := verbstest.FakeDevice{Name: "b", GIDs: []string{"::ffff:198.51.100.1 v2"}}
	linkLocal := verbstest.FakeDevice{Name: "a", GIDs: roce.GIDs[:2]}
	infiniBand := verbstest.FakeDevice{Name: "ib", LinkLayer: "InfiniBand", GIDs: []string{"fe80::2 v1", "fe80::"}}
	for name, c := range map[string]struct {
		devices     devices
		local, want string
		index       *int
	}{
		"the socket's address":       {devices{roce}, "::ffff:192.0.2.2", "a 8 RoCE v2 over IPv4", nil},
		"that on a second device":    {devices{roce, second}, "198.51.100.1", "b 0 RoCE v2 over IPv4", nil},
		"that, though link-local":    {devices{roce}, "fe80::1%eth0", "a 1 RoCE v2 over IPv6", nil},
		"routable, for loopback":     {devices{roce}, "127.0.0.1", "a 7 RoCE v2 over IPv4", nil},
		"routable, of the family":    {devices{roce}, "2001:db8:1::9", "a 4 RoCE v2 over IPv6", nil},
		"routable, of the other":     {devices{linkLocal, second}, "::1", "b 0 RoCE v2 over IPv4", nil},
		"link-local v2 before v1":    {devices{linkLocal}, "127.0.0.1", "a 1 RoCE v2 over IPv6", nil},
		"InfiniBand before that":     {devices{linkLocal, infiniBand}, "203.0.113.1", "ib 0 InfiniBand", nil},
		"the GID behind IPoIB":       {devices{roce, infiniBand}, "fe80::2", "ib 0 InfiniBand", nil},
		"whatever the override says": {devices{roce}, "192.0.2.2", "a 0 RoCE v1", new(0)},
	} {
		t.Run(name, func(t *testing.T) {
			verbstest.FakeSysfs(t, c.devices...)
			ports, err := rdma.ActivePorts("", 0)
			check(t, err)
			o, err := chooseOrigin(ports, c.index, netip.MustParseAddr(c.local))
			if got := fmt.Sprint(o.port.Device, " ", o.gid.Index, " ", o.fabric()); err != nil || got != c.want {
				t.Errorf("got %s (error: %v), want %s", got, err, c.want)
			}
		})
	}

	verbstest.FakeSysfs(t, verbstest.FakeDevice{Name: "a", GIDs: []string{""}})
	ports, err := rdma.ActivePorts("", 0)
	check(t, err)
	_, err = chooseOrigin(ports, nil, netip.IPv6Loopback())
	wantError(t, err, rdma.ErrPortDown, "has no GID")
	_, err = chooseOrigin(ports, new(0), netip.IPv6Loopback())
	wantError(t, err, nil, "Config.GIDIndex")
}

func TestInfiniBandIsNotGlobalWithinASubnet(t *testing.T) {
	ours := sampleEndpoint
	ours.Fabric, ours.PKey = infiniBand, 0xffff
	theirs := ours
	theirs.GID[15], theirs.LID, theirs.MTU = 2, 7, 512
	theirs.GID[5]++ // a floating LID
	if r, err := routeBetween(ours, theirs, 9); err != nil || r.Global || r.PeerLID != 7 || r.MTU != 512 {
		t.Errorf("got %+v and %v", r, err)
	}
}
