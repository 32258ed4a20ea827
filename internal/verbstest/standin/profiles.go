package standin

// A Profile has the limits and refusals of a driver, as read from its source. No card was there to confirm them.
// Limits that nothing in pinpool comes near are round numbers.
type Profile struct {
	Name string

	MaxInline int
	// BadInline is what a request for more meets.
	BadInline InlineRefusal
	// EntryOverhead is what an entry of a send queue holds beside its pieces or inline data.
	EntryOverhead int

	MaxPieces, MaxReads int
	SharedReceives      bool
	// ReusesKeys gives the key of the last region that was deregistered to the next.
	ReusesKeys bool
}

// InlineRefusal is how a driver answers a request for more inline data than it has.
type InlineRefusal uint8

// The answers.
const (
	Invalid     InlineRefusal = iota // EINVAL
	LeavesErrno                      // no queue pair, and errno as it was
	Rounds                           // any request becomes a power of two, or the most there is
)

// The drivers. Paths are in rdma-core, or in Linux if they begin with drivers/ or include/.
var (
	// MLX5 follows providers/mlx5/verbs.c (sq_overhead, mlx5_calc_sq_size) and MLX5_MAX_SGE_RD in
	// include/linux/mlx5/device.h. The kernel's cache of keys reuses them, sooner here than there.
	MLX5 = Profile{Name: "mlx5", MaxInline: 828, EntryOverhead: 192, MaxPieces: 30, MaxReads: 16, SharedReceives: true, ReusesKeys: true}
	// BnxtRe follows BNXT_RE_MAX_INLINE_SIZE and bnxt_re_check_qp_limits in providers/bnxt_re, and
	// BNXT_QPLIB_QP_MAX_SGL in drivers/infiniband/hw/bnxt_re.
	BnxtRe = Profile{Name: "bnxt_re", MaxInline: 96, BadInline: LeavesErrno, EntryOverhead: 32, MaxPieces: 6, MaxReads: 126, SharedReceives: true}
	// HNS follows get_max_inline_data in drivers/infiniband/hw/hns/hns_roce_qp.c, with the 32 bytes that fit a queue's own entry.
	HNS = Profile{Name: "hns", MaxInline: 32, BadInline: Rounds, EntryOverhead: 32, MaxPieces: 2, MaxReads: 128, SharedReceives: true}
	// IRDMA follows IRDMA_MAX_INLINE_DATA_SIZE in drivers/infiniband/hw/irdma/user.h. The E810 has no shared receive queues.
	IRDMA = Profile{Name: "irdma", MaxInline: 101, EntryOverhead: 32, MaxPieces: 13, MaxReads: 127}

	Profiles = []Profile{MLX5, BnxtRe, HNS, IRDMA}
)
