//go:build cgo

package cudrv

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/pinpool/pinpool/internal/testenv"
)

var (
	//go:embed api.h
	declarations string
	//go:embed testdata/libcuda.c
	stubSource string
)

func TestMain(m *testing.M) { testenv.Main(m) }

// compile runs the C compiler on source, in a directory that has api.h.
func compile(t *testing.T, source string, args ...string) (dir string) {
	cc, err := exec.LookPath("cc")
	testenv.Need(t, testenv.CUDA, err)
	dir = t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "api.h"), []byte(declarations), 0o600); err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command(cc, append(args, "-I.", "-xc", "-")...)
	cmd.Dir, cmd.Stdin = dir, strings.NewReader(source)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return dir
}

func TestDeclarationsMatchToolkit(t *testing.T) {
	include := filepath.Join(cmp.Or(os.Getenv("CUDA_HOME"), "/usr/local/cuda"), "include")
	header, err := os.ReadFile(filepath.Join(include, "cuda.h"))
	testenv.Need(t, testenv.CUDA, err)

	source := `#include <cuda.h>
#include "api.h"
#define SAME(name, ...) _Static_assert(__builtin_types_compatible_p(__typeof__(name), CUresult(__VA_ARGS__)), #name);
PP_FUNCTIONS(SAME)
`
	claims := []string{
		"sizeof(CUresult) == 4", "sizeof(CUdevice) == 4", "sizeof(CUdeviceptr) == 8", "sizeof(CUuuid) == 16",
		"sizeof(CUpointer_attribute) == 4", "sizeof(CUipcMemHandle) == 64",
		"sizeof(CUstreamCaptureMode) == 4", "sizeof(CUstreamCaptureStatus) == 4",
		"sizeof(CUmemAllocationHandleType) == 4", "sizeof(CUmemGenericAllocationHandle) == 8", "sizeof(CUmemLocation) == 8",
		"sizeof(CUmemAccessDesc) == 12", "offsetof(CUmemAccessDesc, flags) == 8", "sizeof(CUmemAllocationProp) == 32",
		"offsetof(CUmemAllocationProp, requestedHandleTypes) == 4", "offsetof(CUmemAllocationProp, location) == 8",
	}
	for _, name := range regexp.MustCompile(`PP_(CU\w+) =`).FindAllStringSubmatch(declarations, -1) {
		claims = append(claims, fmt.Sprintf("(int)PP_%s == (int)%[1]s", name[1]))
	}
	for name, code := range map[string]Code{
		"INVALID_VALUE": InvalidValue, "OUT_OF_MEMORY": OutOfMemory, "NOT_INITIALIZED": NotInitialized,
		"STUB_LIBRARY": StubLibrary, "DEVICE_UNAVAILABLE": DeviceUnavailable, "NO_DEVICE": NoDevice,
		"INVALID_DEVICE": InvalidDevice, "INVALID_CONTEXT": InvalidContext, "ALREADY_MAPPED": AlreadyMapped,
		"PEER_ACCESS_UNSUPPORTED": PeerAccessUnsupported, "OPERATING_SYSTEM": OperatingSystem,
		"JIT_COMPILER_NOT_FOUND": NoCompiler, "JIT_COMPILATION_DISABLED": CompilerDisabled,
		"INVALID_HANDLE": InvalidHandle, "ILLEGAL_ADDRESS": IllegalAddress,
		"HOST_MEMORY_ALREADY_REGISTERED": AlreadyPinned, "HOST_MEMORY_NOT_REGISTERED": NotPinned,
		"NOT_PERMITTED": NotPermitted, "NOT_SUPPORTED": NotSupported, "SYSTEM_NOT_READY": SystemNotReady,
		"SYSTEM_DRIVER_MISMATCH": DriverMismatch, "STREAM_CAPTURE_UNSUPPORTED": Capturing,
		"STREAM_CAPTURE_INVALIDATED": CaptureInvalidated, "STREAM_CAPTURE_IMPLICIT": CaptureImplicit, "CAPTURED_EVENT": CapturedEvent,
	} {
		claims = append(claims, fmt.Sprintf("CUDA_ERROR_%s == %d", name, int(code)))
	}
	for code, name := range stickyCodes {
		if strings.Contains(string(header), "CUDA_ERROR_"+name) { // older toolkits lack a few
			claims = append(claims, fmt.Sprintf("CUDA_ERROR_%s == %d", name, int(code)))
		} else {
			t.Logf("this toolkit has no CUDA_ERROR_%s", name)
		}
	}
	for _, claim := range claims {
		source += fmt.Sprintf("_Static_assert(%s, %[1]q);\n", claim)
	}
	compile(t, source, "-fsyntax-only", "-I"+include)
}

// callAll makes every call on one thread, and prints the results between the stub's own lines.
var callAll = testenv.NewChild("calls", func([]string) error {
	runtime.LockOSThread()
	if _, err := Native().Devices(); !errors.Is(err, SystemNotReady) {
		return fmt.Errorf("the first start gave %w", err)
	}
	if err := os.Unsetenv("NOT_READY"); err != nil {
		return err
	}
	fmt.Println(Native().Devices())
	first, _ := Native().Open(0)
	c, err := Native().Open(1)
	if err != nil {
		return err
	}
	fmt.Println(c.MemInfo())
	fmt.Println(c.Alloc(0x10))
	fmt.Println(c.Free(0xa0))
	fmt.Println(c.Pin(0x1000, 0x2000, false), c.Pin(0x1000, 0x2000, true), c.Unpin(0x1000))
	h, _ := c.ExportIPC(0xa0)
	p, _ := c.OpenIPC(h)
	fmt.Println(c.CloseIPC(p))
	fmt.Println(c.SyncCopies(0xa0))
	fmt.Println(c.ExportDMABuf(0xa0, 0x10))
	fmt.Println(first.ExportDMABuf(0xa0, 0x10))
	s, _ := c.NewStream()
	_, _ = c.NewWakingEvent()
	e, _ := c.NewEvent()
	host := []byte("up")
	fmt.Println(c.Copy(s, 0xa0, 0xb0, 3), c.Upload(s, 0xa0, host), c.Download(s, host, 0xb0), string(host))
	fmt.Println(c.Record(e, s), c.Await(e), c.Synchronize(s))
	fmt.Println(c.Query(e))
	fmt.Println(c.Follow(s, e))
	fmt.Println(c.Idle(s))
	const captured = 0x51
	_, err = c.Idle(captured)
	fmt.Println(errors.Is(c.Record(e, captured), Capturing), errors.Is(c.Synchronize(captured), Capturing), errors.Is(err, Capturing))
	fmt.Println(c.Locate(0x1000))
	p, _ = c.Reserve(0x20)
	fmt.Println(c.MapNew(p, 0x10))
	fmt.Println(c.ExportFile(p))
	fmt.Println(c.Access(p))
	fmt.Println(c.MapFile(0xb0, 0x10, 8, false), c.MapFile(0xb0, 0x10, 8, true), c.Unmap(p, 0x10), c.Unreserve(p, 0x20))
	k, _ := c.LoadKernel()
	fmt.Println(c.CopyPieces(k, s, 0xd0, 5))
	ids := []uint64{1, 1}
	fmt.Println(Native().BufferIDs([]Ptr{1 << 7, 0}, ids), ids)
	const device, managed, ipc, pool, figures = 1 << 2, 1 << 8, 1 << 10, 1 << 17, 1<<1 | 1<<7 | 1<<9 | 1<<11 | 1<<12 | 1<<18 | 1<<19
	for _, p := range []Ptr{0, device | ipc | figures, device | figures | 1, device | figures, device | pool, device | managed} {
		fmt.Println(Native().Pointer(p))
	}
	return nil
})

// The last lines show that no context is left current.
const wantCalls = `[{gpu10 [0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 10] bus10 false} {gpu11 [0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 11] bus11 true}] <nil>
c1 cuMemGetInfo_v2 -
1 2 <nil>
c1 cuMemAlloc_v2 10
160 <nil>
c1 cuMemFree_v2 a0
invalid value (CUDA error 1)
c1 cuMemHostRegister_v2 1000 2000 3
c1 cuMemHostRegister_v2 1000 2000 b
c1 cuMemHostUnregister 1000
<nil> <nil> <nil>
c1 cuIpcGetMemHandle a0
c1 cuIpcOpenMemHandle_v2 7 1
c1 cuIpcCloseMemHandle b0
<nil>
c1 cuPointerSetAttribute 1 6 a0
<nil>
c1 cuMemGetHandleForAddressRange a0 10 1
9 <nil>
-1 not supported by this GPU or driver (CUDA error 801)
c1 cuStreamCreate 1
c1 cuEventCreate 3
c1 cuEventCreate 2
c1 cuMemcpyDtoDAsync_v2 a0 b0 3 50
c1 cuMemcpyHtoDAsync_v2 a0 up 50
c1 cuMemcpyDtoHAsync_v2 b0 50
<nil> <nil> <nil> dd
c1 cuEventRecord e0 50
c1 cuEventSynchronize e0
c1 cuStreamSynchronize 50
<nil> <nil> <nil>
c1 cuEventQuery e0
false <nil>
c1 cuStreamWaitEvent 50 e0
<nil>
c1 cuStreamQuery 50
true <nil>
true true true
c1 cuMemHostGetDevicePointer_v2 1000
208 <nil>
c1 cuMemAddressReserve 20
c1 cuMemCreate 10 1 1 1 11
c1 cuMemMap a0 10 70
c1 cuMemSetAccess a0 10 1 11 3
c1 cuMemRelease 70
<nil>
c1 cuMemRetainAllocationHandle a0
c1 cuMemExportToShareableHandle 71 1
c1 cuMemRelease 71
8 <nil>
c1 cuMemRetainAllocationHandle a0
c1 cuMemRelease 71
c1 cuMemGetAccess 1 11 a0
3 <nil>
c1 cuMemImportFromShareableHandle 8 1
c1 cuMemMap b0 10 72
c1 cuMemSetAccess b0 10 1 11 1
c1 cuMemRelease 72
c1 cuMemImportFromShareableHandle 8 1
c1 cuMemMap b0 10 72
c1 cuMemSetAccess b0 10 1 11 3
c1 cuMemUnmap b0 10
c1 cuMemRelease 72
c1 cuMemUnmap a0 10
c1 cuMemAddressFree a0 20
<nil> invalid value (CUDA error 1) <nil> <nil>
c1 cuModuleLoadData .entr
c1 cuModuleGetFunction 60 copy_pieces
c1 cuLaunchKernel 61 5 256 50 d0
<nil>
0 cuPointerGetAttributes 80
0 cuPointerGetAttributes 0
<nil> [7 0]
0 cuPointerGetAttributes 0
{0 0 0 0 0 0 0 0 false} <nil>
0 cuPointerGetAttributes c1e86
{1 9 7 11 12 1 0 0 false} <nil>
0 cuPointerGetAttributes c1a87
{2 9 7 19 18 1 11 99 false} <nil>
0 cuPointerGetAttributes c1a86
{2 9 7 11 12 1 11 12 false} <nil>
0 cuPointerGetAttributes 20004
{3 0 0 0 0 0 0 0 false} <nil>
0 cuPointerGetAttributes 104
{4 0 0 0 0 0 0 0 false} <nil>
`

var start = testenv.NewChild("start", func([]string) error {
	if _, err := Native().Devices(); !errors.Is(err, ErrNoLibrary) || !strings.Contains(err.Error(), "cuInit") {
		return fmt.Errorf("starting gave %w", err)
	}
	return nil
})

func runWithLibrary(t *testing.T, child testenv.Child, source string) string {
	cmd := child.Command(t, testenv.Confinement{})
	cmd.Env = append(cmd.Env, "NOT_READY=1", "LD_LIBRARY_PATH="+compile(t, source, "-shared", "-fPIC", "-o", "libcuda.so.1"))
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return string(out)
}

func TestCallsReachLibraryInTheirContextAndSpareCapture(t *testing.T) {
	if got := runWithLibrary(t, callAll, stubSource); got != wantCalls {
		t.Errorf("got:\n%s\nwant:\n%s", got, wantCalls)
	}
}

func TestLibraryThatLacksFunctions(t *testing.T) { runWithLibrary(t, start, "int unrelated;") }
