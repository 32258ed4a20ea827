package inspect

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/proc"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/smaps"
	"github.com/pinpool/pinpool/internal/procmap"
)

// addFilesystems sets each mapping's Filesystem, and returns the overlays whose
// upper layer is a tmpfs. A container's layers are mounted outside it, so this
// process's mounts count too.
func addFilesystems(p *proc.Process, mappings []*smaps.Mapping) (overTmpfs map[uint64]bool) {
	theirs, _ := p.Read("mountinfo") // without it the paths decide
	ours := proc.Attribute("/proc/self/mountinfo")
	mounts, ourMounts := procmap.ParseMounts(theirs), procmap.ParseMounts(ours)
	for _, m := range mappings {
		m.Filesystem = cmp.Or(mounts[m.Device], ourMounts[m.Device])
	}

	// An overlay reports the capacity of its upper layer. That identifies the layer better
	// than the path among its options, which may be relative or another namespace's.
	type capacity struct{ blocks, files uint64 }
	overlays, tmpfs := map[uint64]capacity{}, map[capacity]bool{}
	for root, mountinfo := range map[string]string{p.Path("root"): theirs, "": ours} {
		for line := range strings.Lines(mountinfo) {
			if !strings.Contains(line, " - overlay ") && !strings.Contains(line, " - tmpfs ") {
				continue // asking any other could wait for a server
			}
			var id, major, minor uint32
			var subtree, dir string
			var fs unix.Statfs_t
			_, _ = fmt.Sscanf(line, "%d %d %d:%d %s %s", &id, &id, &major, &minor, &subtree, &dir)
			dir, _ = strconv.Unquote(`"` + dir + `"`) // blanks are in octal
			switch {
			case dir == "" || unix.Statfs(root+dir, &fs) != nil:
			case fs.Type == unix.TMPFS_MAGIC:
				tmpfs[capacity{fs.Blocks, fs.Files}] = true
			case fs.Type == unix.OVERLAYFS_SUPER_MAGIC:
				overlays[unix.Mkdev(major, minor)] = capacity{fs.Blocks, fs.Files}
			}
		}
	}
	overTmpfs = map[uint64]bool{}
	for device, c := range overlays {
		overTmpfs[device] = tmpfs[c]
	}
	return overTmpfs
}
