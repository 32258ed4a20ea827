package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/doctor"
	"github.com/pinpool/pinpool/cmd/pinpool/internal/diag/report"
	"github.com/pinpool/pinpool/internal/testenv"
)

// withOwnDev gives itself a /dev that has /dev/null and one more file, and goes on
// as pinpool, or without further arguments lingers. Its first argument is that
// file's path, mode and device, and the user to become.
var withOwnDev = testenv.NewChild("own-dev", func(args []string) error {
	var path string
	var mode, device, user int
	_, err := fmt.Sscan(args[0], &path, &mode, &device, &user)
	unix.Umask(0)
	if err := errors.Join(err, unix.Mount("dev", "/dev", "tmpfs", 0, "mode=755")); err != nil {
		return err
	}
	if err := errors.Join(
		os.Mkdir("/dev/infiniband", 0o755), unix.Mknod("/dev/null", unix.S_IFCHR|0o666, nullDevice),
		unix.Mknod(path, unix.S_IFCHR|uint32(mode), device),
		syscall.Setgroups(nil), syscall.Setgid(user), syscall.Setuid(user),
	); err != nil {
		return err
	}
	if len(args) == 1 {
		return linger()
	}
	os.Args = args
	main()
	return nil
})

const nullDevice, nobody = 1<<8 | 3, 65534

func needMountNamespace(t *testing.T) {
	t.Helper()
	testenv.NeedRoot(t)
	probe := idler.Command(t, unconfined)
	probe.SysProcAttr.Unshareflags = unix.CLONE_NEWNS
	testenv.Need(t, testenv.Namespaces, probe.Run())
}

// ownDev runs in a mount namespace, so the machine's device files stay as they are.
func ownDev(t *testing.T, path string, mode, device, user int, args ...string) *exec.Cmd {
	t.Helper()
	needMountNamespace(t)
	cmd := withOwnDev.Command(t, unconfined, append([]string{fmt.Sprintln(path, mode, device, user)}, args...)...)
	cmd.SysProcAttr.Unshareflags = unix.CLONE_NEWNS
	return cmd
}

// The service has no GPU because of its /dev. The files stand for /dev/null.
func TestDoctorComparesDeviceFiles(t *testing.T) {
	const gpu = "/dev/nvidia0"
	compareWith := func(service *exec.Cmd) doctor.Comparison {
		shell := ownDev(t, gpu, 0o660, nullDevice, 0, "doctor", "--pid", startSubject(t, service))
		return diagnoseJSON[doctor.Comparison](t, shell)
	}
	private := compareWith(ownDev(t, "/dev/other", 0o666, nullDevice, 0))
	wantFinding(t, private.Findings, "device-files-missing", report.Problem, gpu)
	if !slices.ContainsFunc(private.Differences, func(d doctor.Difference) bool { return d.What == "mnt namespace" }) {
		t.Errorf("got %+v", private.Differences)
	}
	wantFinding(t, compareWith(ownDev(t, gpu, 0o660, nullDevice, nobody)).Findings, "device-permission", report.Problem, "mode 0660")
	wantNoFinding(t, compareWith(ownDev(t, gpu, 0o666, nullDevice, nobody)).Findings, "device-permission")
}

const uverbs = "/dev/infiniband/uverbs0"

// needGuest returns the number of the guest's verbs device. These tests change
// the machine, so they run only in that of scripts/guest, which is thrown away.
func needGuest(t *testing.T) (device int) {
	t.Helper()
	if os.Getenv("GUEST_ADDR") == "" {
		testenv.Need(t, "guest", errors.New("GUEST_ADDR is not set"))
	}
	needVerbs(t)
	var stat unix.Stat_t
	if err := unix.Stat(uverbs, &stat); err != nil {
		t.Fatal(err)
	}
	return int(stat.Rdev)
}

func runScript(t *testing.T, script string) {
	t.Helper()
	if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
}

func TestDoctorInTheGuest(t *testing.T) {
	device := needGuest(t)
	d := diagnose(t, pinpool.Command(t, unconfined, "doctor"))
	d.mentions(t, 0, "rxe0: a page was registered", "ACTIVE", os.Getenv("GUEST_ADDR")+" on ", "node 1 ├─ CPUs 1", "└─ RDMA rxe0")

	findings := func(cmd *exec.Cmd) report.Findings { return diagnoseJSON[doctor.Report](t, cmd).Findings }
	wantFinding(t, findings(ownDev(t, uverbs, 0o600, device, nobody, "doctor")), "rdma-permission", report.Problem, "mode 0600")
	wantFinding(t, findings(ownDev(t, "/dev/other", 0o666, nullDevice, 0, "doctor")), "rdma-no-device-files", report.Problem, "uverbs")

	confined := findings(pinpool.Command(t, testenv.Confinement{Docker: true, Memlock: 64 << 10}, "doctor"))
	wantFinding(t, confined, "memlock", report.Warning, "64 KiB")
	wantFinding(t, confined, "numa-calls", report.Warning, "mbind")

	runScript(t, "ip link add spare0 type dummy; rdma link add spare type rxe netdev spare0")
	defer runScript(t, "rdma link del spare; ip link del spare0")
	wantFinding(t, examine(t, unconfined).Findings, "rdma-port-down", report.Note, "spare port 1 is DOWN")
	runScript(t, "ip link set spare0 up")
	wantFinding(t, examine(t, unconfined).Findings, "rdma-no-routable-gid", report.Warning, "spare port 1")
}

func TestDoctorFindsCgroupVersion1(t *testing.T) {
	device := uint64(needGuest(t))
	const dir = "/sys/fs/cgroup/devices"
	runScript(t, fmt.Sprintf(`mount -t tmpfs cgroups /sys/fs/cgroup; mkdir %[1]s; mount -t cgroup -o devices devices %[1]s
		mkdir -p %[1]s/job; echo a >%[1]s/job/devices.deny; echo 'c 1:* rw' >%[1]s/job/devices.allow`, dir))
	t.Cleanup(func() { runScript(t, "rmdir "+dir+"/job; umount -R /sys/fs/cgroup") })
	pid := startSubject(t, idler.Command(t, unconfined))
	runScript(t, "echo "+pid+" >"+dir+"/job/cgroup.procs")

	compare := func() report.Findings {
		return diagnoseJSON[doctor.Comparison](t, pinpool.Command(t, unconfined, "doctor", "--pid", pid)).Findings
	}
	wantFinding(t, compare(), "device-cgroup", report.Problem, uverbs)
	runScript(t, fmt.Sprintf("echo 'c %d:%d rwm' >%s/job/devices.allow", unix.Major(device), unix.Minor(device), dir))
	wantNoFinding(t, compare(), "device-cgroup")
}

// denyDevices attaches a program to a cgroup that denies one major number.
func denyDevices(t *testing.T, cgroup *os.File, major uint32) {
	bpf := func(command uintptr, attr unsafe.Pointer, size uintptr) uint32 {
		fd, _, errno := unix.Syscall(unix.SYS_BPF, command, uintptr(attr), size)
		if errno != 0 {
			t.Fatalf("bpf command %d: %v", command, errno)
		}
		return uint32(fd)
	}
	load := struct {
		kind, length uint32
		program      *[5]uint64
		licence      *byte
	}{unix.BPF_PROG_TYPE_CGROUP_DEVICE, 5, &[5]uint64{
		0x00041261,                     // r2 = the device's major number
		0x000000b7,                     // r0 = 0
		0x00010215 | uint64(major)<<32, // if r2 == major, skip the next
		0x000000b7 | 1<<32,             // r0 = 1
		0x00000095,                     // return r0
	}, new(byte)}
	program := bpf(unix.BPF_PROG_LOAD, unsafe.Pointer(&load), unsafe.Sizeof(load))
	defer unix.Close(int(program))
	attach := [...]uint32{uint32(cgroup.Fd()), program, unix.BPF_CGROUP_DEVICE}
	bpf(unix.BPF_PROG_ATTACH, unsafe.Pointer(&attach), unsafe.Sizeof(attach))
}

func TestDoctorFindsCgroupVersion2(t *testing.T) {
	device := uint64(needGuest(t))
	runScript(t, "mount -t cgroup2 cgroups /sys/fs/cgroup; mkdir /sys/fs/cgroup/job")
	t.Cleanup(func() { runScript(t, "rmdir /sys/fs/cgroup/job; umount -l /sys/fs/cgroup") })
	cgroup, err := os.Open("/sys/fs/cgroup/job")
	if err != nil {
		t.Fatal(err)
	}
	defer cgroup.Close()
	inJob := func(cmd *exec.Cmd) *exec.Cmd {
		cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(cgroup.Fd())
		return cmd
	}
	pid := startSubject(t, inJob(idler.Command(t, unconfined)))
	compare := func() report.Findings {
		return diagnoseJSON[doctor.Comparison](t, pinpool.Command(t, unconfined, "doctor", "--pid", pid)).Findings
	}
	wantNoFinding(t, compare(), "device-filter")
	denyDevices(t, cgroup, unix.Major(device))
	wantFinding(t, compare(), "device-filter", report.Warning, "/job")
	inside := diagnoseJSON[doctor.Report](t, inJob(pinpool.Command(t, unconfined, "doctor")))
	wantFinding(t, inside.Findings, "rdma-cgroup", report.Problem, uverbs)
}
