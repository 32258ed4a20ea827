package doctor

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/internal/cgroup"
)

// A devicePolicy is that of the cgroup which decides which devices a process may open.
type devicePolicy struct {
	path string
	// Version 1 lists what is allowed, in lines such as "c 195:* rwm".
	allowed *string
	// Version 2 runs BPF programs, of which only the ids can be had, and only by root.
	filters      []uint32
	filtersKnown bool
}

func readDevicePolicy(p *proc.Process) devicePolicy {
	g, _ := cgroup.Find(p.Path("."), cgroup.Devices) // without it the policy is unknown
	c := devicePolicy{path: g.Path}
	if !g.V1 {
		c.filters, c.filtersKnown = deviceFilters(g.Dir)
	} else if list, err := os.ReadFile(g.Dir + "/devices.list"); err == nil {
		c.allowed = new(string(list))
	}
	return c
}

// denies reports whether the cgroup is known to keep a character device from
// being opened for reading and writing.
func (c devicePolicy) denies(device uint64) bool {
	if c.allowed == nil {
		return false
	}
	major, minor := unix.Major(device), unix.Minor(device)
	numbers := []string{"*:*", fmt.Sprint(major, ":*"), fmt.Sprint("*:", minor), fmt.Sprint(major, ":", minor)}
	for line := range strings.Lines(*c.allowed) {
		rule := strings.Fields(line)
		if len(rule) == 3 && rule[0] != "b" && slices.Contains(numbers, rule[1]) && strings.HasPrefix(rule[2], "rw") {
			return false
		}
	}
	return true
}

// deviceFilters returns the device programs in effect for a version 2 cgroup.
func deviceFilters(dir string) (ids []uint32, known bool) {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, false
	}
	defer unix.Close(fd)
	// The query of union bpf_attr, with room for the fields that newer kernels fill in.
	query := struct {
		target, attachType, flags, _ uint32
		ids                          *[64]uint32
		count                        uint32
		_                            [9]uint32
	}{target: uint32(fd), attachType: unix.BPF_CGROUP_DEVICE, flags: unix.BPF_F_QUERY_EFFECTIVE, ids: new([64]uint32), count: 64}
	if _, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_PROG_QUERY, uintptr(unsafe.Pointer(&query)), unsafe.Sizeof(query)); errno != 0 {
		return nil, false
	}
	return query.ids[:query.count], true
}
