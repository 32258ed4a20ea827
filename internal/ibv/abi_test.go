package ibv

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"unsafe"

	"github.com/pinpool/pinpool/internal/testenv"
)

var (
	constantPattern = regexp.MustCompile(`(?m)^\tPV_(\w+) =`)
	structPattern   = regexp.MustCompile(`(?s)struct pv_(\w+) \{\n(.*?)\n\};`)
	// A member is a function pointer or a plain declaration. A comment after it
	// gives its name in verbs.h, where that differs.
	memberPattern = regexp.MustCompile(`(?:\(\*(\w+)\)\(.*\)|(\w+)(?:\[\d+\])?);(?: // (\S+).*)?$`)
)

// assertions is C source that compiles only if abi.h agrees with verbs.h.
type assertions struct {
	strings.Builder
	count int
}

func (a *assertions) holds(condition string) {
	fmt.Fprintf(a, "_Static_assert(%s, %q);\n", condition, condition)
	a.count++
}

func (a *assertions) equal(ours, theirs string) { a.holds("(long)" + ours + " == (long)" + theirs) }

func (a *assertions) members(t *testing.T, name, body string) {
	for line := range strings.SplitSeq(body, "\n") {
		m := memberPattern.FindStringSubmatch(line)
		if m == nil {
			t.Fatalf("cannot read %q in struct pv_%s", line, name)
		}
		ours, theirs := m[1]+m[2], m[3]
		if strings.HasPrefix(ours, "pad") {
			continue
		}
		if theirs == "" {
			theirs = ours
		}
		a.equal(fmt.Sprintf("offsetof(struct pv_%s, %s)", name, ours), fmt.Sprintf("offsetof(struct ibv_%s, %s)", name, theirs))
		a.equal(fmt.Sprintf("sizeof(((struct pv_%s *)0)->%s)", name, ours), fmt.Sprintf("sizeof(((struct ibv_%s *)0)->%s)", name, theirs))
	}
}

func compile(source string) error {
	cc := exec.Command("gcc", "-fsyntax-only", "-I.", "-xc", "-")
	cc.Stdin = strings.NewReader("#include <infiniband/verbs.h>\n#include \"abi.h\"\n" + source)
	if out, err := cc.CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	return nil
}

func TestDeclarationsMatchVerbsHeader(t *testing.T) {
	testenv.Need(t, "verbs-header", compile(""))
	header, err := os.ReadFile("abi.h")
	if err != nil {
		t.Fatal(err)
	}
	var a assertions
	for _, m := range constantPattern.FindAllStringSubmatch(string(header), -1) {
		a.equal("PV_"+m[1], "IBV_"+m[1])
	}
	whole, partial, _ := strings.Cut(string(header), "// The library allocates")
	for _, m := range structPattern.FindAllStringSubmatch(whole, -1) {
		a.members(t, m[1], m[2])
		a.holds("sizeof(struct pv_" + m[1] + ") >= sizeof(struct ibv_" + m[1] + ")")
	}
	for _, m := range structPattern.FindAllStringSubmatch(partial, -1) {
		a.members(t, m[1], m[2])
	}

	var c Completion
	for theirs, ours := range map[string]uintptr{
		"sizeof(struct ibv_wc)":             unsafe.Sizeof(c),
		"offsetof(struct ibv_wc, wr_id)":    unsafe.Offsetof(c.ID),
		"offsetof(struct ibv_wc, status)":   unsafe.Offsetof(c.Status),
		"offsetof(struct ibv_wc, byte_len)": unsafe.Offsetof(c.Len),
		"offsetof(struct ibv_wc, qp_num)":   unsafe.Offsetof(c.QPN),
		"sizeof(struct ibv_sge)":            unsafe.Sizeof(Local{}),
		"IBV_WR_SEND":                       uintptr(Send),
		"IBV_WR_RDMA_READ":                  uintptr(Read),
		"IBV_WR_RDMA_WRITE":                 uintptr(Write),
		"IBV_EVENT_DEVICE_FATAL":            uintptr(DeviceFatal),
		"IBV_EVENT_QP_LAST_WQE_REACHED":     uintptr(Drained),
		"IBV_EVENT_PORT_ERR":                uintptr(PortDown),
		"IBV_SEND_SIGNALED":                 uintptr(Signalled),
		"IBV_SEND_SOLICITED":                uintptr(Solicited),
		"IBV_SEND_INLINE":                   uintptr(Inline),
		"IBV_WC_SUCCESS":                    uintptr(Success),
		"IBV_WC_LOC_QP_OP_ERR":              uintptr(LocalFault),
		"IBV_WC_REM_OP_ERR":                 uintptr(RemoteFault),
		"IBV_WC_WR_FLUSH_ERR":               uintptr(Flushed),
		"IBV_WC_REM_ACCESS_ERR":             uintptr(RemoteAccess),
		"IBV_WC_RETRY_EXC_ERR":              uintptr(RetryExceeded),
	} {
		a.equal(fmt.Sprint(ours), theirs)
	}

	if a.count < 150 {
		t.Errorf("only %d comparisons were made; has the form of abi.h changed?", a.count)
	}
	if err := compile(a.String()); err != nil {
		t.Error(err)
	}
}
