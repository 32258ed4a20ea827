package inspect

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/access"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/smaps"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/trial"
)

// A survey is what is known about a process as a whole. It decides what each
// mapping is for, and how much a finding weighs.
type survey struct {
	Options
	named    bool // the user chose the mappings
	mappings []*smaps.Mapping

	code        map[file]bool
	codeDevices map[uint64]bool
	usesPinpool bool
	hasRing     bool   // of a pinpool connection
	rdma        string // a sentence that shows an RDMA device to be at hand, or ""

	// A saved file leaves these zero.
	live, oneNode bool
	overTmpfs     map[uint64]bool // overlays, by device
}

type file struct {
	inode uint64
	path  string
}

// The names of pinpool's memory, without the slash that pmap leaves out.
const poolName, ringName = "memfd:pinpool", "memfd:pinpool-ring"

func newSurvey(mappings []*smaps.Mapping, opts Options) *survey {
	s := &survey{Options: opts, named: opts.Only.text != "", mappings: mappings, code: map[file]bool{}, codeDevices: map[uint64]bool{}}
	for _, m := range mappings {
		// A compiler at run time maps its code twice, shared. A buffer can be executable by mistake, but is then writable.
		if m.Prot&access.ProtExec != 0 && m.Inode != 0 && (!m.Shared || m.Prot&access.ProtWrite == 0) {
			s.code[file{m.Inode, m.Path}] = true
			s.codeDevices[m.Device] = s.codeDevices[m.Device] || !m.Deleted
		}
		name := path.Base(m.Path)
		s.hasRing = s.hasRing || name == ringName
		s.usesPinpool = s.usesPinpool || name == ringName || name == poolName
		if trial.IsVerbsFile(m.Path) || m.BaseName && m.Shared && trial.IsVerbsFile("/dev/infiniband/"+name) {
			s.rdma = "The process has mapped the RDMA device " + name + "."
		}
	}
	return s
}

// matches reports whether a path has any of the parts, in which ^ and $ stand for
// its ends. A regular expression would take longer than all else in a report.
func matches(path string, parts ...string) bool {
	path = "^" + path + "$"
	return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(path, part) })
}

// judge fills in what the kernel's line does not say about the file of m, so
// that package access tells its backing right.
func (s *survey) judge(m *smaps.Mapping) access.Mapping {
	judged := m.Mapping
	noDisk := unix.Major(m.Device) == 0 // but NFS, Btrfs and overlays have such numbers too
	switch {
	case !m.BaseName:
	case noDisk && matches(m.Path, "^zero$", "^nvidia", "^uverbs", "^renderD", "^kfd$"):
		judged.Path = "/dev/" + m.Path
	case noDisk && m.Shared && !s.codeDevices[m.Device] && !matches(m.Path, "^memfd:", "^SYSV", "^anon_hugepage", "^dmabuf:", "^secretmem"):
		judged.Path = "/dev/shm/" + m.Path
	default:
		judged.Path = "/" + m.Path
	}
	if judged.Backing() != access.DiskFile {
		return judged
	}
	// Without the mounts, go by where hugetlbfs and tmpfs are by custom. DPDK keeps its rtemap files nowhere but in huge pages.
	hugeMount := noDisk && m.Size()%(2<<20) == 0 && matches(strings.ToLower(path.Dir(m.Path)), "huge")
	huge := m.Huge || m.PageSize == 0 && (hugeMount || matches(m.Path, "/rtemap_"))
	guessed := m.Filesystem == "" && (huge || noDisk && matches(m.Path, "^/run/", "^/var/run/", "/tmpfs/", "/ramdisk/"))
	// A file that was opened for writing is in the overlay's upper layer.
	if guessed || s.overTmpfs[m.Device] && m.Shared && m.MayWrite == smaps.Yes {
		judged.Filesystem = "tmpfs"
	}
	return judged
}

// isPeerView recognises what a pinpool receiver maps of its sender. Only smaps
// tells that from the process's own read-only memory, by how it was mapped.
func (s *survey) isPeerView(m *smaps.Mapping, judged access.Mapping) bool {
	return m.Shared && m.Prot == access.ProtRead && (judged.Path == "/"+poolName || judged.Path == "/"+ringName ||
		s.hasRing && m.NoReserve != smaps.No && judged.Backing() == access.SharedMemory)
}

const (
	// smallestAnonymous is where malloc starts to map memory. Smaller mappings are nearly always the loader's or a runtime's.
	smallestAnonymous = 128 << 10
	// Less than smallestFile is as quickly copied as registered. Such files hold locks, counters and indexes.
	smallestFile = 64 << 10
)

var (
	// The counters of a JVM, the index of SQLite's log, the job's data from PMIx, and the system's caches.
	housekeeping = []string{"/hsperfdata_", "db-shm$", "sqlite-shm$", "sqlite3-shm$", "/pmix-gds", "/pmix_gds", "/pmix_dstor", "/pmix-dstor",
		"^/var/cache/", "^/var/db/", "^/var/lib/sss/", "^/var/log/journal/", "^/run/log/journal/"}
	// What comes with a program, wherever that is installed. The files' names serve pmap.
	installed = []string{"^/usr/", "^/etc/", "^/nix/store/", "/lib/", "/lib32/", "/lib64/", "/libexec/", "/share/locale/", "/share/fonts/", "/share/icu/",
		".so$", ".so.", ".jar$", ".jsa$", "/modules$", "/locale-archive$", "/LC_CTYPE$", "/LC_COLLATE$", "/icudtl.dat$"}
)

// couldBeBuffer reports whether a mapping could hold messages.
func (s *survey) couldBeBuffer(m *smaps.Mapping, judged access.Mapping) bool {
	name, written := judged.Path, m.Shared && m.Prot&access.ProtWrite != 0
	if m.Prot&access.ProtRead == 0 || s.code[file{m.Inode, m.Path}] || name == "/"+ringName || name == "/"+poolName && !written {
		return false
	}
	switch backing := judged.Backing(); {
	case backing == access.Anonymous:
		runtimes := matches(name, "^[stack", "^[anon: Go:") && !matches(name, "^[anon: Go: heap]")
		return name == "[heap]" || m.Size() >= smallestAnonymous && m.Prot&access.ProtExec == 0 && !runtimes
	case backing == access.DeviceMemory, backing == access.KernelMemory, backing == access.DiskFile && m.Size() < smallestFile:
		return false
	}
	// A machine without disks has its programs in memory too, so the backing does not tell. /var/lib is for data.
	data := written || m.Shared && matches(m.Path, "^/dev/shm/", "^/dev/hugepages", "^/memfd:")
	return !matches(name, housekeeping...) && (data || !matches(strings.Replace(name, "/var/lib/", "/var/", 1), installed...))
}
