package rcache

// Memory is a kind of memory. The kind decides how the cache knows that an
// entry is fresh, and so what a hit costs.
type Memory uint8

// The kinds of memory. A hit on the first three makes no system call.
const (
	MemoryDeclared    Memory = iota + 1 // given to Declare; its owner says when it ends
	MemoryGoHeap                        // the entry pins the object
	MemoryExecutable                    // the program's constants and globals, which never go away
	MemoryDevice                        // the Region's AllocationID is unchanged
	MemoryAnonymous                     // private mappings without a file; userfaultfd reports changes
	MemorySharedFile                    // the file, offset, protection and change time are unchanged
	MemoryMixed                         // several kinds, each checked in its own way
	MemoryPrivateFile                   // never cached: truncation drops its pages unseen
	MemorySystemV                       // never cached: detaching is unseen
	MemoryOther                         // never cached: a driver's or the kernel's mapping
)

// String names the kind in plain words.
func (m Memory) String() string {
	return nameOf(m, "none", "declared", "Go heap", "executable", "device", "anonymous",
		"shared file", "mixed", "private file", "System V", "other")
}

// trusted reports whether the kind's entries are fresh until they are ended.
func (m Memory) trusted() bool { return m <= MemoryExecutable }

func (m Memory) watched() bool { return m == MemoryAnonymous || m == MemoryMixed }

func (m Memory) hasFile() bool { return m == MemorySharedFile || m == MemoryMixed }

// A Reason says why a registration serves only one use. The zero value means
// that it is cached. [Declare] removes all but ReasonNoAllocation and ReasonNoRemoteReuse.
type Reason uint8

// The reasons.
const (
	ReasonPrivateFile   Reason = iota + 1 // a private mapping of a file
	ReasonSystemV                         // a System V segment
	ReasonOtherMapping                    // a driver's or the kernel's mapping
	ReasonNoFile                          // a shared mapping whose file has no path or open descriptor, or none is free
	ReasonHugeFile                        // a file of hugetlb pages, where a punched hole leaves no trace
	ReasonFileChanged                     // the file changed within this clock tick, so another change would not show
	ReasonNoWatcher                       // userfaultfd is denied, or there is no cgo; see Stats.WatchErr
	ReasonWatcherBusy                     // other threads kept unmapping watched memory, or too many mappings are watched
	ReasonHeapAddress                     // Go memory given by address, which cannot be pinned; use Acquire
	ReasonHeapLimit                       // the object does not fit into Config.MaxHeapBytes
	ReasonNoAllocation                    // device memory without an AllocationID
	ReasonNoRemoteReuse                   // Config.NoRemoteReuse
	ReasonFilesystem                      // the file system can replace the file's pages unseen, as an overlay does in a copy-up
	ReasonProgramBreak                    // the heap that grows by brk, which a watch would break into pieces
	ReasonGoRuntime                       // memory that may be Go's, under a release of Go whose heap the cache cannot read
)

// String gives the reason in plain words.
func (r Reason) String() string {
	return nameOf(r, "cached", "private file mapping", "System V segment", "driver or kernel mapping",
		"file cannot be opened", "hugetlb file", "file changed just now", "userfaultfd unavailable", "watcher busy",
		"Go memory given by address", "Go heap limit", "no allocation id", "remote keys are not reused",
		"untrusted file system", "brk heap", "unknown Go runtime")
}
